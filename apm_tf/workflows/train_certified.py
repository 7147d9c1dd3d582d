"""`train --method=certified`: select the views, distill, calibrate."""

from dataclasses import replace
from functools import cache

from advdet.certification.merge import MergeRule
from advdet.certification.view_selection import select_views
from advdet.certification.views import ViewSet
from advdet.data.batching import iterate_image_batches
from advdet.data.dataset import DetectionDataset
from advdet.data.training_loader import AugmentedImageLoader
from advdet.errors import UserError
from advdet.evaluation.case import EvaluationCase
from advdet.evaluation.merge_calibration import calibrate_min_score, collect_calibration_samples
from advdet.evaluation.pseudo_labels import add_pseudo_labels
from advdet.runs.context import RunContext, connect_workers
from advdet.training.optimizers import OPTIMIZERS
from advdet.utils import console
from advdet.workflows.data_selection import remap_to_detector
from apm_tf.config import TrainConfig
from apm_tf.defenses.certified import CertifiedDefense
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.detectors.registry import require_trainable
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.records import DefenseRecord
from apm_tf.threat_model import ThreatModel
from apm_tf.training.coverage_sampling import sample_coverage
from apm_tf.training.distillation import build_distillation_phase
from apm_tf.workflows.training import (
    TrainingTask,
    build_validation_cases,
    describe_training,
    load_training_dataset,
    run_training_task,
)

MAX_CALIBRATION_IMAGES = 200
MAX_COVERAGE_IMAGES = 256
COVERAGE_EPOCHS = 4  # each image is augmented this many times
UNCALIBRATED_MIN_SCORE = 0.5  # for the validations during training
OFF_CENTER_PENALTY = 0.25  # if the threat centers its patches on objects


def train_certified_defense(config: TrainConfig) -> list[DefenseRecord]:
    """Train the certified defense into `config.out`, or resume that.

    Returns:
        The record of `certify` on the validation images, after calibration.

    Raises:
        UserError: An input is invalid, the detector cannot be trained, the loss diverges, or the
            directory holds another run.
    """
    threat_model = ThreatModel.from_config(config)
    with connect_workers(config) as distributed:
        detector = DetectorHandle.from_config(config, config.seed)
        teacher = require_trainable(detector.model, detector.name)
        dataset = load_training_dataset(config, detector.class_names)
        dataset = remap_to_detector(dataset, detector.class_names)
        with distributed.strategy.scope():
            student = teacher.copy_with_classes(teacher.class_names, config.seed)
        get_views = cache(lambda: _select_views(config, detector, dataset))
        phase = build_distillation_phase(
            teacher, student, get_views, config.steps, config.learning_rate
        )
        if config.optimizer:
            phase = replace(phase, optimizer=OPTIMIZERS[config.optimizer])
        is_centered = (threat_model.kind, threat_model.place) == ("per_object", "centre")
        rule = MergeRule(UNCALIBRATED_MIN_SCORE, OFF_CENTER_PENALTY if is_centered else 0.0)

        def get_defense() -> CertifiedDefense:
            return CertifiedDefense(student, get_views(), rule, detector.fingerprint)

        def build_cases(run: RunContext, validation: DetectionDataset) -> list[EvaluationCase]:
            model = EvaluatedModel.from_model(
                DefendedDetector(None, get_defense().wrap_detector(detector)),
                threat_model,
                validation,
                resize_mode=teacher.resize_mode,
                seed=config.seed,
                trace_options=run.validation_trace_options,
            )
            return build_validation_cases(model, ["certify"])

        def calibrate_rule(run: RunContext, validation: DetectionDataset) -> None:
            nonlocal rule
            batches = iterate_image_batches(
                validation,
                range(len(validation)),
                detector.image_size,
                config.batch_size,
                config.seed,
                teacher.resize_mode,
            )
            ensemble = get_defense().wrap_detector(detector)
            samples = collect_calibration_samples(
                ensemble,
                (batch for batch, _ in batches),
                validation.class_indices,
                run.validation_trace_options,
            )
            rule = replace(rule, min_score=calibrate_min_score(samples, ensemble.rectangles))
            console.log_info(
                f"Calibrated on {len(validation)} images: a view's box counts from a score of "
                f"{rule.min_score:g}."
            )

        def save_weights(
            _: RunContext, records: list[DefenseRecord], seconds: float | None
        ) -> list[DefenseRecord]:
            get_defense().save(config.output_directory)
            fields = describe_training(config, detector, config.steps, seconds)
            return [{**record, **fields} for record in records]

        task = TrainingTask(
            dataset=dataset,
            phases=[phase],
            build_validation_cases=build_cases,
            finish=save_weights,
            more_data=config.more_data,
            inherited_images=detector.training_images,
            calibrate=calibrate_rule,
            max_validation_size=MAX_CALIBRATION_IMAGES,
        )
        return run_training_task(config, distributed, detector, task)


def _select_views(
    config: TrainConfig, detector: DetectorHandle, dataset: DetectionDataset
) -> ViewSet:
    assert config.views
    images = add_pseudo_labels(
        dataset.sample_entries(MAX_COVERAGE_IMAGES, config.seed), detector.model
    )
    loader = AugmentedImageLoader(
        images, detector.image_size, config.seed, resize_mode=detector.model.resize_mode
    )
    threat_model = ThreatModel.from_config(config)
    samples = sample_coverage(loader, threat_model, COVERAGE_EPOCHS * len(images), config.seed)
    if not len(samples.weights):
        raise UserError(
            f"{config.data} has no object of the detector's classes to select views for."
        )
    return select_views(samples, config.views)
