"""`evaluate`, and its single-case forms `attack` and `detect`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from advdet.data.registry import TEST_SPLITS
from advdet.evaluation.case import EvaluationCase
from advdet.evaluation.detection_writers import ImageWriter, write_coco_results
from advdet.evaluation.evaluator import Evaluator
from advdet.evaluation.pseudo_labels import add_pseudo_labels
from advdet.runs.context import connect_workers
from advdet.runs.manifest import is_format_1_run
from advdet.runs.training_images import TrainingImages
from advdet.structures.records import EvaluationRecord
from advdet.utils import console
from advdet.workflows.data_selection import (
    estimate_image_count,
    load_split,
    remap_to_detector,
    select_scored_images,
)
from advdet.workflows.evaluation import create_evaluator, run_evaluation
from apm_tf.audit.auditor import Auditor
from apm_tf.config import DEFAULT_ATTACKS, AttackConfig, DetectConfig, EvaluateConfig, ThreatConfig
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.records import DefenseRecord
from apm_tf.reporting.reporter import DefenseReporter
from apm_tf.threat_model import ThreatModel
from apm_tf.workflows.case_builder import EvaluationCaseBuilder
from apm_tf.workflows.gate import build_gate
from apm_tf.workflows.inputs import describe_setting, keep_stored_resize_mode, open_detector_run


def evaluate_defenses(config: DetectConfig | AttackConfig | EvaluateConfig) -> list[DefenseRecord]:
    """Score each defense under each attack, or resume that.

    `detect` and `attack` also write `detections.json`, and `attack` the attacked images.

    Returns:
        One record per case, by defense and then by attack.

    Raises:
        UserError: An input is invalid, or the output directory holds another run.
    """
    config = keep_stored_resize_mode(config)
    is_detect = isinstance(config, DetectConfig)
    if isinstance(config, EvaluateConfig):
        defenses, attacks, analyses = config.defenses, config.attacks, config.analyses
    else:
        attack = config.attack if isinstance(config, AttackConfig) else "clean"
        defenses, attacks, analyses = (config.defense,), (attack,), ()
    threat_config = config if isinstance(config, ThreatConfig) else ThreatConfig()
    threat_model = ThreatModel.from_config(threat_config)

    with connect_workers(config, estimate_image_count(config.data, config.limit)) as distributed:
        detector = DetectorHandle.from_config(config, config.seed)
        builder = EvaluationCaseBuilder(
            detector,
            threat_model,
            defenses,
            attacks,
            config.seed,
            add_certification=attacks == DEFAULT_ATTACKS,
        )
        gate = build_gate(config, builder) if isinstance(config, EvaluateConfig) else None
        dataset = load_split(
            config.data, config.split, TEST_SPLITS, detector.class_names, config.images
        )
        is_scored = not is_detect or dataset.label_source != "none"
        data = select_scored_images(
            remap_to_detector(dataset, detector.class_names),
            builder.training_images if is_scored or config.split else TrainingImages(),
            source=str(config.data),
            split=config.split,
            limit=config.limit,
            keep_excluded=is_detect or is_format_1_run(config),
        )
        metadata = describe_setting(detector, data.dataset, config.precision)
        metadata.update(data.metadata)
        metadata["threat"] = None if is_detect else str(threat_model)

        def build_cases() -> tuple[Evaluator, Sequence[EvaluationCase]]:
            labeled = data.dataset if is_detect else add_pseudo_labels(data.dataset, detector.model)
            evaluator = create_evaluator(run, replace(data, dataset=labeled))
            cases = builder.build_cases(
                labeled,
                metadata,
                analyses=[name.lower() for name in analyses],
                use_local_inference=threat_config.patch_local,
                trace_options=run.trace_options,
            )
            if isinstance(config, AttackConfig):
                cases = [replace(cases[0], writers=[ImageWriter(run.directory, labeled)])]
            _announce_audits(evaluator, cases)
            return evaluator, cases

        def write_detections(evaluator: Evaluator, _: list[EvaluationRecord]) -> None:
            if not isinstance(config, EvaluateConfig):
                write_coco_results(run.directory, evaluator.open_log(0), evaluator.dataset)

        with open_detector_run(
            config,
            distributed,
            detector,
            data.dataset,
            builder.compute_fingerprints(),
            has_user_function=builder.has_user_function,
        ) as run:
            records = run_evaluation(run, build_cases, DefenseReporter(), write_detections, gate)
    return cast("list[DefenseRecord]", records)


def _announce_audits(evaluator: Evaluator, cases: Sequence[EvaluationCase]) -> None:
    device_count = len(evaluator.distributed.evaluation_devices)
    for index, case in enumerate(cases):
        if isinstance(case.attack, Auditor) and (pending := evaluator.list_pending_indices(index)):
            minutes = case.attack.estimate_seconds(len(pending) / device_count) / 60
            console.log_info(
                f"The audit of {case.model_name} ({case.attack.name}) will take about "
                f"{minutes:.1f} minutes."
            )
