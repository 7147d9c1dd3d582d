"""The evaluator on white squares, with a model that reads its score from a square's brightness."""

import json
import threading
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import advdet
from advdet.attacks.base import AttackResult
from advdet.data.batching import build_image_load_fn
from advdet.data.datasets.in_memory import Labelled, read_in_memory_dataset
from advdet.errors import UserError
from advdet.evaluation.case import EvaluationCase, Metric
from advdet.evaluation.clean_comparison import CLEAN_DETECTIONS_KEY
from advdet.evaluation.coco_metrics import compute_ap50
from advdet.evaluation.evaluator import Evaluator
from advdet.evaluation.worst_case import VariantRule
from advdet.runtime.distribute import DistributedContext
from advdet.structures.boxes import Detections
from advdet.structures.records import list_figure_owners

IMAGE_BOX = [16, 8, 48, 24]  # in an image of 64 x 32 pixels
INPUT_BOX = [8, 12, 24, 20]  # the same, letterboxed into 32 x 32


class SquarePrediction(NamedTuple):
    detections: Detections
    images: np.ndarray

    def get_input_image(self, row):
        return self.images[row]

    def get_panels(self, row):
        return [self.images[row]], 0


class SquarePredictor:
    def predict(self, images):
        scores = images[:, 16, 16, :1]
        boxes = np.tile(np.float32(INPUT_BOX), (len(images), 1, 1))
        return SquarePrediction(Detections(boxes, np.zeros(scores.shape, int), scores), images)


@dataclass
class ErasingAttack:
    """Erases the square in `erased_indices`, and raises an error at `failing_index`."""

    erased_indices: set
    failing_index: int | None = None
    visited_indices: list = field(default_factory=list)
    name = "erase"

    def perturb(self, batch):
        indices = np.rint(batch.images[:, 8, 0, 0] * 255).astype(int).tolist()
        if self.failing_index in indices:
            raise RuntimeError("attack failed")
        self.visited_indices += indices
        images, is_erased = batch.images.copy(), np.isin(indices, list(self.erased_indices))
        images[is_erased, 12:20, 8:24] = 0
        return AttackResult(images, diagnostics={"harm": is_erased})


class CleanDetectionMetric(Metric):
    def process(self, outcome):
        detections = SquarePredictor().predict(outcome.clean_batch.images).detections
        return {CLEAN_DETECTIONS_KEY: detections}


def build_evaluator(directory, image_count, **options):
    """The background of each image holds its index."""
    items = []
    for index in range(image_count):
        image = np.full((32, 64, 3), index, np.uint8)
        image[8:24, 16:48] = 255
        items.append(Labelled(image, [IMAGE_BOX], ["square"]))
    return Evaluator(
        dataset=read_in_memory_dataset(items, ()),
        distributed=DistributedContext(None, ("/CPU:0",)),
        directory=directory,
        **{"batch_size": 2, **options},
    )


def build_case(evaluator, attack, **options):
    return EvaluationCase(
        model_name="model",
        load_batch=build_image_load_fn(evaluator.dataset, (32, 32), 0),
        attack=attack,
        predictor=SquarePredictor(),
        metadata={"detector": "squares"},
        **{"metrics": [CleanDetectionMetric()], **options},
    )


def evaluate_attack(evaluator, attack, **options):
    (record,) = evaluator.evaluate([build_case(evaluator, attack, **options)])
    return record


def list_saved_figures(directory):
    return {f"figures/{path.name}" for path in directory.glob("figures/*")}


def test_record_has_scores_and_metadata(tmp_path):
    record = evaluate_attack(build_evaluator(tmp_path, 4), ErasingAttack({1}))
    ap50 = pytest.approx(76 / 101)  # 101 recall points
    assert (record["detector"], record["attack"], record["truth"]) == ("squares", "erase", "labels")
    assert (record["images"], record["objects"]) == (4, 4)
    assert (record["ap50"], record["recall"], record["missed_share"]) == (ap50, 0.75, 0.25)
    assert record["per_class"] == {"square": {"objects": 4, "recall": 0.75, "ap50": ap50}}
    assert json.loads(json.dumps(record)) == record


