import numpy as np
import pytest

from advdet.data.registry import load_dataset


def measure_point_densities(entries):
    """Return the points per pixel of whole images, and the medians in cars and in pedestrians."""

    def compute_density(pixels, box):
        return ((pixels >= box[:2]) & (pixels < box[2:])).all(1).sum() / np.prod(box[2:] - box[:2])

    densities = {"image": [], 0: [], 1: [], 2: []}
    for entry in entries:
        (image, annotations), pixels = entry.load(), entry.load_point_cloud().pixels
        densities["image"].append(compute_density(pixels, np.array([0, 0, *image.size])))
        for box, label, _ in zip(*annotations.select_rows(~annotations.crowd), strict=True):
            densities[label].append(compute_density(pixels, box))
    return [np.median(densities[key]) for key in ("image", 0, 1)]


@pytest.mark.slow
def test_calibrated_lidar_is_near_the_point_densities_of_kitti(data_directory):
    kitti = [load_dataset(f"kitti:{data_directory}/kitti", [s], ()) for s in ("train", "val")]
    real = measure_point_densities([entry for data in kitti for entry in data.entries])
    simulated = load_dataset("simulated:calibrated", ["train"], ()).entries[:40]
    np.testing.assert_allclose(measure_point_densities(simulated), real, rtol=0.35)
