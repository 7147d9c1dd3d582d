"""`patch`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from advdet.attacks.base import AttackResult
from advdet.data.batching import ImageBatch
from advdet.data.dataset import DetectionDataset
from advdet.data.registry import TEST_SPLITS
from advdet.evaluation.case import EvaluationCase
from advdet.evaluation.pseudo_labels import add_pseudo_labels
from advdet.runs.context import RunContext, connect_workers
from advdet.runs.training_images import TrainingImages
from advdet.utils import console
from advdet.workflows.data_selection import (
    ScoredData,
    load_split,
    remap_to_detector,
    select_scored_images,
)
from advdet.workflows.evaluation import create_evaluator
from apm_tf.attacks.base import BoundPatchAttack, PatchedBatch
from apm_tf.attacks.static_patch import TRAINED_PATCH_FILE, PrintedPatch
from apm_tf.attacks.victim import VictimModel
from apm_tf.config import PatchConfig
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.records import DefenseRecord
from apm_tf.threat_model import ThreatModel
from apm_tf.training.printable_patch import (
    DEFAULT_PALETTE,
    PrintablePatch,
    build_printable_patch_phase,
    read_palette,
)
from apm_tf.workflows.case_builder import EvaluationCaseBuilder
from apm_tf.workflows.inputs import describe_setting, keep_stored_resize_mode
from apm_tf.workflows.training import TrainingTask, load_training_dataset, run_training_task

PDF_FILE = "patch.pdf"


@dataclass(frozen=True)
class _CurrentPatchAttack:
    """Prints the patch as it is at each call, for validation."""

    patch: PrintablePatch
    victim: VictimModel
    name: str = "print"

    def build_attack(self) -> PrintedPatch:
        return PrintedPatch(name=self.name, image=self.patch.render_image())

    def perturb(self, batch: ImageBatch) -> AttackResult[PatchedBatch]:
        return BoundPatchAttack(self.build_attack(), self.victim).perturb(batch)


def train_patch(config: PatchConfig) -> list[DefenseRecord]:
    """Train a printable patch into `config.out`, and score it on images that it was not trained on.

    Returns:
        Each defense's records without a patch, with noise, and with the patch pasted and printed.

    Raises:
        UserError: No test image is left, or see `train_defense`.
    """
    config = keep_stored_resize_mode(config)
    threat_model = ThreatModel.from_config(config)
    png_path, pdf_path = (config.output_directory / name for name in (TRAINED_PATCH_FILE, PDF_FILE))
    palette = read_palette(Path(config.palette).expanduser()) if config.palette else DEFAULT_PALETTE
    with connect_workers(config) as distributed:
        detector = DetectorHandle.from_config(config, config.seed)
        dataset = load_training_dataset(config, detector.class_names)
        dataset = remap_to_detector(dataset, detector.class_names)
        test_data = _select_test_images(config, detector, dataset)
        with distributed.strategy.scope():
            patch = PrintablePatch(config.cells, threat_model.aspect, palette)
        phase = build_printable_patch_phase(
            patch, detector.gradient_source, threat_model, config.steps, config.learning_rate
        )

        def build_cases(run: RunContext, validation: DetectionDataset) -> list[EvaluationCase]:
            model = EvaluatedModel.from_model(
                DefendedDetector(None, detector.model),
                threat_model,
                validation,
                resize_mode=detector.model.resize_mode,
                seed=config.seed,
                trace_options=run.validation_trace_options,
            )
            attack = _CurrentPatchAttack(patch, model.victim)
            case = model.build_case(attack.build_attack(), {"defense": "none"})
            return [replace(case, attack=attack)]

        def save_and_score(run: RunContext, *_: object) -> list[DefenseRecord]:
            patch.save(png_path, pdf_path, config.centimetres)
            console.print_result(
                f"Patch, {config.centimetres:g} cm wide: {png_path} and {pdf_path}"
            )
            attacks = ["clean", "noise", f"patch:{png_path}", f"print:{png_path}"]
            builder = EvaluationCaseBuilder(
                detector, threat_model, config.defenses, attacks, config.seed
            )
            metadata = describe_setting(detector, test_data.dataset, "float32")
            metadata.update(test_data.metadata)
            metadata["threat"] = str(threat_model)
            labeled = add_pseudo_labels(test_data.dataset, detector.model)
            if builder.has_user_function:
                run = replace(run, distributed=run.distributed.reserve_thread())
            cases = builder.build_cases(
                labeled, metadata, trace_options=run.validation_trace_options
            )
            evaluator = create_evaluator(run, replace(test_data, dataset=labeled))
            return cast("list[DefenseRecord]", evaluator.evaluate_from_scratch(cases))

        task = TrainingTask(
            dataset=dataset,
            phases=[phase],
            build_validation_cases=build_cases,
            finish=save_and_score,
            reuse_results=False,
        )
        return run_training_task(config, distributed, detector, task)


def _select_test_images(
    config: PatchConfig, detector: DetectorHandle, training_dataset: DetectionDataset
) -> ScoredData:
    """This also loads the defenses, so that a wrong name is refused before training."""
    builder = EvaluationCaseBuilder(detector, ThreatModel.from_config(config), config.defenses, ())
    source, class_names = config.test_data or config.data, detector.class_names
    image_directory = None if config.test_data else config.images
    dataset = load_split(
        source, config.test_split, TEST_SPLITS, class_names, image_directory, "--test_split"
    )
    return select_scored_images(
        dataset.remap_classes(class_names),
        TrainingImages.merge(
            [builder.training_images, TrainingImages.from_dataset(training_dataset)]
        ),
        source=str(source),
        split=config.test_split,
        limit=config.limit,
        flag_prefix="test_",
    )
