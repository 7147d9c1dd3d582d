"""Each frame's worst attack over sensors, objectives and restarts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.attacks.base import AttackResult
from advdet.evaluation.coco_metrics import compute_ap
from advdet.evaluation.matching import compute_object_iou
from advdet.evaluation.worst_case import ScoredAttackResult, VariantRule, select_worst
from advdet.structures.boxes import Detections, GroundTruth
from advdet.utils.stateless_random import fold_in
from fusion_tf.attacks.config import SensorAttackConfig
from fusion_tf.attacks.sensor_attack import PerFrameSettings, PerturbedFrames, SensorOptimizer
from fusion_tf.data.frames import FrameBatch
from fusion_tf.model_types import ALL_OBJECTIVES, PAPER_EPSILONS

MATCH_IOUS = np.linspace(0.5, 0.95, 10, dtype=np.float32)  # COCO's
REDUCED_LIDAR_FRACTION = 0.5  # of its epsilon, in every other restart
FALSE_POSITIVE_WEIGHT = 0.2  # of a false positive's score, where a true positive's counts 1
VARIANT_GROUP = "attempts"
CHANGED_SENSORS_KEY = "changed_sensors"  # by attempt and sensor: [B] bool
VARIANT_RULE = VariantRule(compute_ap, [VARIANT_GROUP])


class _Perturbation(NamedTuple):
    settings: PerFrameSettings
    images: np.ndarray
    point_offsets: np.ndarray
    stalled: np.ndarray | None


def compute_detection_scores(detections: Detections, ground_truth: GroundTruth) -> np.ndarray:
    """Return each frame's contribution [B] to the AP of many. Unlike its own AP, scores count."""
    iou, scores = compute_object_iou(detections, ground_truth), np.asarray(detections.scores)
    credit = ((iou[..., None] >= MATCH_IOUS).mean(-1) * scores[..., None]).max(1).sum(1)
    return credit - FALSE_POSITIVE_WEIGHT * (scores.sum(1) - credit)


@dataclass(frozen=True)
class WorstCaseSensorAttack:
    """Tries every objective on each sensor and on both, then restarts each frame's strongest.

    A hardened model may resist the whole epsilon and fall to a smaller one, so restarts try both.

    Attributes:
        optimizer: Of the model that the perturbations are optimized against.
        detect: Of the model that is scored.
    """

    config: SensorAttackConfig
    optimizer: SensorOptimizer
    detect: Callable[[PerturbedFrames], Detections]

    @property
    def name(self) -> str:
        return self.config.name

    def _name_settings(self, settings: PerFrameSettings) -> list[str]:
        return [
            "+".join(c.name for c in compress(self.config.constraints, fractions))
            + f":{ALL_OBJECTIVES[objective_index]}"
            for fractions, objective_index in zip(*settings, strict=True)
        ]

    def _optimize(
        self, frames: FrameBatch, settings: PerFrameSettings
    ) -> AttackResult[PerturbedFrames]:
        config, fractions = self.config, settings.epsilon_fractions
        if config.sensor_count == 1:  # most attempts then need no gradient for the other sensor
            is_used = fractions.any(0)
            config = replace(config, constraints=tuple(compress(config.constraints, is_used)))
            settings = settings._replace(epsilon_fractions=fractions[:, is_used])
        return self.optimizer(config, frames, settings)

    def perturb(self, batch: FrameBatch) -> AttackResult[PerturbedFrames]:
        batch_size, constraints = len(batch.valid_region), self.config.constraints
        variants: dict[str, Detections] = {}
        changed_sensors: dict[str, dict[str, np.ndarray]] = {}

        def run_attack(
            settings: PerFrameSettings, restart: int
        ) -> ScoredAttackResult[_Perturbation]:
            keys = (
                fold_in(batch.camera.random_keys, restart) if restart else batch.camera.random_keys
            )
            frames = batch._replace(camera=batch.camera._replace(random_keys=keys))
            result, names = self._optimize(frames, settings), self._name_settings(settings)
            detections = tf.nest.map_structure(np.asarray, self.detect(result.inputs))
            name = f"restart {restart}" if restart else names[0]
            variants[name] = detections
            changed_sensors[name] = dict.fromkeys(PAPER_EPSILONS, np.zeros(batch_size, bool)) | {
                constraint.sensor: fractions > 0
                for constraint, fractions in zip(constraints, settings[0].T, strict=True)
            }
            images, offsets = result.inputs.frames.camera.images, result.inputs.point_offsets
            return ScoredAttackResult(
                np.array(names),
                compute_detection_scores(detections, batch.camera.ground_truth),
                detections,
                _Perturbation(settings, images, offsets, result.stalled),
            )

        sensor_sets = filter(any, product(np.array([1, 0], np.float32), repeat=len(constraints)))
        if count := min(self.config.sensor_count or 0, len(constraints)):
            sensor_sets = filter(lambda sensors: sum(sensors) == count, sensor_sets)
        all_settings = (
            PerFrameSettings(
                np.tile(sensors, (batch_size, 1)), np.full(batch_size, index, np.int32)
            )
            for sensors, index in product(sensor_sets, range(len(self.optimizer.model.objectives)))
        )
        worst = select_worst(run_attack(settings, 0) for settings in all_settings)
        strongest = worst.payload.settings
        scale = np.array(
            [REDUCED_LIDAR_FRACTION if c.sensor == "lidar" else 1 for c in constraints], np.float32
        )
        reduced = strongest._replace(epsilon_fractions=strongest.epsilon_fractions * scale)
        for restart in range(1, 1 + (self.config.restarts or 0)):
            worst = select_worst(
                [worst, run_attack(reduced if restart % 2 else strongest, restart)]
            )
        _, images, offsets, stalled = worst.payload
        frames = batch._replace(camera=batch.camera._replace(images=images))
        diagnostics = {
            "winner": worst.names,
            VARIANT_GROUP: variants,
            CHANGED_SENSORS_KEY: changed_sensors,
        }
        return AttackResult(PerturbedFrames(frames, offsets), stalled, diagnostics)
