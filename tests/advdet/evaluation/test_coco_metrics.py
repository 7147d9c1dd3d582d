import contextlib
import io
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from advdet.evaluation import bootstrap
from advdet.evaluation.coco_matching import classify_boxes, match_results
from advdet.evaluation.coco_metrics import (
    compute_bootstrap_aps,
    compute_coco_metrics,
)

BOX, DISTANT_BOX = (10, 10, 50, 50), (100, 100, 120, 120)
CLASS_NAMES = ("car", "person", "dog")


def build_result(index, ground_truth, detections):
    return {"place": index, "truth": ground_truth, "detections": detections, "notes": {}}


def convert_to_results(image_ids, annotations, detections):
    def build_rows(entries, image_id, last_field):
        return [
            (x, y, x + w, y + h, entry["category_id"], entry[last_field])
            for entry in entries
            if entry["image_id"] == image_id
            for x, y, w, h in [entry["bbox"]]
        ]

    return [
        build_result(
            index, build_rows(annotations, id_, "iscrowd"), build_rows(detections, id_, "score")
        )
        for index, id_ in enumerate(sorted(image_ids))
    ]


def run_pycocotools(results, min_score=0):
    """Evaluate a list of results in one run. Equal scores rank in the list's order."""

    def build_annotations(key, last_field):
        rows = [(image_id, row) for image_id, result in enumerate(results) for row in result[key]]
        return [
            {"id": id_, "image_id": image_id, "category_id": label, last_field: value}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            for id_, (image_id, (x1, y1, x2, y2, label, value)) in enumerate(rows, 1)
        ]

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": index} for index in range(len(results))],
            "categories": [{"id": label} for label in range(len(CLASS_NAMES))],
            "annotations": build_annotations("truth", "iscrowd"),
        }
        coco.createIndex()
        selected = [d for d in build_annotations("detections", "score") if d["score"] >= min_score]
        reference = COCOeval(coco, coco.loadRes(selected), "bbox")
        for run_stage in reference.evaluate, reference.accumulate, reference.summarize:
            run_stage()
    return reference


def generate_random_results(seed):
    """Return six images' results with crowds, class 0, duplicates and wrong classes."""
    rng = np.random.default_rng(seed)
    annotations = [
        {"id": i + 1, "image_id": int(rng.integers(6)), "category_id": int(rng.integers(3))}
        | {"bbox": rng.uniform(10, 60, 4).tolist(), "area": 1, "iscrowd": int(i % 5 == 4)}
        for i in range(20)
    ]
    detections = [
        {"image_id": entry["image_id"], "category_id": label, "score": rng.random()}
        | {"bbox": (entry["bbox"] + rng.uniform(-6, 6, 4)).tolist()}
        for entry in annotations
        for label in (entry["category_id"], entry["category_id"], int(rng.integers(3)))
    ]
    return convert_to_results(range(6), annotations, detections)


def test_metrics_match_published_cocoapi_example(data_directory):
    dataset = json.loads((data_directory / "cocoeval/gts/sampled_gts_bbox_area.json").read_text())
    content = json.loads((data_directory / "cocoeval/dets/sampled_bbox_results.json").read_text())
    detections = content["annotations"] if isinstance(content, dict) else content
    image_ids = [image["id"] for image in dataset["images"]]
    scores = compute_coco_metrics(convert_to_results(image_ids, dataset["annotations"], detections))
    assert (round(scores["ap"], 3), round(scores["ap50"], 3)) == (0.504, 0.697)


@settings(max_examples=10)
@given(st.integers(0, 10_000))
def test_metrics_match_one_pycocotools_run(seed):
    results = generate_random_results(seed)
    for result in results:  # equal scores, whose rank must not depend on the log's order
        result["detections"] = [(*row[:5], round(row[5], 1)) for row in result["detections"]]
    scores = compute_coco_metrics(reversed(results))
    assert [scores["ap"], scores["ap50"]] == pytest.approx(run_pycocotools(results).stats[:2])


@pytest.mark.parametrize("false_count", [99, 100])
def test_metrics_keep_100_detections_per_class_as_pycocotools_does(false_count):
    inverted_box = (50, 10, 10, 50, 1, 0.9)  # its area is negative, so it is ignored
    detections = [(*BOX, 0, 0.1), inverted_box, (*BOX, 1, 0.1)]
    detections += [(*DISTANT_BOX, 0, 0.5)] * false_count
    results = [build_result(0, [(*BOX, 0, 0), (*BOX, 1, 0)], detections)]
    expected = run_pycocotools(results).stats[1]
    assert expected == pytest.approx(0.505 if false_count == 99 else 0.5)
    assert compute_coco_metrics(results)["ap50"] == pytest.approx(expected)


