"""`render`."""

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from advdet.data.entry import Modality, Sample
from advdet.data.registry import TEST_SPLITS
from advdet.errors import UserError
from advdet.evaluation.visualization import convert_to_pillow_image
from advdet.runs.directory import lock_run_directory
from advdet.runs.manifest import RunManifest
from advdet.utils import console
from advdet.utils.file_io import write_atomically
from fusion_tf.config import RenderConfig
from fusion_tf.data.depth_maps import (
    COLORMAP_MAX_DEPTH,
    DenseMaps,
    apply_colormap,
    render_point_cloud,
)
from fusion_tf.workflows.inputs import load_frames

PREVIEW_MAX_DISTANCE = 8  # pixels, at the end of the gray scale


def render_frames(config: RenderConfig) -> None:
    """Write each frame's depth and distance maps, and a preview, into `config.out`.

    Raises:
        UserError: The data has no LiDAR, or the directory holds another run.
    """
    directory, dataset = (
        config.output_directory,
        load_frames(config, TEST_SPLITS).take(config.limit),
    )
    loaders = [entry.load_point_cloud for entry in dataset.entries if entry.load_point_cloud]
    if not loaders:
        raise UserError(f"--data={config.data} has no LiDAR; use simulated, kitti: or waymo:.")
    fingerprints = {"data": dataset.compute_fingerprint(Modality.POINT_CLOUD)}
    with (
        lock_run_directory(directory, RunManifest.from_config(config, fingerprints)),
        console.track_progress("render", len(dataset)) as advance,
    ):
        for entry, load_points, name in zip(
            dataset.entries, loaders, dataset.png_names, strict=True
        ):
            sample = entry.load()
            tensors = render_point_cloud(load_points(), sample.image.size[::-1])
            maps = DenseMaps(*map(np.asarray, tensors))
            with write_atomically((directory / name).with_suffix(".npz")) as path:
                np.savez_compressed(path, depth=maps.depth, distance=maps.distance)
            with write_atomically(directory / name) as path:
                _draw_preview(sample, maps).save(path, compress_level=1)
            advance(1)
    qualifier = " simulated" if dataset.label_source == "simulated" else ""
    console.print_result(f"Maps and previews of {len(dataset)}{qualifier} frames: {directory}")


def _draw_preview(sample: Sample, maps: DenseMaps) -> Image.Image:
    """Join the image, the depth with the ground truth, and the distance. Wide ones are stacked."""
    depth = convert_to_pillow_image(apply_colormap(maps.depth / COLORMAP_MAX_DEPTH))
    for box in sample.annotations.xyxy[~sample.annotations.crowd]:
        ImageDraw.Draw(depth).rectangle(box.tolist(), outline="white")
    distance = colormaps["gray"](maps.distance / PREVIEW_MAX_DISTANCE, bytes=True)[..., :3]
    axis = 0 if sample.image.width > sample.image.height else 1
    return Image.fromarray(np.concatenate([sample.image, depth, distance], axis))