def test_record_has_version_and_utc_date(tmp_path):
    start_date = datetime.now(UTC).date().isoformat()
    record = evaluate_attack(build_evaluator(tmp_path, 1), ErasingAttack(set()))
    assert record["version"] == advdet.__version__
    assert record["date"] in (start_date, datetime.now(UTC).date().isoformat())


def test_log_has_boxes_in_image_pixels(tmp_path):
    evaluator = build_evaluator(tmp_path, 1)
    evaluate_attack(evaluator, ErasingAttack(set()))
    (result,) = evaluator.open_log(0)
    assert (result["truth"], result["detections"]) == ([[*IMAGE_BOX, 0, 0]], [[*IMAGE_BOX, 0, 1]])


@pytest.mark.parametrize("image_count", [9, 10])
def test_record_has_interval_from_ten_images(image_count, tmp_path):
    record = evaluate_attack(build_evaluator(tmp_path, image_count), ErasingAttack({0}))
    assert ("ap50_interval" in record) == (image_count == 10)


def test_evaluate_resumes_after_last_logged_image(tmp_path):
    erased_indices = {1, 5, 6, 7}
    evaluator = build_evaluator(tmp_path / "resumed", 8)
    with pytest.raises(RuntimeError, match="attack failed"):
        evaluate_attack(evaluator, ErasingAttack(erased_indices, failing_index=4))
    assert evaluator.list_pending_indices(0) == [4, 5, 6, 7]

    record = evaluate_attack(evaluator, attack := ErasingAttack(erased_indices))
    expected = evaluate_attack(build_evaluator(tmp_path, 8), ErasingAttack(erased_indices))
    assert attack.visited_indices == [4, 5, 6, 7]
    assert record == expected | {"date": record["date"]}
    assert list_saved_figures(tmp_path / "resumed") == list_saved_figures(tmp_path)


def test_record_is_independent_of_batch_size_and_devices(tmp_path, capsys):
    evaluator = build_evaluator(tmp_path / "threads", 7, batch_size=6)
    evaluator = replace(evaluator, distributed=DistributedContext(None, ("/CPU:0",) * 3))
    record = evaluate_attack(evaluator, ErasingAttack({2, 6}))
    expected = evaluate_attack(build_evaluator(tmp_path, 7, batch_size=1), ErasingAttack({2, 6}))
    assert record == expected | {"date": record["date"]}
    assert capsys.readouterr().out == ""


def test_few_images_are_split_among_all_devices(tmp_path):
    barrier, batch_sizes = threading.Barrier(2, timeout=60), []

    class ConcurrentAttack(ErasingAttack):
        def perturb(self, batch):
            batch_sizes.append(len(batch.images))
            barrier.wait()
            return super().perturb(batch)

    evaluator = build_evaluator(tmp_path, 4, batch_size=8)
    evaluator = replace(evaluator, distributed=DistributedContext(None, ("/CPU:0",) * 2))
    evaluate_attack(evaluator, ConcurrentAttack(set()))
    assert batch_sizes == [2, 2]


def test_excluded_images_are_logged_but_not_scored(tmp_path):
    evaluator = build_evaluator(tmp_path, 4, excluded_indices=frozenset({1}))
    record = evaluate_attack(evaluator, ErasingAttack({1}))
    assert [result["place"] for result in evaluator.open_log(0)] == [0, 1, 2, 3]
    assert (record["images"], record["recall"]) == (3, 1)
    assert record["clean"]["per_class"]["square"]["objects"] == 3
    assert "failures" not in record
    assert [item["image"] for item in record["comparisons"]] == ["000000", "000002", "000003"]


def test_evaluate_refuses_missing_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(DistributedContext, "synchronize_workers", lambda self: None)
    distributed = DistributedContext(None, ("/CPU:0",), worker_index=0, worker_count=2)
    evaluator = replace(build_evaluator(tmp_path, 4), distributed=distributed)
    with pytest.raises(UserError, match="--out must be on a shared disk"):
        evaluate_attack(evaluator, attack := ErasingAttack(set()))
    assert attack.visited_indices == [0, 2]


