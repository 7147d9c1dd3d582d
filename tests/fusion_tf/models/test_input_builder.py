import numpy as np
import pytest
from fusion_factories import build_tiny_fusion_model

from advdet.data.entry import Annotations
from advdet.errors import UserError
from fusion_tf.models.avod.config import AvodConfig
from fusion_tf.models.avod.detector import AvodDetector
from fusion_tf.models.input_builder import build_frame_batch_from_arrays

IMAGE = np.zeros((80, 128, 3), np.uint8)  # letterboxed to 64 x 40, with 12 rows above it
# In view, behind the camera, without a return, and in front but outside the image.
POINTS = np.array([[10, 0, 0, 1], [-3, 0, 0, 1], [np.nan, 0, 0, 1], [4, 8, 0, 1]])
PROJECTION = [[80, 0, 64, 0], [0, 80, 40, 0], [0, 0, 1, 0]]
TO_CAMERA = [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]


@pytest.fixture(scope="module")
def model():
    return build_tiny_fusion_model("early")


def build_input(model, points=POINTS, **options):
    return build_frame_batch_from_arrays(model, IMAGE, points, PROJECTION, TO_CAMERA, **options)


def test_point_indices_identify_kept_points(model):
    frames, _, point_indices = build_input(model)
    assert point_indices.tolist() == [0, 3]
    np.testing.assert_array_equal(frames.point_clouds.points[0], POINTS[[0, 3], :3])


def test_points_and_boxes_are_letterboxed_with_image(model):
    annotations = Annotations.from_rows("a test", [((10, 20, 30, 40), 1, False)])
    frames, original_size, _ = build_input(model, annotations=annotations)
    assert original_size == (128, 80)
    np.testing.assert_allclose(frames.point_clouds.pixels[0], [[32, 32], [-48, 32]], atol=1e-4)
    assert frames.camera.ground_truth.xyxy.tolist() == [[[5, 22, 15, 32]]]


def test_seed_sets_random_key(model):
    keys = [build_input(model, seed=seed).frames.camera.random_keys.tobytes() for seed in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


def test_ground_plane_is_fitted_for_avod():
    config = AvodConfig((18, 41), 0.5, 1 / 16, ((4.2, 1.8, 1.5),))
    ground = np.random.default_rng(0).uniform((4, -4, -1.9), (30, 4, -1.9), (500, 3))
    geometry = build_input(
        AvodDetector.create_untrained(config, (64, 64), 0), ground
    ).frames.geometry
    np.testing.assert_allclose(geometry.plane, [[0, -1, 0, 1.9]], atol=1e-5)
    assert geometry.to_camera.tolist() == [TO_CAMERA]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"points": POINTS[0]}, r"points has shape \(4,\)"),
        ({"seed": -1}, "seed is -1"),
        ({"annotations": Annotations.from_rows("", [((0, 0, 9, 9), 3, False)])}, "label 3"),
    ],
)
def test_invalid_argument_is_rejected(options, message, model):
    with pytest.raises(UserError, match=message):
        build_input(model, **options)
