"""From the names of defenses and attacks to the evaluator's cases."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from advdet.adapters.loading import is_adapter_reference
from advdet.config.options import Source
from advdet.data.dataset import DetectionDataset
from advdet.errors import UserError
from advdet.evaluation.case import EvaluationCase, Metric
from advdet.runs.training_images import TrainingImages
from advdet.runtime.compilation import TraceOptions
from apm_tf.attacks.base import AttackSpec, BoundPatchAttack, PatchAttack
from apm_tf.attacks.certify import Certification
from apm_tf.attacks.registry import is_custom_attack, load_attack
from apm_tf.attacks.worst_case import AuditSpec
from apm_tf.audit.auditor import Auditor
from apm_tf.audit.portfolio import compute_portfolio_fingerprint
from apm_tf.config import DetectorConfig
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.handle import AttachedDefense, has_same_architecture
from apm_tf.defenses.registry import is_defense, load_defense
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.detectors.registry import DETECTOR_NAMES, is_detector
from apm_tf.detectors.surrogate import SurrogateDetector
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.evaluation.feature_distance import FeatureDistanceMetric
from apm_tf.evaluation.latency import LatencyMetric
from apm_tf.records import DefenseRecord
from apm_tf.threat_model import ThreatModel


class EvaluationCaseBuilder:
    """Loads every defense, attack and `@SOURCE` at once, so a mistake is refused before any work.

    Args:
        detector: The detector behind every defense.
        threat_model: Places the patches.
        defenses: The table's columns.
        attacks: The table's rows.
        seed: Of the patches' random numbers, and of a source's random weights.
        add_certification: Add `certify` as the second row, if a defense has a certificate.

    Raises:
        UserError: A name is unknown or invalid, or two columns or rows have the same name.
    """

    def __init__(
        self,
        detector: DetectorHandle,
        threat_model: ThreatModel,
        defenses: Sequence[Source[Any]],
        attacks: Sequence[Source[Any]],
        seed: int = 0,
        *,
        add_certification: bool = False,
    ) -> None:
        self._detector, self._threat_model, self._seed = detector, threat_model, seed
        attack_sources = dict.fromkeys(attacks)
        self.attacks = list(map(load_attack, attack_sources))
        self._custom_attacks = [
            attack
            for source, attack in zip(attack_sources, self.attacks, strict=True)
            if is_custom_attack(source) and isinstance(attack, PatchAttack)
        ]
        for attack in self.attacks:
            attack.goal.resolve_classes(detector.class_names)
        self._defenses = list(map(load_defense, dict.fromkeys(defenses)))
        _check_unique("defenses", [defense.name for defense in self._defenses])
        _check_unique("attacks", [attack.name for attack in self.attacks])
        is_any_certifiable = any(defense.view_defense for defense in self._defenses)
        if self._has_certification and not is_any_certifiable:
            raise UserError(
                "certify needs a defense with a certificate: certified, objectseeker, or a run of "
                "`apm-tf train --method=certified`."
            )
        if add_certification and is_any_certifiable:
            self.attacks.insert(1, load_attack(Certification.syntax))
        self._models = {d.name: d.attach(detector, threat_model) for d in self._defenses}
        for name in [*(attack.source or "none" for attack in self.attacks), "none"]:
            if name not in self._models:
                self._models[name] = self._load_source(name)
        # The models whose detector is a black box, and through which a gradient is taken.
        self._surrogate_users = {
            name
            for attack in self.attacks
            for name in ([attack.source] if attack.source else [*self._column_names, "none"])
            if attack.needs_gradient
            and self._models[name].model.base_detector is detector.black_box
        }
        self._surrogate = detector.gradient_source if self._surrogate_users else None

    @property
    def _column_names(self) -> list[str]:
        return [defense.name for defense in self._defenses]

    @property
    def _has_certification(self) -> bool:
        return any(isinstance(attack, Certification) for attack in self.attacks)

    @property
    def certifies_every_defense(self) -> bool:
        return self._has_certification and all(d.view_defense for d in self._defenses)

    @property
    def has_user_function(self) -> bool:
        return bool(self._custom_attacks) or any(d.runs_user_code for d in self._defenses)

    @property
    def training_images(self) -> TrainingImages:
        """The images that the detector, any scored defense or any patch file was trained on."""
        parts = [self._detector.training_images, *(d.training_images for d in self._defenses)]
        return TrainingImages.merge(parts + [a.get_training_images() for a in self.attacks])

    def _load_source(self, name: str) -> AttachedDefense:
        """Load a defense in front of the detector or, failing that, another detector."""
        detector, path = self._detector, Path(name).expanduser()
        if is_defense(name) or not (is_detector(name) or is_adapter_reference(name)):
            return load_defense(name).attach(detector, self._threat_model)
        weights = (
            "random" if detector.config.weights == "random" and name in DETECTOR_NAMES else None
        )
        if path.suffix.lower() == ".cfg":
            weights = str(path.with_suffix(".weights"))
        config = DetectorConfig(
            detector=name, weights=weights, image_size=detector.config.image_size
        )
        source = DetectorHandle.from_config(config, self._seed).gradient_source
        if path.is_dir() and has_same_architecture(source, detector.model):
            source = source.resize_input(detector.image_size)
        resize_mode = detector.model.resize_mode
        surrogate = SurrogateDetector(
            source, detector.class_names, detector.image_size, resize_mode
        )
        if not surrogate.class_mapping:
            raise UserError(f"@{name} shares no class with --detector={detector.name}.")
        model = DefendedDetector(None, surrogate)
        return AttachedDefense(model, resize_mode, source.compute_fingerprint())

    def compute_fingerprints(self) -> dict[str, str]:
        """Return the manifest's entries for the defenses, sources and attacks."""
        size, class_count = self._detector.image_size, len(self._detector.class_names)
        hashes = [
            *(model.fingerprint for model in self._models.values()),
            self._surrogate.compute_fingerprint() if self._surrogate else None,
            *(attack.compute_fingerprint(size, class_count) for attack in self.attacks),
        ]
        fingerprints = {"defenses_and_patches": ",".join(filter(None, hashes)) or "none"}
        if any(isinstance(attack, AuditSpec) for attack in self.attacks):
            fingerprints["audit"] = compute_portfolio_fingerprint()
        return fingerprints

    def build_cases(
        self,
        dataset: DetectionDataset,
        metadata: DefenseRecord,
        *,
        analyses: Collection[str] = (),
        use_local_inference: bool = True,
        trace_options: TraceOptions | None = None,
    ) -> list[EvaluationCase]:
        """Return every defense under every attack, with `metadata` in each record."""
        models = {
            name: EvaluatedModel.from_model(
                attached.model,
                self._threat_model,
                dataset,
                resize_mode=attached.resize_mode,
                seed=self._seed,
                use_local_inference=use_local_inference,
                surrogate=self._surrogate if name in self._surrogate_users else None,
                trace_options=trace_options,
            )
            for name, attached in self._models.items()
        }
        cases = []
        for defense in self._defenses:
            model, attached = models[defense.name], self._models[defense.name]
            column: DefenseRecord = {
                "defense": defense.name,
                "defense_weights": attached.fingerprint,
                **metadata,
                "resize": attached.resize_mode,
            }
            if "training" in defense.training_record:
                column["training"] = defense.training_record["training"]
            shared: list[Metric] = []
            if "features" in analyses:
                shared.append(FeatureDistanceMetric(model.predictor))
            for attack in self.attacks:
                if isinstance(attack, Certification) and not defense.view_defense:
                    continue
                case = self._build_case(attack, defense.name, models, column)
                metrics = [*case.metrics, *shared]
                if "times" in analyses and attack is self.attacks[0]:
                    metrics.append(LatencyMetric(model.predictor, model.victim.samples))
                cases.append(replace(case, metrics=metrics))
        return cases

    def _build_case(
        self,
        attack: AttackSpec,
        name: str,
        models: dict[str, EvaluatedModel],
        column: DefenseRecord,
    ) -> EvaluationCase:
        if isinstance(attack, PatchAttack):
            return models[name].build_case(attack, column, models[attack.source or name].victim)
        assert isinstance(attack, AuditSpec)
        custom = [
            BoundPatchAttack(a, models[a.source or name].victim) for a in self._custom_attacks
        ]
        return Auditor(attack, models[name], models["none"].victim, custom).build_case(column)


def _check_unique(flag_name: str, names: Sequence[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two {flag_name} are named '{name}'; give each adapter its own name=.")
