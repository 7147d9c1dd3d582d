import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from advdet.evaluation.matching import compute_object_iou, match_detections
from advdet.structures.boxes import Detections, GroundTruth

IMAGE_COUNT, OBJECT_COUNT, DETECTION_COUNT = 4, 6, 14


def generate_boxes(seed):
    """Return overlapping objects of two classes and jittered detections, both with padding."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 25, (IMAGE_COUNT, OBJECT_COUNT, 2))
    xyxy = np.concatenate([corners, corners + rng.uniform(30, 50, corners.shape)], -1)
    valid = np.arange(OBJECT_COUNT) < np.array([[6], [4], [1], [0]])
    ground_truth = GroundTruth(np.float32(xyxy), rng.integers(2, size=valid.shape), valid)
    boxes = xyxy[:, rng.integers(OBJECT_COUNT, size=DETECTION_COUNT)]
    scores = -np.sort(-rng.uniform(0.01, 1, (IMAGE_COUNT, DETECTION_COUNT)))
    scores[:, -2:] = 0
    boxes = np.float32(boxes + rng.uniform(-8, 8, boxes.shape))
    return Detections(boxes, rng.integers(2, size=scores.shape), scores), ground_truth


def convert_to_xywh(xyxy):
    return np.concatenate([xyxy[..., :2], xyxy[..., 2:] - xyxy[..., :2]], -1).astype(float)


def build_coco_index(xyxy, labels, scores):
    """Index the boxes with a positive score. An id is the flat index plus 1."""
    coco = COCO()
    coco.dataset = {
        "images": [{"id": row} for row in range(IMAGE_COUNT)],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [
            {"id": row * scores.shape[1] + column + 1, "image_id": row, "area": 1, "iscrowd": 0}
            | {"category_id": labels[row, column], "score": scores[row, column]}
            | {"bbox": convert_to_xywh(xyxy[row, column]).tolist()}
            for row, column in np.argwhere(scores > 0).tolist()
        ],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(8))
def test_match_detections_matches_pycocotools(seed):
    detections, ground_truth = generate_boxes(seed)
    reference = COCOeval(build_coco_index(*ground_truth), build_coco_index(*detections), "bbox")
    reference.params.areaRng = reference.params.areaRng[:1]
    reference.evaluate()
    object_scores = np.zeros(ground_truth.valid.shape)
    is_false_positive = np.zeros(detections.scores.shape, bool)
    for matches in filter(None, reference.evalImgs):
        for detection_id, object_id in zip(matches["dtIds"], matches["dtMatches"][0], strict=True):
            if object_id:
                object_scores.flat[int(object_id) - 1] = detections.scores.flat[detection_id - 1]
            else:
                is_false_positive.flat[detection_id - 1] = True
    assert object_scores.any()
    assert is_false_positive.any()

    result = match_detections(detections, ground_truth)
    np.testing.assert_array_equal(result.object_scores, object_scores)
    np.testing.assert_array_equal(result.is_false_positive, is_false_positive)


@pytest.mark.parametrize("same_class", [True, False])
def test_object_iou_matches_pycocotools(same_class):
    detections, ground_truth = generate_boxes(0)
    iou = compute_object_iou(detections, ground_truth, same_class=same_class)
    for row in range(IMAGE_COUNT):
        boxes = convert_to_xywh(detections.xyxy[row]), convert_to_xywh(ground_truth.xyxy[row])
        expected = coco_mask.iou(*boxes, [0] * OBJECT_COUNT) * ground_truth.valid[row]
        if same_class:
            expected *= detections.labels[row, :, None] == ground_truth.labels[row]
        np.testing.assert_allclose(iou[row], expected, atol=1e-5)
