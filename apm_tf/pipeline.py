"""A defense and a detector, for images of any size."""

from collections.abc import Sequence
from itertools import batched
from os import PathLike
from typing import NamedTuple, overload

import numpy as np
import tensorflow as tf
from PIL import Image
from scipy import ndimage

from advdet.config.base import RunConfig
from advdet.data.datasets.in_memory import ImageLike
from advdet.data.entry import Annotations, Sample
from advdet.data.image_io import convert_to_rgb_image
from advdet.data.preprocessing import prepare_input_sample
from advdet.detectors.base import list_class_indices
from advdet.runtime.compilation import TraceOptions, compile_function, select_compute_dtype
from advdet.structures.image_detections import Found, convert_to_image_coordinates
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD
from advdet.utils.thread_pool import map_in_threads
from apm_tf.evaluation.mask_coverage import MASK_THRESHOLD
from apm_tf.loading import DefenseLike, DetectorLike, load_defense, load_detector
from apm_tf.threat_model import ThreatModel

MIN_SUSPECT_FRACTION = 0.006  # of the network input, that one masked region must cover
MAX_BATCH_SIZE = 8  # a longer list is split, so that memory does not grow with it


class Seen(NamedTuple):
    """A pipeline's result for one image.

    Attributes:
        found: The detections.
        mask: Bool [H, W] at the image's size: the pixels that the defense removed.
        suspected: Boxes [M, 4] around the masked regions that are as large as a patch, largest
            first.
        shares: [M]: the fraction of the network input that each of those regions covers.
    """

    found: Found
    mask: np.ndarray
    suspected: np.ndarray
    shares: np.ndarray


class Pipeline:
    """Defends images and detects their objects.

    Args:
        detector: As for `load_detector`.
        defense: As for `load_defense`.
        min_score: The lowest score of a returned detection.
        weights: See `load_detector`, as for `class_names`, `image_size`, `resize` and `onnx_head`.
        precision: `float32`, `mixed` or `auto`.

    Raises:
        UserError: An argument is invalid.
    """

    def __init__(
        self,
        detector: DetectorLike,
        defense: DefenseLike = "pretrained",
        *,
        min_score: float = DEFAULT_SCORE_THRESHOLD,
        weights: str | PathLike[str] | None = None,
        class_names: str | PathLike[str] | None = None,
        image_size: int | None = None,
        resize: str | None = None,
        onnx_head: str | None = None,
        precision: str = "float32",
    ) -> None:
        handle = load_detector(
            detector,
            weights=weights,
            class_names=class_names,
            image_size=image_size,
            resize=resize,
            onnx_head=onnx_head,
        )
        defense_handle = load_defense(defense)
        model, self.resize_mode, fingerprint = defense_handle.attach(handle, ThreatModel())
        self.fingerprint = f"{handle.fingerprint},{fingerprint or 'none'}"
        self.class_names, self.has_mask = handle.class_names, model.defense is not None
        self._image_size, self._min_score = handle.image_size, min_score
        dtype = select_compute_dtype(RunConfig(precision=precision).precision)
        options = TraceOptions(compute_dtype=dtype)
        # On a CPU, an image per core is faster than a batch. User code may not be thread-safe.
        runs_user_code = handle.runs_user_code or defense_handle.runs_user_code
        self._uses_threads = not (options.on_accelerator or runs_user_code)
        # A static batch size of 1 lets the graph optimizer do more for the common case.
        self._predict_one, self._predict_many = (
            compile_function(
                lambda images: model.predict(images, list_class_indices(model)),
                tf.TensorSpec([batch_size, *handle.image_size, 3]),
                options=options,
            )
            for batch_size in (1, None)
        )

    @overload
    def __call__(self, picture: ImageLike) -> Seen: ...

    @overload
    def __call__(self, picture: Sequence[ImageLike]) -> list[Seen]: ...

    def __call__(self, picture: ImageLike | Sequence[ImageLike]) -> Seen | list[Seen]:
        """Process one image, or a batch.

        Args:
            picture: A Pillow image or an RGB array [H, W, 3], as uint8 or as floats in 0..1. A
                list of those, of any sizes, or an array [B, H, W, 3] is a batch.

        Returns:
            One result, or a list for a batch.
        """
        is_list = isinstance(picture, list | tuple) and not any(
            isinstance(x, list) for x in picture
        )
        if is_list or len(getattr(picture, "shape", ())) == 4:
            return self._process_images(picture)  # type: ignore[arg-type]
        return self._process_image(picture)  # type: ignore[arg-type]

    def _process_images(self, pictures: Sequence[ImageLike]) -> list[Seen]:
        if self._uses_threads:
            return map_in_threads(self._process_image, pictures)
        chunks = batched(pictures, MAX_BATCH_SIZE, strict=False)
        return [result for chunk in chunks for result in self._process_batch(chunk)]

    def _process_image(self, picture: ImageLike) -> Seen:
        return self._process_batch([picture])[0]

    def _process_batch(self, pictures: Sequence[ImageLike]) -> list[Seen]:
        images, no_objects = (
            list(map(convert_to_rgb_image, pictures)),
            Annotations.from_rows("", []),
        )
        samples = [
            prepare_input_sample(Sample(image, no_objects), self._image_size, self.resize_mode)
            for image in images
        ]
        predict = self._predict_one if len(images) == 1 else self._predict_many
        prediction = predict(np.stack([sample.image for sample in samples]) / np.float32(255))
        results = []
        for row, (image, (_, _, region)) in enumerate(zip(images, samples, strict=True)):
            detections = Found.from_detections(
                prediction.detections, region, image.size, self.class_names, self._min_score, row
            )
            is_removed = np.zeros(self._image_size, bool)
            inside = np.s_[region[1] : region[3], region[0] : region[2]]
            if prediction.defense_mask is not None:
                mask = np.asarray(prediction.defense_mask)[row, ..., 0]
                is_removed[inside] = mask[inside] < MASK_THRESHOLD
            small_mask = Image.fromarray(is_removed[inside].view(np.uint8))
            full_mask = np.array(small_mask.resize(image.size, Image.Resampling.NEAREST)).view(bool)
            boxes, fractions = _find_large_regions(is_removed)
            boxes = convert_to_image_coordinates(boxes, region, image.size)
            results.append(Seen(detections, full_mask, boxes, fractions))
        return results


def _find_large_regions(is_removed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    regions, _ = ndimage.label(is_removed)
    fractions = np.bincount(regions.ravel())[1:] / is_removed.size
    boxes = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(regions)]
    order = np.argsort(-fractions, kind="stable")[: np.sum(fractions >= MIN_SUSPECT_FRACTION)]
    return np.reshape(boxes, (-1, 4))[order], fractions[order]