@settings(max_examples=5)
@given(st.integers(0, 10_000))
def test_weighted_aps_match_pycocotools_on_repeated_images(seed):
    results, weights = generate_random_results(seed), bootstrap.draw_image_weights(6, seed)[:3]
    samples = [[results[index] for index in np.repeat(range(6), row)] for row in weights]
    with mock.patch.object(bootstrap, "_CHUNK_SIZE", 40):
        aps = bootstrap.compute_weighted_aps(match_results(results, 10)[0].values(), weights)
    assert aps == pytest.approx([run_pycocotools(sample).stats[0] for sample in samples])


@settings(max_examples=5)
@given(st.integers(0, 10_000))
def test_per_class_scores_match_pycocotools(seed):
    results = generate_random_results(seed)
    ap50s = run_pycocotools(results).eval["precision"][0, :, :, 0, -1].mean(0)
    recalls = run_pycocotools(results, min_score=0.25).eval["recall"][0, :, 0, -1]
    labels = [row[4] for result in results for row in result["truth"] if not row[5]]
    assert compute_coco_metrics(results, class_names=CLASS_NAMES)["per_class"] == {
        CLASS_NAMES[label]: pytest.approx(
            {"objects": labels.count(label), "recall": recalls[label], "ap50": ap50s[label]}
        )
        for label in labels
    }


def test_per_class_omits_classes_without_objects():
    result = build_result(0, [(*BOX, 2, 0), (*BOX, 1, 1)], [(*BOX, 0, 0.9), (*BOX, 2, 0.2)])
    assert compute_coco_metrics([result], class_names=CLASS_NAMES)["per_class"] == {
        "dog": {"objects": 1, "recall": 0, "ap50": pytest.approx(1)}
    }


def test_metrics_are_zero_without_detections():
    results = [build_result(index, [(*BOX, 0, 0)] * (index % 2), []) for index in range(10)]
    scores = compute_coco_metrics(results)
    assert (scores["ap50"], scores["ap50_interval"]) == (0, [0, 0])
    assert (scores["missed_share"], scores["recall"]) == (1, 0)


def test_metrics_are_none_without_objects():
    scores = compute_coco_metrics([build_result(0, [], [(*BOX, 0, 0.9)])])
    assert scores["ap50"] is scores["ap"] is scores["recall"] is None


def test_metrics_count_missed_objects_and_false_positives_separately():
    objects = [(*BOX, 0, 0)]
    detections_by_image = [
        [(*BOX, 0, 0.9), (*DISTANT_BOX, 0, 0.8), (*DISTANT_BOX, 1, 0.7)],
        [(*BOX, 0, 0.1)],
        [(*BOX, 0, 0.3), (*DISTANT_BOX, 0, 0.2)],
    ]
    scores = compute_coco_metrics(
        build_result(index, objects, rows) for index, rows in enumerate(detections_by_image)
    )
    assert (scores["missed_share"], scores["invented_per_image"]) == pytest.approx((1 / 3, 2 / 3))
    assert scores["recall"] == 2 / 3


def test_interval_matches_binomial_interval():
    results = [build_result(i, [(*BOX, 0, 0)], [(*BOX, 0, 0.9)] * (i % 2)) for i in range(100)]
    assert compute_coco_metrics(results)["ap50_interval"] == pytest.approx([0.402, 0.598], abs=0.03)


@pytest.mark.parametrize(("image_count", "sample_count"), [(9, 0), (10, 200)])
def test_bootstrap_aps_need_ten_images(image_count, sample_count):
    results = [build_result(i, [(*BOX, 0, 0)], [(*BOX, 0, 0.9)]) for i in range(image_count)]
    assert compute_bootstrap_aps(results, seed=0) == [1] * sample_count


def test_classify_boxes_skips_crowds_and_low_scores():
    crowd, detected, missed = (200, 200, 300, 300, 0, 1), (*BOX, 0, 0), (*DISTANT_BOX, 0, 0)
    duplicate, best = (*BOX, 0, 0.25), (*BOX, 0, 0.9)
    detections = [duplicate, (210, 210, 220, 220, 0, 0.8), best, (*DISTANT_BOX, 0, 0.24)]
    outcomes = classify_boxes([crowd, missed, detected], detections)
    assert outcomes == ([detected], [missed], [best], [duplicate])
