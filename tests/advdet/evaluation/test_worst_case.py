import numpy as np
import pytest

from advdet.evaluation.coco_metrics import compute_ap50
from advdet.evaluation.prediction_log import PredictionLog
from advdet.evaluation.worst_case import ScoredAttackResult, VariantRule, select_worst
from advdet.structures.boxes import Detections

OBJECT, DETECTION = (0, 0, 10, 10, 0, 0), (0, 0, 10, 10, 0, 0.9)


def build_attack_result(value, detection_scores):
    """Every array is filled with `value`. Equal axis lengths would hide no wrong broadcast."""
    detections = Detections(*(np.full(shape, value) for shape in [(3, 3, 4), (3, 3), (3, 3)]))
    payload = {"images": np.full((3, 2, 2, 3), value)}
    names = np.full(3, f"attack{value}")
    return ScoredAttackResult(names, np.array(detection_scores), detections, payload)


@pytest.mark.parametrize(
    ("scores_by_attack", "expected"),
    [
        ([[1, 5, 5], [5, 1, 5], [5, 5, 1]], [0, 1, 2]),
        ([[2, 2, 2], [1, 1, 1]], [1, 1, 1]),
        ([[1, 1, 1], [2, 2, 2]], [0, 0, 0]),
        ([[1, 1, 2], [1, 1, 1], [1, 0, 1]], [0, 2, 1]),  # the earliest wins a tie
        ([[3, 2, 1]], [0, 0, 0]),
    ],
)
def test_select_worst_takes_lowest_score_of_each_image(scores_by_attack, expected):
    worst = select_worst(build_attack_result(*item) for item in enumerate(scores_by_attack))
    assert worst.names.tolist() == [f"attack{value}" for value in expected]
    assert worst.detection_scores.tolist() == np.min(scores_by_attack, 0).tolist()
    for array in (*worst.detections, worst.payload["images"]):
        assert [np.unique(row).item() for row in array] == expected


@pytest.fixture
def log(tmp_path):
    """Four images of one object. The log detects three, and each variant the number given."""
    counts = {"attacks": {"weak": 4, "equal": 3, "strong": 2}, "sizes": {"large": 0}}
    log = PredictionLog(tmp_path)
    for index in range(4):
        values = {
            group: {name: [DETECTION] * (index < count) for name, count in variants.items()}
            for group, variants in counts.items()
        }
        detections = [DETECTION] * (index < 3)
        log.append({"place": index, "truth": [OBJECT], "detections": detections, "notes": values})
    return log


def test_score_variants_scores_only_given_groups(log):
    scores = VariantRule(compute_ap50, ["attacks"]).score_variants(log)
    assert list(scores) == [("attacks", "weak"), ("attacks", "equal"), ("attacks", "strong")]
    assert list(scores.values()) == pytest.approx([1, 76 / 101, 51 / 101])  # 101 recall points


@pytest.mark.parametrize(
    ("reportable_names", "expected"),
    [
        ({"weak", "strong", "large"}, ("sizes", "large")),
        ({"weak", "equal", "strong"}, ("attacks", "strong")),
        ({"weak", "equal"}, None),
        (set(), None),
    ],
)
def test_lowest_variant_is_reportable_and_below_log(log, reportable_names, expected):
    rule = VariantRule(compute_ap50, ["attacks", "sizes"], lambda v: v[1] in reportable_names)
    assert rule.find_lowest_variant(log, rule.score_variants(log)) == expected
