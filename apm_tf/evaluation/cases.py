"""A defended detector on a dataset, and its evaluation cases."""

from dataclasses import dataclass

from advdet.data.batching import EvaluationLoadFn, build_image_load_fn
from advdet.data.dataset import DetectionDataset
from advdet.data.preprocessing import ResizeMode
from advdet.detectors.base import Detector
from advdet.errors import UserError
from advdet.evaluation.case import EvaluationCase, Metric, StallMetric
from advdet.runtime.compilation import TraceOptions
from apm_tf.attacks.base import BoundPatchAttack, PatchAttack
from apm_tf.attacks.certify import Certification
from apm_tf.attacks.static_patch import NoAttack
from apm_tf.attacks.victim import SAMPLE_IMAGE_COUNT, VictimModel
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.evaluation.certification import CertifiedRecallMetric, list_soundness_checks
from apm_tf.evaluation.mask_coverage import MaskCoverageMetric
from apm_tf.evaluation.predictor import DefensePredictor
from apm_tf.evaluation.success_rate import SuccessRateMetric
from apm_tf.records import DefenseRecord
from apm_tf.threat_model import ThreatModel


@dataclass(frozen=True)
class EvaluatedModel:
    """One model's compiled functions for one dataset, which all its cases share."""

    victim: VictimModel
    predictor: DefensePredictor
    load_batch: EvaluationLoadFn

    @staticmethod
    def from_model(
        model: DefendedDetector,
        threat_model: ThreatModel,
        dataset: DetectionDataset,
        *,
        resize_mode: ResizeMode = "letterbox",
        seed: int = 0,
        use_local_inference: bool = True,
        surrogate: Detector | None = None,
        trace_options: TraceOptions | None = None,
    ) -> EvaluatedModel:
        """See `VictimModel`. `seed` sets each image's random key."""
        size, sample_indices = model.image_size, range(min(SAMPLE_IMAGE_COUNT, len(dataset)))
        victim = VictimModel(
            model,
            threat_model,
            lambda: build_image_load_fn(dataset, size, 0, resize_mode)(sample_indices)[0],
            use_local_inference=use_local_inference,
            surrogate=surrogate,
            trace_options=trace_options,
        )
        predictor = DefensePredictor(model, dataset.class_indices, trace_options)
        return EvaluatedModel(
            victim, predictor, build_image_load_fn(dataset, size, seed, resize_mode)
        )

    def build_case(
        self, attack: PatchAttack, metadata: DefenseRecord, source: VictimModel | None = None
    ) -> EvaluationCase:
        """Score this model under `attack`, which is optimized against `source` if given.

        Raises:
            UserError: The attack names classes, and the dataset labels none of them.
        """
        goal = attack.goal.resolve_classes(self.victim.model.class_names)
        is_labeled = set(goal.source_classes) & set(self.predictor.class_indices)
        if goal.source_classes and goal.kind != "invent" and not is_labeled:
            raise UserError(f"The data labels none of the classes of '{attack.name}'.")
        metrics: list[Metric] = []
        if not isinstance(attack, NoAttack):
            metrics += [
                SuccessRateMetric(goal, self.predictor),
                StallMetric(),
                *list_soundness_checks(self.predictor),
            ]
        if isinstance(attack, Certification):
            metrics.append(CertifiedRecallMetric(self.victim, self.predictor))
        if self.victim.model.defense:
            metrics.append(MaskCoverageMetric())
        return EvaluationCase(
            model_name=metadata["defense"],
            load_batch=self.load_batch,
            attack=BoundPatchAttack(attack, source or self.victim),
            predictor=self.predictor,
            metadata=metadata,
            metrics=metrics,
        )
