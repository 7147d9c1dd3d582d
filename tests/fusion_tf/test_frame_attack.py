import numpy as np
import pytest
from fusion_factories import (
    CAR,
    PEDESTRIAN,
    PROJECTION,
    TO_CAMERA,
    build_random_frame,
    build_tiny_avod_model,
    build_tiny_fusion_model,
)
from PIL import Image

from advdet.data.datasets.simulated import WIDE_CAMERA, read_driving
from advdet.data.entry import Annotations, Modality
from fusion_tf import Pipeline, SensorAttack, UserError
from fusion_tf.attacks.losses import compute_attack_loss
from fusion_tf.data.frames import SensorFrame
from fusion_tf.models.input_builder import build_frame_batch_from_arrays

FRAME = build_random_frame()
# Twice the network's resolution, so that the two pixel coordinate systems differ.
IMAGE = FRAME.sample.image.resize((128, 80))
LARGE_PROJECTION = np.diag([2, 2, 1]) @ PROJECTION
OBJECTS = {"boxes": np.multiply([CAR, PEDESTRIAN], 2), "names": ["car", "pedestrian"]}
POINTS = np.pad(FRAME.point_cloud.points, [(0, 0), (0, 1)])  # with KITTI's fourth column
POINTS[::3, 0] *= -1
IS_BEHIND_CAMERA = POINTS[:, 0] < 0
ARRAYS = IMAGE, POINTS, LARGE_PROJECTION, TO_CAMERA


@pytest.fixture(scope="module")
def model():
    return build_tiny_fusion_model("early")


@pytest.fixture(scope="module")
def attack(model):
    return SensorAttack(model, "image:8+lidar:0.3", min_score=0)


@pytest.fixture(scope="module")
def result(attack):
    return attack(*ARRAYS, **OBJECTS)


def compute_loss(model, result, to_camera, annotations, objective):
    """Return the attack's loss on the returned arrays. `annotations` are in their pixels."""
    arrays = result.image, result.points, result.projection, to_camera
    frames = build_frame_batch_from_arrays(model, *arrays, annotations).frames
    inputs = model.build_inputs(frames.camera.images, model.render_lidar(frames))
    return float(compute_attack_loss(model, inputs, frames.camera.ground_truth, objective)[0])


def assert_pipeline_reproduces_detections(model, result, to_camera):
    """The attack's input image has twice the size of `result.image`."""
    actual = Pipeline(model, min_score=0)(result.image, result.points, result.projection, to_camera)
    assert len(actual.scores)
    np.testing.assert_allclose(actual.scores, result.detections_after.scores, atol=1e-6)
    np.testing.assert_allclose(2 * actual.boxes, result.detections_after.boxes, atol=1e-3)


def test_image_changes_by_at_most_epsilon(result):
    resized = np.asarray(IMAGE.resize((64, 40), Image.Resampling.BILINEAR), int)
    assert result.image.dtype == np.uint8
    assert np.abs(result.image - resized).max() == 8


def test_points_move_by_at_most_epsilon(result):
    assert np.abs(result.point_offsets).max() == np.float32(0.3)
    np.testing.assert_array_equal(result.points, POINTS[:, :3] + result.point_offsets)


def test_only_points_in_front_of_camera_move(result):
    np.testing.assert_array_equal(result.point_offsets.any(1), ~IS_BEHIND_CAMERA)


def test_projection_maps_to_returned_image(result):
    np.testing.assert_allclose(result.projection, PROJECTION)


def test_detections_before_match_pipeline(model, result):
    expected = Pipeline(model, min_score=0)(*ARRAYS)
    np.testing.assert_allclose(result.detections_before.scores, expected.scores, atol=1e-6)
    np.testing.assert_allclose(result.detections_before.boxes, expected.boxes, atol=1e-3)


def test_returned_arrays_reproduce_detections_after(model, result):
    assert_pipeline_reproduces_detections(model, result, TO_CAMERA)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["image:8", "lidar:0.3"])
def test_attack_is_stronger_than_noise(text, model):
    attacked_loss, noise_loss = (
        compute_loss(
            model,
            SensorAttack(model, f"{text}{option}")(*ARRAYS, **OBJECTS),
            TO_CAMERA,
            FRAME.sample.annotations,
            "box",
        )
        for option in ("", ":noise")
    )
    assert attacked_loss < noise_loss - 0.02 * abs(noise_loss)


def test_seed_determines_result(attack, result):
    np.testing.assert_array_equal(attack(*ARRAYS, **OBJECTS).points, result.points)
    assert (attack(*ARRAYS, **OBJECTS, seed=1).points != result.points).any()


def build_rgb_model(logit_offset):
    """Return a model whose scores are all near 1 or near 0, by the sign of `logit_offset`."""
    model = build_tiny_fusion_model("rgb")
    bias = model.network.blocks[-1].bias
    bias.assign(bias + np.tile(np.float32([0] * 4 + [logit_offset] * 4), 2))
    return model


