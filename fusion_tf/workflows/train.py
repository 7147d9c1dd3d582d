"""`train`."""

from dataclasses import replace
from pathlib import Path
from typing import cast

from advdet.data.class_names import DRIVING_CLASS_NAMES
from advdet.data.dataset import MAX_VALIDATION_SIZE, DetectionDataset
from advdet.data.registry import TRAINING_SPLITS, VALIDATION_SPLITS
from advdet.errors import UserError
from advdet.runs.context import connect_workers, open_run
from advdet.runs.manifest import is_format_1_run
from advdet.runs.training_images import TrainingImages
from advdet.structures.records import EvaluationRecord
from advdet.training.optimizers import OPTIMIZERS
from advdet.workflows.data_selection import (
    ScoredData,
    is_train_split,
    list_data_notes,
    load_split,
    remove_holdout,
    remove_training_images,
)
from advdet.workflows.evaluation import create_evaluator
from advdet.workflows.training import TrainingPlan, run_training
from fusion_tf import config as defaults
from fusion_tf.attacks.config import SensorAttackConfig
from fusion_tf.attacks.parsing import parse_adversary
from fusion_tf.attacks.sensor_attack import check_attack_source
from fusion_tf.config import BALANCED, FusionTrainConfig, resolve_data_source
from fusion_tf.data.frame_cache import FrameCache
from fusion_tf.data.frames import build_frame_load_fn
from fusion_tf.data.training_loaders import MosaicLoader, PointCloudLoader
from fusion_tf.model_types import MODEL_TYPES
from fusion_tf.models.avod import detector as avod
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.serialization import MODEL_FILE, load_model
from fusion_tf.records import FusionRecord
from fusion_tf.reporting.reporter import FusionReporter
from fusion_tf.training.model_builder import ModelBuilder
from fusion_tf.training.phases import (
    OptimizationConfig,
    build_adversarial_phase,
    build_standard_phase,
)
from fusion_tf.training.validation import FusionValidator
from fusion_tf.workflows.inputs import (
    check_dataset_modality,
    describe_model,
    get_required_modality,
    has_compatible_labels,
    load_frames,
)

RUN_CACHE_DIRECTORY = "cache"  # in the run directory, until the run ends


