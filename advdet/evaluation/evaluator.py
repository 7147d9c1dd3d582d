"""The one evaluator: it turns cases into records."""

import math
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from advdet import __version__
from advdet.data.batching import SampleMetadata, iterate_batches
from advdet.data.dataset import DetectionDataset
from advdet.errors import UserError
from advdet.evaluation import clean_comparison
from advdet.evaluation.case import BatchOutcome, CaseResults, EvaluationCase
from advdet.evaluation.coco_metrics import compute_coco_metrics
from advdet.evaluation.comparison_figures import draw_comparison
from advdet.evaluation.failure_examples import FailureExampleTracker, select_failure_examples
from advdet.evaluation.prediction_log import BoxRow, ImageResult, PredictionLog
from advdet.evaluation.visualization import draw_figure
from advdet.runtime.compilation import without_tf32
from advdet.runtime.distribute import DistributedContext
from advdet.structures.boxes import Detections
from advdet.structures.image_detections import convert_to_image_coordinates
from advdet.structures.records import EvaluationRecord
from advdet.utils import console
from advdet.utils.file_io import write_atomically

FIGURE_COUNT = 5  # each case shows this many of the dataset's first images

# The names that `_get_figure_name` and `_list_comparison_names` give.
_FIGURE_STEM_PATTERN = re.compile(r"\d+-\d+|(clean|attacked)-\d+-\d+")


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Runs cases on a dataset, and logs each image's result so that a run can resume.

    Attributes:
        directory: Receives `journal/` and `figures/`.
        batch_size: Over all devices and workers.
        seed: Of the bootstrap.
        excluded_indices: Images that are processed, but left out of every score.
    """

    dataset: DetectionDataset
    distributed: DistributedContext
    directory: Path
    batch_size: int = 8
    seed: int = 0
    excluded_indices: frozenset[int] = frozenset()

    def open_log(self, case_index: int) -> PredictionLog:
        """Return the log of a case, with every image."""
        directory = self.directory / "journal" / str(case_index)
        return PredictionLog(directory, self.distributed.worker_index)

    def _open_scored_log(self, case_index: int) -> PredictionLog:
        return replace(self.open_log(case_index), excluded_indices=self.excluded_indices)

    @property
    def _shard(self) -> range:
        return range(
            self.distributed.worker_index, len(self.dataset), self.distributed.worker_count
        )

    def list_pending_indices(self, case_index: int) -> list[int]:
        """Return this worker's images for which a case has no result yet."""
        return sorted(set(self._shard) - {result["place"] for result in self.open_log(case_index)})

    def evaluate(self, cases: Sequence[EvaluationCase]) -> list[EvaluationRecord]:
        """Run or resume `cases`. Workers take shards, and only the chief gets the records.

        Raises:
            UserError: The workers do not share `directory`.
        """
        for case_index, case in enumerate(cases):
            self._run_case(case_index, case)
        self.distributed.synchronize_workers()
        if not self.distributed.is_chief:
            return []
        records = []
        with console.track_progress("scoring", len(cases), log_duration=False) as advance:
            for case_index, case in enumerate(cases):
                advance(0, f"{case.model_name}, {case.attack.name}")
                records.append(self._build_record(case_index, case))
                advance(1)
        return records

    def evaluate_from_scratch(self, cases: Sequence[EvaluationCase]) -> list[EvaluationRecord]:
        """Replace earlier results, on this worker alone. This is for validation."""
        for log_directory in self.directory.glob("journal/[0-9]*"):
            PredictionLog(log_directory).delete_files()
        for path in self.directory.glob("figures/*.jpg"):
            if _FIGURE_STEM_PATTERN.fullmatch(path.stem):
                path.unlink()
        return replace(self, distributed=self.distributed.to_single_worker()).evaluate(cases)

    def _run_case(self, case_index: int, case: EvaluationCase) -> None:
        if not (pending := self.list_pending_indices(case_index)):
            return
        devices = self.distributed.evaluation_devices
        batch_size = max(self.batch_size // (self.distributed.worker_count * len(devices)), 1)
        batch_size = min(batch_size, math.ceil(len(pending) / len(devices)))  # no idle device
        batches = iterate_batches(case.load_batch, pending, batch_size, len(devices))
        log = self.open_log(case_index)
        failures = FailureExampleTracker(
            self._open_scored_log(case_index), partial(self._delete_figure, case_index)
        )
        comparisons = FailureExampleTracker(
            self._open_scored_log(case_index),
            partial(self._delete_comparison, case_index),
            clean_comparison.select_comparison_examples,
        )
        iterator_lock, stop_event = threading.Lock(), threading.Event()

        def process_batch(batch: Any, samples: Sequence[SampleMetadata]) -> None:
            outcome = case.run_batch(batch)
            values = dict(outcome.attack_result.diagnostics)
            for metric in case.metrics:
                values |= metric.process(outcome)
            arrays = tf.nest.map_structure(np.asarray, (outcome.prediction.detections, values))
            for row, sample in enumerate(samples):
                index = sample.dataset_index
                detections, row_values = _select_row(arrays, row)
                result = _build_result(detections, row_values, batch.valid_region[row], sample)
                clean_comparison.add_lost_count(result)
                for write_output in case.writers:
                    write_output(outcome, row, index)
                save_figure = partial(self._save_figure, case_index, case, outcome, row, index)
                if index < FIGURE_COUNT:
                    save_figure()
                if index not in self.excluded_indices:
                    failures.update(result, save_figure)
                    comparisons.update(
                        result,
                        partial(self._save_comparison, case_index, outcome, row, sample, result),
                    )
                log.append(result)

        def run_device(device: str) -> None:
            try:
                while not stop_event.is_set():
                    with iterator_lock:
                        batch, samples = next(batches, (None, []))
                    if batch is None:
                        return
                    with tf.device(device):
                        process_batch(batch, samples)
                    advance(len(samples))
            except BaseException:
                stop_event.set()
                raise

        title, total = f"{case.model_name}, {case.attack.name}", len(self._shard)
        with (
            console.track_progress(title, total, total - len(pending)) as advance,
            without_tf32,
            ThreadPoolExecutor(len(devices)) as pool,
        ):
            try:
                list(pool.map(run_device, devices))
            finally:
                stop_event.set()  # on Ctrl-C

    def _save_figure(
        self,
        case_index: int,
        case: EvaluationCase,
        outcome: BatchOutcome[Any, Any, Any],
        row: int,
        dataset_index: int,
    ) -> None:
        panels, detection_panel_index = outcome.prediction.get_panels(row)
        panels = [*panels, *(p for m in case.metrics for p in m.draw_panels(outcome, row))]
        detections = _select_row(outcome.prediction.detections, row)
        figure = draw_figure(panels, detection_panel_index, detections, self.dataset.class_names)
        with write_atomically(self.directory / _get_figure_name(case_index, dataset_index)) as path:
            figure.save(path, quality=88)

    def _delete_figure(self, case_index: int, dataset_index: int) -> None:
        if dataset_index >= FIGURE_COUNT:
            (self.directory / _get_figure_name(case_index, dataset_index)).unlink(missing_ok=True)

    def _save_comparison(
        self,
        case_index: int,
        outcome: BatchOutcome[Any, Any, Any],
        row: int,
        sample: SampleMetadata,
        result: ImageResult,
    ) -> None:
        left, top, right, bottom = outcome.clean_batch.valid_region[row]
        images = outcome.clean_batch.images[row], outcome.prediction.get_input_image(row)
        figures = draw_comparison(
            [np.asarray(image)[top:bottom, left:right] for image in images],
            clean_comparison.compare_boxes(result),
            sample.original_size,
            self.dataset.class_names,
        )
        names = _list_comparison_names(case_index, sample.dataset_index)
        for name, figure in zip(names, figures, strict=True):
            with write_atomically(self.directory / name) as path:
                figure.save(path, quality=80, subsampling=0)  # keeps colored lines sharp

    def _delete_comparison(self, case_index: int, dataset_index: int) -> None:
        for name in _list_comparison_names(case_index, dataset_index):
            (self.directory / name).unlink(missing_ok=True)

    def _build_record(self, case_index: int, case: EvaluationCase) -> EvaluationRecord:
        log, rule = self._open_scored_log(case_index), case.variant_rule
        variant_scores = rule.score_variants(log) if rule else {}
        lowest_variant = rule.find_lowest_variant(log, variant_scores) if rule else None
        results = CaseResults(log, variant_scores, lowest_variant)
        record: EvaluationRecord = {**case.metadata, "attack": case.attack.name}
        class_names = self.dataset.class_names
        record.update(compute_coco_metrics(results.reported_log, self.seed, class_names))
        if record["images"] != len(self.dataset) - len(self.excluded_indices):
            raise UserError(
                f"{log.directory} lacks some workers' results; --out must be on a shared disk."
            )
        if clean_scores := clean_comparison.compute_clean_scores(log, class_names):
            record["clean"] = clean_scores
        for metric in case.metrics:
            record.update(metric.summarize(results))
        record["truth"], record["seed"] = self.dataset.label_source, self.seed
        record["version"], record["date"] = __version__, datetime.now(UTC).date().isoformat()
        record.update(self._list_examples(case_index, case, log))
        return record

    def _list_examples(
        self, case_index: int, case: EvaluationCase, log: PredictionLog
    ) -> EvaluationRecord:
        """Return the record's `figures`, and any `failures` and `comparisons`."""
        summaries = log.read_summaries()
        figure_indices = range(min(FIGURE_COUNT, len(self.dataset)))
        record: EvaluationRecord = {
            "figures": [_get_figure_name(case_index, index) for index in figure_indices]
        }
        for result in log.expand_summaries(select_failure_examples(summaries)):
            failure = {
                "picture": self.dataset.entries[result["place"]].name,
                "figures": [_get_figure_name(case_index, result["place"])],
            }
            for metric in case.metrics:
                failure |= metric.describe_failure(result["notes"])
            record.setdefault("failures", []).append(failure)
        for result in log.expand_summaries(clean_comparison.select_comparison_examples(summaries)):
            image_name = self.dataset.entries[result["place"]].name
            comparison = clean_comparison.describe_comparison(result, image_name)
            comparison["figures"] = _list_comparison_names(case_index, result["place"])
            record.setdefault("comparisons", []).append(comparison)
        return record


def _get_figure_name(case_index: int, dataset_index: int) -> str:
    return f"figures/{case_index}-{dataset_index}.jpg"


def _list_comparison_names(case_index: int, dataset_index: int) -> list[str]:
    return [f"figures/{state}-{case_index}-{dataset_index}.jpg" for state in ("clean", "attacked")]


def _select_row(arrays: Any, row: int) -> Any:
    return tf.nest.map_structure(lambda array: np.asarray(array)[row], arrays)


def _build_result(
    detections: Detections, values: dict[str, Any], valid_region: np.ndarray, sample: SampleMetadata
) -> ImageResult:
    """Convert one image's arrays to JSON types, with boxes in the image's own pixels."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, Detections):
            xyxy, labels, scores = (column[value.scores > 0] for column in value)
            xyxy = convert_to_image_coordinates(xyxy, valid_region, sample.original_size)
            return _build_rows(xyxy, labels, scores.astype(float).round(7))
        if isinstance(value, dict):
            return {key: convert_value(item) for key, item in value.items()}
        return value.tolist()

    xyxy, labels, crowd = sample.annotations
    return ImageResult(
        place=sample.dataset_index,
        truth=_build_rows(xyxy, labels, crowd.astype(int)),
        detections=convert_value(detections),
        notes=convert_value(values),
    )


def _build_rows(xyxy: np.ndarray, labels: np.ndarray, last_column: np.ndarray) -> list[BoxRow]:
    columns = zip(xyxy.round(4).tolist(), labels.tolist(), last_column.tolist(), strict=True)
    return [(*box, label, value) for box, label, value in columns]
