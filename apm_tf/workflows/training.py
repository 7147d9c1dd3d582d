"""What `train`, `finetune` and `patch` share: their data, and their call of the shared workflow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from advdet.data.dataset import MAX_VALIDATION_SIZE, DetectionDataset
from advdet.data.registry import TRAINING_SPLITS, VALIDATION_SPLITS, load_dataset
from advdet.data.training_loader import AugmentedImageLoader
from advdet.evaluation.case import EvaluationCase
from advdet.evaluation.pseudo_labels import add_pseudo_labels
from advdet.evaluation.validation import VALIDATION_MODEL_NAME, Validator
from advdet.runs.context import RunContext
from advdet.runs.manifest import is_format_1_run
from advdet.runs.training_images import TrainingImages
from advdet.runtime.distribute import DistributedContext
from advdet.structures.records import EvaluationRecord
from advdet.training.phase import TrainingPhase
from advdet.utils import console
from advdet.workflows.data_selection import (
    ScoredData,
    list_data_notes,
    load_split,
    remap_to_detector,
    remove_holdout,
    remove_training_images,
)
from advdet.workflows.evaluation import create_evaluator
from advdet.workflows.training import TrainingPlan, run_training
from apm_tf.attacks.base import PatchAttack
from apm_tf.attacks.registry import parse_attack_as
from apm_tf.config import DetectorTrainingConfig, TrainConfig
from apm_tf.defenses.registry import load_defense
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.records import DefenseRecord
from apm_tf.reporting.reporter import DefenseReporter
from apm_tf.threat_model import ThreatModel
from apm_tf.workflows.inputs import describe_setting, open_detector_run


def load_training_dataset(
    config: DetectorTrainingConfig, class_names: Sequence[str]
) -> DetectionDataset:
    """Load `--data` with its own class names, without any images held out for testing."""
    dataset = load_split(config.data, config.split, TRAINING_SPLITS, class_names, config.images)
    dataset = dataset.take(config.limit)
    return (
        dataset if is_format_1_run(config) else remove_holdout(dataset, config.split, config.seed)
    )


def build_validation_cases(model: EvaluatedModel, attacks: Sequence[str]) -> list[EvaluationCase]:
    metadata: DefenseRecord = {"defense": VALIDATION_MODEL_NAME}
    return [model.build_case(parse_attack_as(text, PatchAttack), metadata) for text in attacks]  # type: ignore[type-abstract]


def describe_training(
    config: TrainConfig, detector: DetectorHandle, update_count: int, seconds: float | None
) -> DefenseRecord:
    """Return the record fields of the defense that has been saved in `config.out`."""
    threat_model = ThreatModel.from_config(config)
    saved = load_defense(str(config.output_directory.absolute())).attach(detector, threat_model)
    return {
        "defense": str(config.out),
        "defense_weights": saved.fingerprint,
        "threat": str(threat_model),
        "training": {
            "method": config.method,
            "updates": update_count,
            "attack_steps": config.attack_steps,
            "batch_size": config.batch_size,
            "seconds": seconds,
        },
    }


@dataclass(frozen=True, kw_only=True)
class TrainingTask:
    """What differs between the commands that train.

    Attributes:
        dataset: From `load_training_dataset`, with the class indices that `phases` expect.
        build_validation_cases: Given the run and the validation data.
        finish: Given the run, the last validation's records and the seconds spent on updates. It
            saves the weights, and returns the run's records.
        more_data: Further sources to train on.
        inherited_images: Those that the initial weights were trained on.
        erase_boxes: Augment by random erasing.
        reuse_results: See `run_training`.
        calibrate: Given the run and all validation data, after the last update. The validation
            is then repeated.
        max_validation_size: Of the split from `dataset`. With `calibrate`, the validations during
            training use only `MAX_VALIDATION_SIZE` of those images.
    """

    dataset: DetectionDataset
    phases: Sequence[TrainingPhase]
    build_validation_cases: Callable[[RunContext, DetectionDataset], Sequence[EvaluationCase]]
    finish: Callable[[RunContext, list[DefenseRecord], float | None], list[DefenseRecord]]
    more_data: Sequence[str] = ()
    inherited_images: TrainingImages = field(default_factory=TrainingImages)
    erase_boxes: bool = False
    reuse_results: bool = True
    calibrate: Callable[[RunContext, DetectionDataset], None] | None = None
    max_validation_size: int = MAX_VALIDATION_SIZE


def run_training_task(
    config: DetectorTrainingConfig,
    distributed: DistributedContext,
    detector: DetectorHandle,
    task: TrainingTask,
) -> list[DefenseRecord]:
    """Split off the validation data, and train or resume in `config.out`."""
    class_names, model = task.dataset.class_names, detector.model
    more_datasets = [
        remap_to_detector(load_dataset(s, TRAINING_SPLITS, class_names), class_names).take(
            config.limit
        )
        for s in task.more_data
    ]
    all_data = task.dataset.concatenate(more_datasets)
    fingerprints = {}
    if config.val_data:
        training = task.dataset
        validation = load_dataset(config.val_data, VALIDATION_SPLITS, class_names)
        validation = validation.remap_classes(class_names).take(config.limit)
        if not is_format_1_run(config):
            validation = remove_training_images(validation, all_data, config.val_data)
        fingerprints["validation_data"] = validation.compute_fingerprint()
    else:
        training, validation = task.dataset.split_validation(config.seed, task.max_validation_size)
    metadata = describe_setting(detector, validation, "float32")
    metadata.update({"data": config.val_data or str(config.data), "split": "validation"})
    if notes := list_data_notes(task.dataset, validation, *more_datasets):
        metadata["notes"] = notes

    def build_plan() -> TrainingPlan:
        for note in notes:  # before training, since the report follows it
            console.log_info(note)
        labeled_validation, labeled_training, *labeled_more = (
            add_pseudo_labels(dataset, model) for dataset in (validation, training, *more_datasets)
        )

        def build_validator(images: DetectionDataset) -> Validator:
            evaluator = create_evaluator(run, ScoredData(images))
            return Validator(evaluator, task.build_validation_cases(run, images))

        validator = build_validator(
            labeled_validation.take(MAX_VALIDATION_SIZE if task.calibrate else None)
        )

        def finish_run(seconds: float | None) -> list[EvaluationRecord]:
            if task.calibrate:
                task.calibrate(run, labeled_validation)
            final_validator = build_validator(labeled_validation) if task.calibrate else validator
            records = cast("list[DefenseRecord]", final_validator.get_latest_records())
            return [*task.finish(run, [{**record, **metadata} for record in records], seconds)]

        loader = AugmentedImageLoader(
            labeled_training.concatenate(labeled_more),
            model.image_size,
            config.seed,
            task.erase_boxes,
            resize_mode=model.resize_mode,
        )
        return TrainingPlan(
            phases=task.phases, loader=loader, validator=validator, finish=finish_run
        )

    with open_detector_run(config, distributed, detector, all_data, fingerprints) as run:
        images = TrainingImages.merge(
            [TrainingImages.from_dataset(all_data), task.inherited_images]
        )
        records = run_training(
            run, config, images, build_plan, DefenseReporter(), reuse_results=task.reuse_results
        )
    return cast("list[DefenseRecord]", records)
