"""The values of `train --method`: each builds a defense and the phases that train it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from advdet.detectors.base import TrainableDetector
from advdet.training.optimizers import OPTIMIZERS, OptimizerFactory, create_adamw, create_muon
from advdet.training.phase import TrainingPhase
from apm_tf.attacks.goals import AttackGoal
from apm_tf.config import TrainConfig
from apm_tf.defenses import unet
from apm_tf.defenses.hard_mask import HardMaskDefense
from apm_tf.defenses.inpainting import Inpainter
from apm_tf.defenses.masknet import SoftMaskDefense
from apm_tf.defenses.sac import SegmentAndComplete
from apm_tf.defenses.serialization import TrainedDefense
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.detectors.registry import require_trainable
from apm_tf.threat_model import ThreatModel
from apm_tf.training import apm
from apm_tf.training.hardened import build_calibration_phase, build_segmentation_phase
from apm_tf.training.inpainting import build_inpainting_phase
from apm_tf.training.roc import build_roc_phase
from apm_tf.training.sac import build_sac_phases
from apm_tf.training.segmentation import CropTrainingConfig

# Plain PGD stalls on a binary mask, and would overstate its robustness.
HARD_MASK_VALIDATION_ATTACKS = (
    "clean",
    "pgd:20:start=picture:step=0.01:blur=1:warp=60:open=3:backward=absent",
    "noise",
)


class TrainingMethod(NamedTuple):
    defense: TrainedDefense | None  # None if only the detector is tuned
    phases: Sequence[TrainingPhase]
    validation_attacks: Sequence[str]


@dataclass(frozen=True)
class _MethodInputs:
    config: TrainConfig
    detector: DetectorHandle
    threat_model: ThreatModel
    class_indices: tuple[int, ...]

    @property
    def trainable_detector(self) -> TrainableDetector:
        return require_trainable(self.detector.model, self.detector.name)

    @property
    def pgd_name(self) -> str:
        return f"pgd:{max(self.config.attack_steps, 1)}"

    def build_attack(self) -> apm.TrainingAttack:
        config = self.config
        goals = tuple(goal.lower() for goal in config.goals) or ("hide",)
        for goal in goals:
            AttackGoal(goal).resolve_classes(self.detector.class_names)
        tv_weights = tuple(map(float, config.tv_weights)) or (0.0,)
        return apm.TrainingAttack(
            self.threat_model, config.attack_steps, goals, tv_weights, config.patch_local
        )

    def build_crop_config(self, optimizer: OptimizerFactory) -> CropTrainingConfig:
        config, detector = self.config, self.detector.gradient_source
        return CropTrainingConfig(
            config.learning_rate, config.attack_steps, detector, self.threat_model, optimizer
        )


def _build_paper(inputs: _MethodInputs) -> TrainingMethod:
    config = inputs.config
    graph = unet.build_masknet_graph(config.masknet_width)
    defense = SoftMaskDefense(unet.initialize_mask_network(graph, config.seed))
    attack = inputs.build_attack(), config.bare_patches
    phases = [
        apm.build_masknet_phase(
            defense, inputs.detector.gradient_source, *attack, config.steps, config.learning_rate
        )
    ]
    if config.tune_steps:
        schedule = config.tune_steps, config.tune_learning_rate
        phases.append(
            apm.build_joint_tuning_phase(defense, inputs.trainable_detector, *attack, *schedule)
        )
    return TrainingMethod(defense, phases, ["clean", inputs.pgd_name, f"{inputs.pgd_name}:open=1"])


def _build_adv(inputs: _MethodInputs) -> TrainingMethod:
    config = inputs.config
    phase = apm.build_adv_phase(
        inputs.trainable_detector, inputs.build_attack(), config.steps, config.learning_rate
    )
    return TrainingMethod(None, [phase], ["clean", inputs.pgd_name])


def _build_roc(inputs: _MethodInputs) -> TrainingMethod:
    config = inputs.config
    phase = build_roc_phase(inputs.trainable_detector, config.steps, config.learning_rate)
    return TrainingMethod(None, [phase], ["clean", "noise"])


def _build_hardened(inputs: _MethodInputs) -> TrainingMethod:
    config, crops = inputs.config, inputs.build_crop_config(create_muon)
    graph = unet.build_hardened_graph(config.masknet_width)
    network = unet.initialize_mask_network(graph, config.seed)
    inpainter = Inpainter(unet.initialize_inpainter_network(config.seed))
    phases = [
        build_segmentation_phase(network, crops, config.steps),
        build_inpainting_phase(inpainter, crops, inputs.class_indices, config.fill_steps or 0),
        build_calibration_phase(network, inputs.threat_model, config.steps, config.learning_rate),
    ]
    return TrainingMethod(HardMaskDefense(network, inpainter), phases, HARD_MASK_VALIDATION_ATTACKS)


def _build_sac(inputs: _MethodInputs) -> TrainingMethod:
    config = inputs.config
    network = unet.initialize_mask_network(unet.build_sac_graph(config.masknet_width), config.seed)
    phases = build_sac_phases(network, inputs.build_crop_config(create_adamw), config.steps)
    defense = SegmentAndComplete(network, None, inputs.threat_model)
    return TrainingMethod(defense, phases, HARD_MASK_VALIDATION_ATTACKS)


_METHOD_BUILDERS: dict[str, Callable[[_MethodInputs], TrainingMethod]] = {
    "hardened": _build_hardened,
    "paper": _build_paper,
    "sac": _build_sac,
    "adv": _build_adv,
    "roc": _build_roc,
}


def build_training_method(
    config: TrainConfig,
    detector: DetectorHandle,
    threat_model: ThreatModel,
    class_indices: tuple[int, ...],
) -> TrainingMethod:
    """Create the variables and phases of `config.method`. Call it in the strategy's scope.

    Args:
        config: The method and its hyperparameters.
        detector: Its `gradient_source` must have been read outside the scope.
        threat_model: Places the training patches.
        class_indices: The classes that the training data labels.

    Raises:
        UserError: The method tunes the detector, which has no training loss.
    """
    inputs = _MethodInputs(config, detector, threat_model, class_indices)
    method = _METHOD_BUILDERS[config.method](inputs)
    first_phase, *later_phases = method.phases
    if config.optimizer:
        first_phase = replace(first_phase, optimizer=OPTIMIZERS[config.optimizer])
    return method._replace(phases=[p for p in (first_phase, *later_phases) if p.steps])
