import numpy as np
import pytest

from advdet.data.datasets.simulated import LIDAR, read_driving
from advdet.data.entry import Modality
from fusion_tf.attacks.parsing import parse_sensor_attack
from fusion_tf.attacks.sensor_faults import apply_sensor_fault
from fusion_tf.data.frames import build_frame_load_fn

DATASET = read_driving("val").take(2)


@pytest.fixture(scope="module")
def frames():
    return build_frame_load_fn(DATASET, (128, 256), 0, Modality.POINT_CLOUD)([0, 1])[0]


def apply_fault(text, frames):
    fault = parse_sensor_attack(text).fault
    return apply_sensor_fault(fault, frames, DATASET.entries[0].lidar_origin)


def find_beam_indices(frames):
    points = frames.point_clouds.points[frames.point_clouds.valid]
    return set(LIDAR.project_points(points)[:, 1].astype(int).tolist())


@pytest.mark.parametrize("beam_count", [8, 16, 32, 64])
def test_beams_fault_keeps_every_nth_beam(beam_count, frames):
    actual = find_beam_indices(apply_fault(f"beams:{beam_count}", frames).frames)
    assert actual == find_beam_indices(frames) & set(range(0, 64, 64 // beam_count))


def test_miscalibrated_fault_rotates_each_point_cloud_about_its_own_axis(frames):
    _, point_offsets = apply_fault("miscalibrated:3", frames)
    all_rays, rotations = frames.point_clouds.points - LIDAR.position, []
    for rays, offsets in zip(all_rays, point_offsets, strict=True):
        rotations.append(rotation := np.linalg.lstsq(rays, rays + offsets, rcond=None)[0])
        np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-5)
        assert np.degrees(np.arccos((np.trace(rotation) - 1) / 2)) == pytest.approx(3, abs=0.01)
    assert not np.allclose(*rotations, atol=1e-3)


def test_no_camera_fault_zeroes_image_and_keeps_padding(frames):
    images = apply_fault("no_camera", frames).frames.camera.images
    assert images[:, 16:112].max() == 0
    np.testing.assert_array_equal(images[:, :16], frames.camera.images[:, :16])


def test_beams_fault_keeps_the_same_fraction_of_fewer_beams():
    dataset, fault = read_driving("val", "calibrated"), parse_sensor_attack("beams:16").fault
    frames, _ = build_frame_load_fn(dataset, (96, 256), 0, Modality.POINT_CLOUD)([0])
    entry = dataset.entries[0]
    result = apply_sensor_fault(fault, frames, entry.lidar_origin, entry.lidar_beam_count)
    assert {index // 4 for index in find_beam_indices(result.frames)} == {0, 4, 8, 12}