def test_record_reports_lowest_variant(tmp_path):
    class EmptyVariantMetric(Metric):
        def process(self, outcome):
            detections = outcome.prediction.detections
            return {"attacks": {"empty": detections._replace(scores=0 * detections.scores)}}

    options = {"metrics": [EmptyVariantMetric()]}
    options["variant_rule"] = VariantRule(compute_ap50, ["attacks"])
    record = evaluate_attack(build_evaluator(tmp_path, 2), ErasingAttack(set()), **options)
    assert (record["ap50"], record["recall"], record["per_class"]["square"]["recall"]) == (0, 0, 0)


def test_saved_figures_are_those_of_record(tmp_path):
    record = evaluate_attack(build_evaluator(tmp_path, 9), ErasingAttack({6, 8}))
    assert record["figures"] == [f"figures/0-{index}.jpg" for index in range(5)]
    assert [failure["picture"] for failure in record["failures"]] == ["000006", "000008"]
    names = {name for owner in list_figure_owners(record) for name in owner["figures"]}
    assert names == list_saved_figures(tmp_path)


def test_evaluate_from_scratch_deletes_only_its_own_files(tmp_path):
    evaluator = build_evaluator(tmp_path, 7)
    evaluator.evaluate([build_case(evaluator, ErasingAttack({6})) for _ in range(2)])
    user_files = {"figures/0-6-copy.jpg", "figures/clean-street.jpg", "figures/0-6.png"}
    other_files = ["journal/0/notes.txt", "journal/backup/worker-0.jsonl", "0-0.jpg"]
    for name in (*user_files, *other_files):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    (record,) = evaluator.evaluate_from_scratch([build_case(evaluator, ErasingAttack(set()))])
    names = {name for owner in list_figure_owners(record) for name in owner["figures"]}
    assert record["recall"] == 1
    assert list(evaluator.open_log(1)) == []
    assert list_saved_figures(tmp_path) == names | user_files
    assert all((tmp_path / name).exists() for name in other_files)


def test_attacked_record_has_clean_scores(tmp_path):
    record = evaluate_attack(build_evaluator(tmp_path, 3), ErasingAttack({0, 1, 2}))
    scores = {"recall": 1, "ap50": pytest.approx(1)}
    assert record["clean"] == scores | {"per_class": {"square": {"objects": 3, **scores}}}


def test_record_omits_clean_scores_of_partial_log(tmp_path):
    evaluator = build_evaluator(tmp_path, 4)
    with pytest.raises(RuntimeError):
        evaluate_attack(evaluator, ErasingAttack({0}, failing_index=2), metrics=[])
    record = evaluate_attack(evaluator, ErasingAttack({0}))
    assert "clean" not in record
    assert [item["image"] for item in record["comparisons"]] == ["000002", "000003"]


def test_comparisons_start_with_lost_objects(tmp_path):
    record = evaluate_attack(build_evaluator(tmp_path, 6), ErasingAttack({5}))
    assert [item["image"] for item in record["comparisons"]] == ["000005", "000000", "000001"]
    assert record["comparisons"][0] == {
        "image": "000005",
        "objects": 1,
        "lost": 1,
        "detected": 0,
        "false_positives": 0,
        "clean_detected": 1,
        "clean_false_positives": 0,
        "figures": ["figures/clean-0-5.jpg", "figures/attacked-0-5.jpg"],
    }


def test_comparison_figures_show_unpadded_clean_and_attacked_image(tmp_path):
    record = evaluate_attack(build_evaluator(tmp_path, 1), ErasingAttack({0}))
    for name, brightness in zip(record["comparisons"][0]["figures"], (255, 0), strict=True):
        with Image.open(tmp_path / name) as figure:
            assert figure.size == (720, 360)
            assert figure.getpixel((360, 180)) == pytest.approx([brightness] * 3, abs=3)
            assert figure.getpixel((5, 5)) == pytest.approx([0] * 3, abs=3)
