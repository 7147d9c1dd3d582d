"""`finetune`."""

from advdet.data.dataset import DetectionDataset
from advdet.detectors.yolo.presets import DETECTOR_FILE
from advdet.errors import UserError
from advdet.evaluation.case import EvaluationCase
from advdet.runs.context import RunContext, connect_workers
from advdet.training.optimizers import OPTIMIZERS
from apm_tf.config import FinetuneConfig
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.detectors.registry import require_trainable
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.records import DefenseRecord
from apm_tf.threat_model import ThreatModel
from apm_tf.training.finetuning import build_finetuning_phase
from apm_tf.workflows.inputs import keep_stored_resize_mode
from apm_tf.workflows.training import (
    TrainingTask,
    build_validation_cases,
    load_training_dataset,
    run_training_task,
)


def finetune_detector(config: FinetuneConfig) -> list[DefenseRecord]:
    """Train a copy of the detector for the data's classes into `config.out`, or resume that.

    Returns:
        The record of the last validation.

    Raises:
        UserError: The data has no labels, the detector has no loss, or see `train_defense`.
    """
    config = keep_stored_resize_mode(config)
    output_directory = config.output_directory
    with connect_workers(config) as distributed:
        initial = DetectorHandle.from_config(config, config.seed)
        dataset = load_training_dataset(config, initial.class_names)
        if dataset.label_source == "none":
            raise UserError(
                f"finetune needs labels, and --data={config.data} has none; use coco: or yolo:."
            )
        with distributed.strategy.scope():
            detector = require_trainable(initial.model, initial.name)
            detector = detector.copy_with_classes(dataset.class_names, config.seed)
        trains_batch_norm = config.batch_norm == "train" or (
            config.batch_norm == "auto" and config.weights == "random"
        )
        optimizer = OPTIMIZERS[config.optimizer or "adamw"]
        phase = build_finetuning_phase(
            detector, config.steps, config.learning_rate, trains_batch_norm, optimizer
        )

        def build_cases(run: RunContext, validation: DetectionDataset) -> list[EvaluationCase]:
            model = EvaluatedModel.from_model(
                DefendedDetector(None, detector),
                ThreatModel(),
                validation,
                resize_mode=detector.resize_mode,
                seed=config.seed,
                trace_options=run.validation_trace_options,
            )
            return build_validation_cases(model, ["clean"])

        def save_weights(
            _: RunContext, records: list[DefenseRecord], __: float | None
        ) -> list[DefenseRecord]:
            detector.save(output_directory / DETECTOR_FILE)
            fields: DefenseRecord = {
                "defense": "none",
                "detector": str(config.out),
                "weights": detector.compute_fingerprint(),
            }
            return [{**record, **fields} for record in records]

        task = TrainingTask(
            dataset=dataset,
            phases=[phase],
            build_validation_cases=build_cases,
            finish=save_weights,
            inherited_images=initial.training_images,
            erase_boxes=True,
        )
        return run_training_task(config, distributed, initial, task)
