import numpy as np
import pytest
from factories import read_records
from fusion_factories import (
    build_frame_batch,
    build_random_frame,
    build_tiny_fusion_model,
    run_in_directory,
)

from advdet.attacks.base import AttackResult
from advdet.certification.certificate import CertificateViolationError
from advdet.evaluation.case import BatchOutcome
from advdet.structures.boxes import Detections
from fusion_tf.attacks.parsing import parse_sensor_attack
from fusion_tf.attacks.sensor_attack import PerturbedFrames
from fusion_tf.evaluation import certification
from fusion_tf.evaluation.cases import EvaluatedFusionModel
from fusion_tf.evaluation.predictor import FusionPrediction

FRAMES = build_frame_batch(build_random_frame(0), build_random_frame(1))  # two objects in each
NO_DETECTIONS = Detections(np.zeros((2, 1, 4), "f"), np.zeros((2, 1), "i"), np.zeros((2, 1), "f"))


class FixedCertifier:
    def __init__(self, image, lidar):
        self._bounds = {"image": np.array(image), "lidar": np.array(lidar)}

    def compute_bounds(self, frames):
        return self._bounds


def build_outcome(changed_sensors):
    """Return the outcome of an attack that leaves no detection."""
    images = FRAMES.camera.images + ("image" in changed_sensors)
    offsets = np.zeros_like(FRAMES.point_clouds.points) + ("lidar" in changed_sensors)
    inputs = PerturbedFrames(FRAMES._replace(camera=FRAMES.camera._replace(images=images)), offsets)
    return BatchOutcome(
        FRAMES, AttackResult(inputs), FusionPrediction(NO_DETECTIONS, images, [], {})
    )


def test_certified_recall_lets_the_attacker_choose_a_sensor_for_each_frame():
    certifier = FixedCertifier(image=[[0.6, 0.3], [0.1, 0]], lidar=[[0, 0.6], [0.6, 0.3]])
    counts = certification.CertifiedRecallMetric(certifier).process(build_outcome([]))
    assert {key: values.tolist() for key, values in counts.items()} == {
        "true_objects": [2, 2],
        "certified_recall": [1, 0],
        "certified_recall_iou50": [1, 0],
        "certified_recall_image": [1, 2],
        "certified_recall_lidar": [2, 0],
    }


def test_soundness_check_raises_only_if_the_certifying_sensor_is_unchanged():
    check = certification.SoundnessCheck(FixedCertifier([[0, 0.6], [0, 0]], np.zeros((2, 2))))
    for changed_sensors in ["image"], ["image", "lidar"]:
        assert check.process(build_outcome(changed_sensors)) == {}
    with pytest.raises(CertificateViolationError, match=r"IoUs of \[0.6\]"):
        check.process(build_outcome(["lidar"]))


@pytest.mark.slow
def test_worst_on_one_sensor_tries_every_objective_and_respects_the_certificate():
    model = build_tiny_fusion_model("redundant")
    for index in model.network.graph.outputs:  # so that the heads have candidates
        model.network.get_block(index).bias.assign_add(np.tile([0, 0, 0, 0, 5.0, 0, 0, 0], 2))
    model.network.freeze()
    attack = parse_sensor_attack("worst:image:255+lidar:10:steps=2:sensors=1:restarts=1")
    case = EvaluatedFusionModel(model, (0, 1, 2)).build_case(attack, None, {"model": "tiny"})
    outcome = case.run_batch(FRAMES)
    assert list(outcome.attack_result.diagnostics["attempts"]) == [
        *(f"{sensor}:{name}" for sensor in ("image", "lidar") for name in model.objectives),
        "restart 1",
    ]
    frames, offsets = outcome.attack_result.inputs
    is_image_changed = (frames.camera.images != FRAMES.camera.images).any((1, 2, 3))
    assert (is_image_changed != offsets.any((1, 2))).all()
    (check,) = (m for m in case.metrics if isinstance(m, certification.SoundnessCheck))
    assert all(bounds.max() > 0.1 for bounds in check.certifier.compute_bounds(FRAMES).values())
    check.process(outcome)
    outcome.attack_result.diagnostics["attempts"]["lidar:hide"] = NO_DETECTIONS
    with pytest.raises(CertificateViolationError, match="lidar:hide left"):
        check.process(outcome)


@pytest.mark.slow
def test_trained_redundant_model_is_certified_and_others_are_skipped(tmp_path):
    flags = "--data=simulated:calibrated", "--limit=2", "--strategy=single", "--image_size=64x32"
    training = "train", "--model=redundant", "--network=compact", "--width=0.125", "--steps=1"
    run_in_directory(tmp_path, *training, *flags, "--out=redundant")
    build_tiny_fusion_model("early").save(tmp_path / "early/model.npz")
    command = "evaluate", *flags, "--attacks=certify"
    run_in_directory(tmp_path, *command, "--models=early,redundant", "--out=scores")
    (record,) = read_records(tmp_path / "scores").values()
    assert (record["model"], record["certified_recall"]) == ("redundant", 0)
    assert "Certified recall" in (tmp_path / "scores/report.html").read_text()


@pytest.mark.parametrize("attack", ["certify", "image:2:objective=outrank"])
def test_evaluate_rejects_attack_that_needs_a_redundant_model(attack, tmp_path):
    build_tiny_fusion_model("early").save(tmp_path / "early/model.npz")
    arguments = "evaluate", "--models=early", f"--attacks={attack}", "--limit=1", "--out=scores"
    assert "redundant" in run_in_directory(tmp_path, *arguments, status=2)