def train_model(config: FusionTrainConfig) -> list[FusionRecord]:
    """Train a model into `config.out`, or resume that.

    Returns:
        The records of the last validation.

    Raises:
        UserError: An input is invalid, the loss diverges, or the directory holds another run.
    """
    output_directory = config.output_directory
    with connect_workers(config) as distributed:
        builder = ModelBuilder.from_config(config)
        dataset = _load_training_frames(builder)
        config, adversary = _resolve_defaults(builder, dataset.class_names)
        source = load_model(adversary.source) if adversary and adversary.source else None
        training, validation = _split_validation(config, dataset)
        size = builder.select_image_size(dataset)
        modality = get_required_modality(
            [builder.model_type, *([source.model_type] if source else [])]
        )
        check_dataset_modality(dataset, modality, config.data)
        check_dataset_modality(validation, modality, config.val_data or config.data)
        if adversary:
            _check_adversary(adversary, builder.model_type, source, dataset, config.data)
        optimization = OptimizationConfig(
            config.steps or -(-(config.epochs or 0) * len(training) // config.batch_size),
            config.learning_rate or 0.0,
            config.final_rate_share,
            OPTIMIZERS[config.optimizer],
            builder.trains_batch_norm,
        )

        def build_plan() -> TrainingPlan:
            cache_directory = Path(config.cache or output_directory / RUN_CACHE_DIRECTORY)
            cache = FrameCache(training, size, modality, cache_directory.expanduser())
            cache.populate()
            with distributed.strategy.scope():
                model = builder.build_model(cache)
            initial_weights = model.network.get_weights() if config.init_share else []
            if adversary:
                name = f"{adversary.name}@{source.model_type}" if source else adversary.name
                epsilons = tuple(constraint.epsilon for constraint in adversary.constraints)
                model = replace(model, adversary=name, adversary_epsilons=epsilons)
                attacked = source.resize_input(size) if source else model
                phase = build_adversarial_phase(model, optimization, adversary, attacked)
            else:
                model = replace(model, adversary="none", adversary_epsilons=())
                phase = build_standard_phase(model, optimization)
            uses_mosaic = not adversary and MODEL_TYPES[builder.model_type].supports_mosaic
            validator = FusionValidator(
                model,
                adversary,
                create_evaluator(run, ScoredData(validation)),
                build_frame_load_fn(validation, size, config.seed, modality),
                run.validation_trace_options,
            )

            def save_model(seconds: float | None) -> list[EvaluationRecord]:
                final_model, records = validator.select_final_model(
                    initial_weights, config.init_share
                )
                final_model.save(output_directory / MODEL_FILE)
                if not config.cache:
                    cache.delete_files()
                fields: FusionRecord = {
                    **describe_model(str(config.out), final_model),
                    "image_size": list(size),
                    "data": config.val_data or config.data,
                    "data_fingerprint": validation.compute_fingerprint(),
                    "split": "validation",
                    "precision": "float32",
                    "training": {"updates": optimization.steps, "seconds": seconds},
                }
                if notes := list_data_notes(dataset, validation):
                    fields["notes"] = notes
                for record in cast("list[FusionRecord]", records):
                    record.update(fields)
                return records

            loader = (MosaicLoader if uses_mosaic else PointCloudLoader)(cache, config.seed)
            return TrainingPlan(
                phases=[phase], loader=loader, validator=validator, finish=save_model
            )

        weights = [
            builder.compute_fingerprint(),
            *([source.compute_fingerprint()] if source else []),
        ]
        fingerprints = {"weights": ",".join(weights), "data": dataset.compute_fingerprint(modality)}
        if config.val_data:
            fingerprints["validation_data"] = validation.compute_fingerprint(modality)
        images = [TrainingImages.from_dataset(dataset)]
        if config.init and not config.weights:
            images.append(TrainingImages.from_run(Path(config.init).expanduser()))
        with open_run(config, fingerprints, distributed) as run:
            records = run_training(
                run, config, TrainingImages.merge(images), build_plan, FusionReporter()
            )
    return cast("list[FusionRecord]", records)


def _load_training_frames(builder: ModelBuilder) -> DetectionDataset:
    config, initial = builder.config, builder.initial_model or builder.camera_detector
    class_names = initial.class_names if initial else DRIVING_CLASS_NAMES
    dataset = load_frames(config, TRAINING_SPLITS, class_names).take(config.limit)
    if dataset.label_source == "none":
        raise UserError(f"train needs labels, and --data={config.data} has none.")
    if config.sample:
        dataset = dataset.sample_entries(config.sample, config.seed)
    if not is_format_1_run(config):
        dataset = remove_holdout(dataset, config.split, config.seed)
    return dataset.remap_classes(avod.CLASS_NAMES) if builder.is_avod else dataset


def _resolve_defaults(
    builder: ModelBuilder, class_names: tuple[str, ...]
) -> tuple[FusionTrainConfig, SensorAttackConfig | None]:
    """Return the config with every default that `run.flags` records, and the adversary."""
    config, model_type, adversary = builder.config, MODEL_TYPES[builder.model_type], None
    gamma = model_type.epsilons["lidar"] if config.gamma is None else config.gamma
    if config.adversary:
        epsilons = {"image": config.epsilon, "lidar": gamma}
        adversary = parse_adversary(config.adversary, epsilons, config.objective)
    if is_balanced := bool(adversary and adversary.name == BALANCED):
        adversary = adversary and adversary.restrict_to_sensors(model_type.sensors)

    is_tuned = bool(builder.initial_model and builder.initial_model.class_names == class_names)
    if config.init_share and not is_tuned:
        raise UserError("--init_share needs an --init run of the same model type and classes.")
    init_share = config.init_share
    if init_share is None and is_tuned and is_balanced:
        init_share = defaults.BALANCED_INIT_FRACTION

    learning_rate = defaults.LEARNING_RATES[config.optimizer]
    if config.init and is_balanced:
        learning_rate *= defaults.BALANCED_RATE_FRACTION
    elif config.init and adversary and model_type.adversarial_learning_rate:
        learning_rate = model_type.adversarial_learning_rate
    elif config.init:
        learning_rate = round(defaults.TUNING_RATE_FRACTION * learning_rate, 9)

    steps = defaults.DEFAULT_ADVERSARIAL_STEPS if adversary else defaults.DEFAULT_STEPS
    return replace(
        config,
        gamma=gamma,
        objective=adversary.objective if adversary else config.objective or "box",
        init_share=init_share,
        steps=None if config.epochs else config.steps or steps,
        learning_rate=learning_rate if config.learning_rate is None else config.learning_rate,
    ), adversary


def _split_validation(
    config: FusionTrainConfig, dataset: DetectionDataset
) -> tuple[DetectionDataset, DetectionDataset]:
    if not config.val_data:
        return dataset.split_validation(config.seed)
    source, class_names = resolve_data_source(config.val_data), dataset.class_names
    validation = load_split(
        source, config.val_split, VALIDATION_SPLITS, class_names, flag_name="--val_split"
    )
    validation = validation.remap_classes(class_names)
    validation = validation.sample_entries(MAX_VALIDATION_SIZE, config.seed)
    if is_train_split(config.val_split) or is_format_1_run(config):
        return dataset, validation
    return dataset, remove_training_images(validation, dataset, config.val_data)


def _check_adversary(
    adversary: SensorAttackConfig,
    model_type: str,
    source: FusionDetector | None,
    dataset: DetectionDataset,
    data_name: str,
) -> None:
    check_attack_source(adversary, model_type, dataset.class_names)
    if source:
        check_attack_source(adversary, source.model_type, source.class_names)
        if not has_compatible_labels(source.class_names, dataset.class_names):
            raise UserError(f"{adversary.source} has other classes than {data_name}.")
