"""`evaluate`, and its single-case forms `attack` and `detect`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import eq, itemgetter
from pathlib import Path
from typing import cast

import numpy as np

from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Modality
from advdet.data.registry import TEST_SPLITS
from advdet.errors import UserError
from advdet.evaluation.case import EvaluationCase, OutputWriter
from advdet.evaluation.detection_writers import ImageWriter, write_coco_results, write_kitti_results
from advdet.evaluation.evaluator import Evaluator
from advdet.reporting.gate import Gate
from advdet.runs.context import connect_workers, open_run
from advdet.runs.manifest import is_format_1_run
from advdet.runs.training_images import TrainingImages
from advdet.structures.records import EvaluationRecord
from advdet.utils.file_io import write_atomically
from advdet.workflows.data_selection import ScoredData, remap_to_detector, select_scored_images
from advdet.workflows.evaluation import create_evaluator, run_evaluation
from fusion_tf.attacks.config import SensorAttackConfig
from fusion_tf.attacks.parsing import parse_attack_list, parse_sensor_attack
from fusion_tf.attacks.sensor_attack import check_attack_gradients, check_attack_source
from fusion_tf.config import FusionAttackConfig, FusionDetectConfig, FusionEvaluateConfig
from fusion_tf.data.frame_cache import FrameCache
from fusion_tf.data.frames import build_frame_load_fn
from fusion_tf.evaluation.cases import EvaluatedFusionModel
from fusion_tf.evaluation.metrics import StudyMetric, add_retained_ap
from fusion_tf.evaluation.predictor import SensorOutcome
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.loading import open_models
from fusion_tf.records import FusionRecord
from fusion_tf.reporting.reporter import FusionReporter
from fusion_tf.workflows.inputs import (
    check_dataset_modality,
    describe_model,
    get_required_modality,
    has_compatible_labels,
    load_frames,
)

type ScoringConfig = FusionDetectConfig | FusionAttackConfig | FusionEvaluateConfig


def list_model_names(config: ScoringConfig) -> list[str]:
    """Return the name of each scored model, once."""
    if isinstance(config, FusionEvaluateConfig):
        return [*dict.fromkeys(map(str, config.models))]
    return [config.model]


def list_attacks(config: ScoringConfig) -> list[SensorAttackConfig]:
    """Return the attacks on each model, or raise `UserError` if one is invalid."""
    if isinstance(config, FusionEvaluateConfig):
        return parse_attack_list(config.attacks, add_noise=config.noise)
    return [
        parse_sensor_attack(config.attack if isinstance(config, FusionAttackConfig) else "clean")
    ]


def evaluate_models(config: ScoringConfig) -> list[FusionRecord]:
    """Score each model under each attack, or resume that.

    `detect` and `attack` also write the detections, and `attack` the attacked images and points.

    Returns:
        One record per case, by model and then by attack.

    Raises:
        UserError: An input is invalid, or the output directory holds another run.
    """
    is_grid, attacks = isinstance(config, FusionEvaluateConfig), list_attacks(config)
    names = list_model_names(config)
    with connect_workers(config) as distributed:
        sources = [attack.source for attack in attacks if attack.source]
        scored = config.models if isinstance(config, FusionEvaluateConfig) else names
        models = open_models([*scored, *sources])
        models = _match_inputs(models, names, config.parse_image_size())
        class_names, image_size = models[names[0]].class_names, models[names[0]].image_size
        data = _select_frames(config, names, class_names)
        dataset, modality = (
            data.dataset,
            get_required_modality([m.model_type for m in models.values()]),
        )
        check_dataset_modality(dataset, modality, config.data)
        for attack in attacks:
            if attack.certifies and all(models[name].model_type != "redundant" for name in names):
                raise UserError(
                    f"certify needs a model of `train --model=redundant`, and {names[0]} is "
                    f"{models[names[0]].model_type}."
                )
            for model in (models[name] for name in ([attack.source] if attack.source else names)):
                # A grid may attack a sensor that only some of its models read.
                applied = attack if attack.source else attack.restrict_to_sensors(model.sensors)
                checked = applied if applied.constraints or is_grid else attack
                check_attack_source(checked, model.model_type, class_names)
                check_attack_gradients(attack, model)
        model_fields = {name: describe_model(name, model) for name, model in models.items()}
        setting: FusionRecord = {
            "image_size": list(image_size),
            "data_fingerprint": dataset.compute_fingerprint(),
            "precision": config.precision,
        }
        setting.update(data.metadata)

        def build_cases() -> tuple[Evaluator, Sequence[EvaluationCase]]:
            read_frame = None
            if config.cache:
                cache = FrameCache(dataset, image_size, modality, Path(config.cache).expanduser())
                cache.populate()
                read_frame = cache.load_resized_frame
            load_batch = build_frame_load_fn(dataset, image_size, config.seed, modality, read_frame)
            entry = dataset.entries[0]
            evaluated = {
                name: EvaluatedFusionModel(
                    model,
                    dataset.class_indices,
                    entry.lidar_origin,
                    run.trace_options,
                    entry.lidar_beam_count,
                )
                for name, model in models.items()
            }
            cases, metrics = [], [StudyMetric(dataset, config.seed)]
            for name in names:
                for attack in attacks:
                    if attack.certifies and models[name].model_type != "redundant":
                        continue
                    source, metadata = attack.source or name, model_fields[name] | setting
                    if source != name:
                        metadata["made_on"] = model_fields[source]
                    optimizer = evaluated[source].optimizer
                    cases.append(
                        evaluated[name].build_case(attack, load_batch, metadata, optimizer, metrics)
                    )
            if isinstance(config, FusionAttackConfig):
                writers = _build_writers(run.directory, dataset, attacks[0], modality)
                cases = [replace(cases[0], writers=writers)]
            return create_evaluator(run, data), cases

        def finish_records(evaluator: Evaluator, records: list[EvaluationRecord]) -> None:
            add_retained_ap(cast("list[FusionRecord]", records))
            if not is_grid:
                write_coco_results(run.directory, evaluator.open_log(0), dataset)
                write_kitti_results(run.directory / "kitti", evaluator.open_log(0), dataset)

        fingerprints = {
            "weights": ",".join(fields["weights"] for fields in model_fields.values()),
            "data": dataset.compute_fingerprint(modality),
        }
        gate: Gate[FusionRecord] | None = None
        if isinstance(config, FusionEvaluateConfig) and config.has_gate:
            gate = Gate(config, itemgetter("model"))
        with open_run(config, fingerprints, distributed) as run:
            records = run_evaluation(run, build_cases, FusionReporter(), finish_records, gate)
    return cast("list[FusionRecord]", records)


def _match_inputs(
    models: dict[str, FusionDetector], names: Sequence[str], image_size: tuple[int, int] | None
) -> dict[str, FusionDetector]:
    if image_size:
        models = {name: model.resize_input(image_size) for name, model in models.items()}
    reference = models[names[0]]
    for name, model in models.items():
        is_compatible = eq if name in names else has_compatible_labels
        if not is_compatible(model.class_names, reference.class_names):
            raise UserError(f"{names[0]} and {name} have different classes; score them separately.")
        if model.image_size != reference.image_size:
            raise UserError(f"{names[0]} and {name} have different inputs; give --image_size.")
    return models


def _select_frames(
    config: ScoringConfig, model_names: Sequence[str], class_names: Sequence[str]
) -> ScoredData:
    is_detect = isinstance(config, FusionDetectConfig)
    dataset = remap_to_detector(load_frames(config, TEST_SPLITS, class_names), class_names)
    if dataset.label_source == "none" and not is_detect:
        raise UserError(f"Attacks and scores need labels, and {config.data} has none; use detect.")
    runs = [TrainingImages.from_run(Path(name).expanduser()) for name in model_names]
    select_frames = partial(
        select_scored_images,
        training_images=TrainingImages.merge(runs if dataset.label_source != "none" else ()),
        source=config.data,
        split=config.split,
        keep_excluded=is_detect or is_format_1_run(config),
    )
    if not config.sample:
        return select_frames(dataset, limit=config.limit)
    # This is the permutation of `sample_entries`. The next frame in it replaces a training image.
    dataset = dataset.take(config.limit)
    order = np.random.default_rng(config.seed).permutation(len(dataset))
    sampled = select_frames(dataset.select_entries(order), limit=config.sample)
    return _restore_order(sampled, dataset)


def _restore_order(data: ScoredData, source: DetectionDataset) -> ScoredData:
    """Sort the entries of `data` as in `source`, which is the fastest order to read."""
    index_by_name = {entry.name: index for index, entry in enumerate(data.dataset.entries)}
    order = [index_by_name[entry.name] for entry in source.entries if entry.name in index_by_name]
    excluded = frozenset(new for new, old in enumerate(order) if old in data.excluded_indices)
    return ScoredData(data.dataset.select_entries(order), data.metadata, excluded)


@dataclass(frozen=True)
class _PointWriter:
    """Saves each frame's perturbed points under `points/`."""

    run_directory: Path
    dataset: DetectionDataset

    def __call__(self, outcome: SensorOutcome, row: int, dataset_index: int) -> None:
        frames, offsets = outcome.attack_result.inputs
        valid = frames.point_clouds.valid[row]
        points, offsets = frames.point_clouds.points[row][valid], offsets[row][valid]
        name = Path(self.dataset.png_names[dataset_index]).with_suffix(".npz")
        with write_atomically(self.run_directory / "points" / name) as path:
            np.savez(path, points=points + offsets, shift=offsets)


def _build_writers(
    directory: Path, dataset: DetectionDataset, attack: SensorAttackConfig, modality: Modality
) -> list[OutputWriter]:
    writers: list[OutputWriter] = [ImageWriter(directory, dataset)]
    moves_points = attack.fault or any(c.sensor == "lidar" for c in attack.constraints)
    if moves_points and modality >= Modality.POINT_CLOUD:
        writers.append(_PointWriter(directory, dataset))
    return writers
