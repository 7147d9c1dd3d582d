import numpy as np
import pytest
import tensorflow as tf

from advdet.data.datasets.kitti import read_kitti
from advdet.data.datasets.simulated import read_driving
from advdet.data.entry import Modality
from fusion_tf.data.frames import build_frame_load_fn
from fusion_tf.models.avod.bev import render_bev
from fusion_tf.models.avod.config import AvodConfig

SIZES = ((3.513, 1.581, 1.511), (4.234, 1.653, 1.546))
PAPER, SMALL = AvodConfig((80, 70), 0.1, 1, SIZES), AvodConfig((20, 42), 0.25, 1, SIZES)
FRAMES, _ = build_frame_load_fn(read_driving("val"), (96, 256), 0, Modality.BOXES_3D)([0, 1])


def compute_reference_map(directory, name, size):
    """Return the BEV features and the obstacle mask, computed point by point from the files."""
    text = (directory / "calib" / f"{name}.txt").read_text()
    rows = (line.split(":") for line in text.splitlines() if line)
    calibration = {key: np.array(values.split(), float).reshape(3, -1) for key, values in rows}
    plane = np.loadtxt(directory / "planes" / f"{name}.txt", skiprows=3)
    plane /= np.linalg.norm(plane[:3])
    points = np.fromfile(directory / "velodyne" / f"{name}.bin", "<f4").reshape(-1, 4).astype(float)
    points[:, 3] = 1
    points[:, :3] = points @ (calibration["R0_rect"] @ calibration["Tr_velo_to_cam"]).T
    u, v, w = calibration["P2"] @ points.T
    is_visible = (w > 0) & (u >= 0) & (u < w * size[0]) & (v >= 0) & (v < w * size[1])
    features, obstacles = np.zeros((700, 800, 6)), np.zeros((700, 800), bool)
    for (x, y, z, _), height in zip(points[is_visible], points[is_visible] @ plane, strict=True):
        if -40 < x < 40 and -5 < y < 3 and 0 < z < 70 and -0.2 <= height < 2.3:
            cell = 699 - int(z // 0.1), int(x // 0.1) + 400
            slice_index, remainder = divmod(height + 0.2, 0.5)
            features[*cell, int(slice_index)] = max(
                features[*cell, int(slice_index)], remainder / 0.5
            )
            features[*cell, 5] += 1
            obstacles[cell] |= 0.2 < height < 2
    features[..., 5] = np.minimum(np.log1p(features[..., 5]) / np.log(16), 1)
    return features, obstacles


@pytest.mark.parametrize("name", ["000000", "000008", "000142"])
def test_render_bev_matches_reference_on_kitti(name, data_directory):
    data = read_kitti(data_directory / "kitti", ["all"])
    index = [entry.name for entry in data.entries].index(f"{name}.png")
    frames, (metadata,) = build_frame_load_fn(data, (360, 1200), 0, Modality.BOXES_3D)([index])
    expected, obstacles = compute_reference_map(
        data_directory / "kitti/training", name, metadata.original_size
    )
    features, occupied = render_bev(PAPER, frames, tf.zeros_like(frames.point_clouds.points), 1.0)
    assert np.count_nonzero(expected) > 5000
    np.testing.assert_allclose(features[0], expected, atol=1e-6)

    assert len(PAPER.anchors) == 89_600
    x, z = (np.arange(800) - 399.5) / 10, (699.5 - np.arange(700)) / 10
    expected_occupied = [
        obstacles[np.abs(z - anchor_z) < dz / 2 + 0.05][
            :, np.abs(x - anchor_x) < dx / 2 + 0.05
        ].any()
        for anchor_x, anchor_z, dx, _, dz in PAPER.anchors[::37]
    ]
    assert occupied[0, ::37].numpy().tolist() == expected_occupied


def compute_gradient(smooth, weights):
    point_offsets = tf.zeros_like(FRAMES.point_clouds.points)
    with tf.GradientTape() as tape:
        tape.watch(point_offsets)
        total = tf.reduce_sum(render_bev(SMALL, FRAMES, point_offsets, smooth).features * weights)
    return tape.gradient(total, point_offsets).numpy()


def test_smooth_gradient_changes_features_more_than_exact_gradient():
    weights = np.random.default_rng(0).standard_normal((2, *SMALL.bev_shape, 6), np.float32)

    def compute_gain(direction):
        point_offsets = np.float32(0.15) * np.sign(direction, dtype="f")
        after, before = (
            render_bev(SMALL, FRAMES, offsets, None).features for offsets in (point_offsets, None)
        )
        return np.sum((after - before) * weights)

    exact, smooth = compute_gradient(0.0, weights), compute_gradient(1.0, weights)
    assert np.abs(exact[..., :2]).max() < 0.01 * np.abs(exact[..., 2]).max()
    assert (np.abs(smooth).mean((0, 1)) > 0.3 * np.abs(smooth).mean()).all()
    noise = np.random.default_rng(1).standard_normal(exact.shape)
    assert compute_gain(smooth) > 5 * max(abs(compute_gain(exact)), abs(compute_gain(noise)))
