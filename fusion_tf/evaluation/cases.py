"""A fusion model on a dataset, and its evaluation cases."""

from collections.abc import Sequence

from advdet.attacks.base import Attack
from advdet.data.batching import EvaluationLoadFn
from advdet.evaluation.case import EvaluationCase, Metric, StallMetric
from advdet.runtime.compilation import TraceOptions
from fusion_tf.attacks.config import SensorAttackConfig
from fusion_tf.attacks.sensor_attack import BoundSensorAttack, PerturbedFrames, SensorOptimizer
from fusion_tf.attacks.sensor_faults import BEAM_COUNT, SensorFaultAttack
from fusion_tf.attacks.worst_case import VARIANT_RULE, WorstCaseSensorAttack
from fusion_tf.data.frames import FrameBatch
from fusion_tf.evaluation.certification import (
    CertifiedRecallMetric,
    SensorCertifier,
    SoundnessCheck,
)
from fusion_tf.evaluation.metrics import ModelOutputMetric, WorstCaseMetric
from fusion_tf.evaluation.predictor import FusionPredictor
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.redundant import RedundantDetector
from fusion_tf.records import FusionRecord


class EvaluatedFusionModel:
    """One model's compiled functions, which all its cases share.

    Args:
        model: The scored model.
        class_indices: The classes that the dataset labels.
        lidar_origin: The scanner's position in the frame of the points, for sensor faults.
        trace_options: Of every compiled function.
        lidar_beam_count: The scanner's, for sensor faults.
    """

    def __init__(
        self,
        model: FusionDetector,
        class_indices: tuple[int, ...],
        lidar_origin: Sequence[float] = (0, 0, 0),
        trace_options: TraceOptions | None = None,
        lidar_beam_count: int = BEAM_COUNT,
    ) -> None:
        self.optimizer = SensorOptimizer(model, trace_options)
        self.predictor = FusionPredictor(model, class_indices, trace_options)
        self._lidar_origin, self._lidar_beam_count = lidar_origin, lidar_beam_count
        self._certifier = None
        if isinstance(model, RedundantDetector):
            self._certifier = SensorCertifier(model, class_indices, trace_options)

    def bind_attack(
        self, config: SensorAttackConfig, source: SensorOptimizer | None = None
    ) -> Attack[FrameBatch, PerturbedFrames]:
        """Return the attack on this model, optimized against `source` if that is another."""
        optimizer = source or self.optimizer
        if config.fault:
            return SensorFaultAttack(
                config.name, config.fault, self._lidar_origin, self._lidar_beam_count
            )
        if optimizer is self.optimizer:
            config = config.restrict_to_sensors(optimizer.model.sensors)
        if config.restarts is None or not config.constraints:
            return BoundSensorAttack(config, optimizer)
        return WorstCaseSensorAttack(
            config, optimizer, lambda inputs: self.predictor.predict(inputs).detections
        )

    def build_case(
        self,
        config: SensorAttackConfig,
        load_batch: EvaluationLoadFn,
        metadata: FusionRecord,
        source: SensorOptimizer | None = None,
        metrics: Sequence[Metric] = (),
    ) -> EvaluationCase:
        """Score this model under an attack, with further `metrics`. See `bind_attack`."""
        attack = self.bind_attack(config, source)
        is_worst_case = isinstance(attack, WorstCaseSensorAttack)
        record_fields: FusionRecord = {**metadata, **config.to_record_fields()}
        metrics = [ModelOutputMetric(), StallMetric(), *metrics]
        if self._certifier and config.certifies:
            metrics.append(CertifiedRecallMetric(self._certifier))
        elif self._certifier and not config.is_clean:
            metrics.append(SoundnessCheck(self._certifier))
        return EvaluationCase(
            model_name=metadata["model"],
            load_batch=load_batch,
            attack=attack,
            predictor=self.predictor,
            metadata=record_fields,
            metrics=[*metrics, WorstCaseMetric()] if is_worst_case else metrics,
            variant_rule=VARIANT_RULE if is_worst_case else None,
        )
