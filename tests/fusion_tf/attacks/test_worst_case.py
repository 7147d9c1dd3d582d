import numpy as np
import pytest
from fusion_factories import (
    CAR,
    build_frame_batch,
    build_mixed_batch,
    build_random_frame,
    build_tiny_fusion_model,
)

from advdet.structures.boxes import Detections
from fusion_tf.attacks.parsing import parse_sensor_attack
from fusion_tf.attacks.worst_case import compute_detection_scores
from fusion_tf.evaluation.cases import EvaluatedFusionModel
from fusion_tf.model_types import OBJECTIVES

FRAMES = build_mixed_batch()
WORST = "worst:image:1+lidar:2:steps=2"


@pytest.fixture(scope="module")
def evaluated():
    return EvaluatedFusionModel(build_tiny_fusion_model("early"), (0, 1, 2))


def run_attack(evaluated, text):
    """Return each frame's detection score, and the attack's diagnostics."""
    result = evaluated.bind_attack(parse_sensor_attack(text)).perturb(FRAMES)
    detections = evaluated.predictor.predict(result.inputs).detections
    return compute_detection_scores(detections, FRAMES.camera.ground_truth), result.diagnostics


@pytest.fixture(scope="module")
def single_attack_scores(evaluated):
    """[12, B]: every objective on both sensors, on the image, and on the points."""
    return np.array(
        [
            run_attack(evaluated, f"{bounds}:steps=2:objective={objective}")[0]
            for bounds in ("image:1+lidar:2", "image:1+lidar:0", "image:0+lidar:2")
            for objective in OBJECTIVES
        ]
    )


@pytest.fixture(scope="module")
def worst_result(evaluated):
    return run_attack(evaluated, f"{WORST}:restarts=0")


@pytest.mark.slow
def test_worst_selects_lowest_score_of_each_frame(worst_result, single_attack_scores):
    assert len(set(single_attack_scores.argmin(0))) > 1
    np.testing.assert_allclose(worst_result[0], single_attack_scores.min(0), rtol=1e-5)


@pytest.mark.slow
def test_worst_logs_detections_of_every_variant(worst_result, single_attack_scores):
    logged_scores = [
        compute_detection_scores(detections, FRAMES.camera.ground_truth)
        for detections in worst_result[1]["attempts"].values()
    ]
    np.testing.assert_allclose(logged_scores, single_attack_scores, rtol=1e-5)


@pytest.mark.slow
def test_worst_names_strongest_objective(worst_result, single_attack_scores):
    expected = [OBJECTIVES[index % 4] for index in single_attack_scores.argmin(0)]
    assert [name.split(":")[1] for name in worst_result[1]["winner"]] == expected


@pytest.mark.slow
def test_worst_restarts_only_lower_scores(evaluated, worst_result):
    scores, _ = run_attack(evaluated, f"{WORST}:restarts=4")
    assert (scores <= worst_result[0]).all()
    assert (scores < worst_result[0]).any()


GROUND_TRUTH = build_frame_batch(build_random_frame(boxes=[(CAR, 0)])).camera.ground_truth
BOX = GROUND_TRUTH.xyxy[0, 0]


def score_rows(*rows):
    xyxy, labels, scores = (np.array([column]) for column in zip(*rows, strict=True))
    return compute_detection_scores(Detections(xyxy.astype("f"), labels, scores), GROUND_TRUTH)[0]


def test_detection_score_is_one_for_exact_detection():
    assert score_rows((BOX, 0, 1.0)) == 1


def test_detection_score_decreases_with_lower_iou_lower_score_and_wrong_class():
    shifted, less_confident = score_rows((BOX + 2, 0, 1.0)), score_rows((BOX + 2, 0, 0.5))
    assert 1 > shifted > less_confident > 0 > score_rows((BOX, 1, 0.5))


def test_detection_score_subtracts_false_positive():
    assert score_rows((BOX, 0, 1.0), (BOX + 30, 0, 1.0)) == pytest.approx(0.8)
