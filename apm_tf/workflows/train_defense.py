"""`train`."""

from contextlib import nullcontext

from advdet.data.dataset import DetectionDataset
from advdet.detectors.yolo.presets import DETECTOR_FILE
from advdet.evaluation.case import EvaluationCase
from advdet.runs.context import RunContext, connect_workers
from advdet.runs.training_images import TrainingImages
from advdet.workflows.data_selection import remap_to_detector
from apm_tf.config import TrainConfig
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.serialization import save_defense
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.detectors.registry import require_trainable
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.records import DefenseRecord
from apm_tf.threat_model import ThreatModel
from apm_tf.training.registry import build_training_method
from apm_tf.workflows.inputs import keep_stored_resize_mode
from apm_tf.workflows.train_certified import train_certified_defense
from apm_tf.workflows.training import (
    TrainingTask,
    build_validation_cases,
    describe_training,
    load_training_dataset,
    run_training_task,
)


def train_defense(config: TrainConfig) -> list[DefenseRecord]:
    """Train a defense into `config.out`, or resume that.

    Returns:
        The records of the last validation.

    Raises:
        UserError: An input is invalid, the loss diverges, or the directory holds another run.
    """
    if config.method == "certified":
        return train_certified_defense(config)
    config = keep_stored_resize_mode(config)
    output_directory, threat_model = config.output_directory, ThreatModel.from_config(config)
    with connect_workers(config) as distributed:
        with distributed.strategy.scope() if config.tunes_detector else nullcontext():
            detector = DetectorHandle.from_config(config, config.seed)
        dataset = load_training_dataset(config, detector.class_names)
        dataset = remap_to_detector(dataset, detector.class_names)
        gradient_source = detector.gradient_source
        with distributed.strategy.scope():
            method = build_training_method(config, detector, threat_model, dataset.class_indices)

        def build_cases(run: RunContext, validation: DetectionDataset) -> list[EvaluationCase]:
            model = EvaluatedModel.from_model(
                DefendedDetector(method.defense, detector.model),
                threat_model,
                validation,
                resize_mode=detector.model.resize_mode,
                seed=config.seed,
                use_local_inference=config.patch_local,
                surrogate=gradient_source,
                trace_options=run.validation_trace_options,
            )
            return build_validation_cases(model, method.validation_attacks)

        def save_weights(
            _: RunContext, records: list[DefenseRecord], seconds: float | None
        ) -> list[DefenseRecord]:
            if config.tunes_detector:
                tuned_detector = require_trainable(detector.model, detector.name)
                tuned_detector.save(output_directory / DETECTOR_FILE)
            if method.defense:
                save_defense(output_directory, method.defense)
            update_count = sum(phase.steps for phase in method.phases)
            fields = describe_training(config, detector, update_count, seconds)
            return [{**record, **fields} for record in records]

        task = TrainingTask(
            dataset=dataset,
            phases=method.phases,
            build_validation_cases=build_cases,
            finish=save_weights,
            more_data=config.more_data,
            inherited_images=detector.training_images
            if config.tunes_detector
            else TrainingImages(),
        )
        return run_training_task(config, distributed, detector, task)
