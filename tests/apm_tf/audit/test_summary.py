import pytest

from advdet.evaluation.case import CaseResults
from advdet.evaluation.prediction_log import PredictionLog
from apm_tf.audit.portfolio import build_portfolio
from apm_tf.audit.summary import VARIANT_RULE, AuditMetric

PORTFOLIO = build_portfolio(has_defense=False)
PGD, SEARCH = PORTFOLIO.pgd.name, PORTFOLIO.search.name
BOX = [0, 0, 10, 10, 0]
CLEAN = [[*BOX, 0.9]]
OUTRANKED = [[20, 20, 30, 30, 0, 0.95], *CLEAN]  # AP50 0.5 and recall 1
BELOW_THRESHOLD = [[*BOX, 0.1]]  # AP50 1 and recall 0


def summarize(directory, search_detections):
    """Summarize one image, on which PGD ran for 30 steps and random search for 10."""
    names = [attack.name for attack in PORTFOLIO.attacks]
    notes = {
        "winner": PGD,
        "steps": dict.fromkeys(names, 0) | {PGD: 30, SEARCH: 10},
        "attacks": dict.fromkeys(names, CLEAN) | {PGD: OUTRANKED, SEARCH: search_detections},
        "checkpoints": dict.fromkeys(("50", "100", "200"), OUTRANKED),
        "sizes": {"0.5": CLEAN, "1.25": []},
        "controls": dict.fromkeys(("clean", "noise", "oracle", "one_step"), CLEAN) | {"half": []},
        "gradients": {"direct": OUTRANKED, "indirect": search_detections},
    }
    log = PredictionLog(directory)
    log.append({"place": 0, "truth": [[*BOX, 0]], "detections": OUTRANKED, "notes": notes})
    results = CaseResults(log, VARIANT_RULE.score_variants(log), None)
    return AuditMetric(PORTFOLIO, 200, 20).summarize(results)


@pytest.mark.parametrize(("search_detections", "expected"), [(BELOW_THRESHOLD, 0), (CLEAN, 1)])
def test_recall_is_lowest_within_threat_model(search_detections, expected, tmp_path):
    record = summarize(tmp_path, search_detections)
    assert (record["recall"], record["missed_share"]) == (expected, 1 - expected)
    assert record["audit"]["recall_by_size"] == [(0, 1), (0.5, 1), (1, expected), (1.25, 0)]


def test_summary_lists_attacks_that_ran_with_their_steps(tmp_path):
    audit = summarize(tmp_path, CLEAN)["audit"]
    rows = [(row["attack"], row["wins"], row["mean_steps"]) for row in audit["attacks"]]
    assert rows == [(PGD, 1, 30), (SEARCH, 0, 10), ("noise", 0, 0), ("oracle", 0, 0)]
    assert audit["mean_steps"] == 40