def test_objects_default_to_confident_detections():
    attack = SensorAttack(build_rgb_model(2), "image:8:steps=2", min_score=0.5)
    result = attack(*ARRAYS)
    detections = result.detections_before
    expected = attack(*ARRAYS, boxes=detections.boxes, names=detections.names)
    np.testing.assert_array_equal(result.image, expected.image)


def test_call_rejects_frame_without_confident_detection():
    with pytest.raises(UserError, match="detects no object"):
        SensorAttack(build_rgb_model(-9), "image:2")(*ARRAYS)


def test_call_rejects_car_attack_without_car(model):
    with pytest.raises(UserError, match="no object is a car"):
        SensorAttack(model, "image_car:2")(*ARRAYS, boxes=[CAR], names=["pedestrian"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boxes": CAR, "names": ["car"]}, r"boxes has shape \(4,\)"),
        ({"boxes": np.zeros((0, 4))}, "M at least 1"),
        ({"boxes": [CAR, CAR[:3]], "names": ["car"] * 2}, "boxes has type list"),
        ({"boxes": [CAR]}, "expected a list of 1 class names"),
        ({"boxes": [CAR] * 3, "names": "car"}, "names is 'car'"),
        ({"names": ["car"]}, "without boxes"),
        ({"boxes": [CAR], "names": ["tram"]}, "names has 'tram'; expected any of car"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]], "names": ["car"]}, "fractions"),
        ({"boxes": [[200, 0, 220, 20]], "names": ["car"]}, "outside its image"),
        ({"boxes": [[30, 0, 20, 20]], "names": ["car"]}, "inverted"),
        (OBJECTS | {"seed": -1}, "seed is -1"),
    ],
)
def test_call_rejects_invalid_argument(options, message, attack):
    with pytest.raises(UserError, match=message):
        attack(*ARRAYS, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("no_camera", "no sensor fault or @MODEL"),
        ("image:2@other", "no sensor fault or @MODEL"),
        ("lidar:0.3", "reads the lidar"),
        ("image_car:2", "needs a class named car"),
        ("radar", "Invalid attack"),
        (["image:2"], "expected a string"),
    ],
)
def test_constructor_rejects_invalid_attack(text, message):
    with pytest.raises(UserError, match=message):
        SensorAttack(build_tiny_fusion_model("rgb", ("helmet",)), text)


def test_constructor_rejects_other_model_type():
    with pytest.raises(UserError, match="model has type dict"):
        SensorAttack({})


@pytest.fixture(scope="module")
def avod_model():
    return build_tiny_avod_model()


@pytest.mark.parametrize("objective", ["box", "loss"])
def test_avod_rejects_objective_that_needs_3d_labels(objective, avod_model):
    with pytest.raises(UserError, match=f"objective={objective} of avod needs 3D labels"):
        SensorAttack(avod_model, f"image:2:objective={objective}")


@pytest.mark.slow
class TestAvod:
    @pytest.fixture(scope="class")
    @staticmethod
    def frame():
        """A simulated frame of twice the network's size, with only its cars."""
        entries = read_driving("val").remap_classes(["car"]).entries
        entry = next(entry for entry in entries if not entry.load().annotations.crowd.all())
        return SensorFrame.from_entry(entry, Modality.BOXES_3D)

    @staticmethod
    def run_attack(model, frame, text):
        (image, annotations), point_cloud, geometry = frame
        focal_length, (center_x, center_y) = WIDE_CAMERA.focal_length, WIDE_CAMERA.principal_point
        projection = [[focal_length, 0, center_x, 0], [0, focal_length, center_y, 0], [0, 0, 1, 0]]
        arrays = image, point_cloud.points, projection, geometry.to_camera
        names = ["car"] * len(annotations.xyxy)
        return SensorAttack(model, text, min_score=0)(*arrays, boxes=annotations.xyxy, names=names)

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, avod_model, frame):
        return cls.run_attack(avod_model, frame, "image:8+lidar:0.15:steps=4")

    def test_default_objective_lowers_scores_more_than_noise(self, avod_model, frame, result):
        noise = self.run_attack(avod_model, frame, "image:8+lidar:0.15:noise")
        xyxy, labels, crowd = frame.sample.annotations
        annotations = Annotations(xyxy / 2, labels, np.zeros_like(crowd))
        attacked_loss, noise_loss = (
            compute_loss(avod_model, arrays, frame.geometry.to_camera, annotations, "hide")
            for arrays in (result, noise)
        )
        assert attacked_loss < noise_loss

    def test_returned_arrays_reproduce_detections_after(self, avod_model, frame, result):
        assert_pipeline_reproduces_detections(avod_model, result, frame.geometry.to_camera)
