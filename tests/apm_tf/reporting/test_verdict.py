import pytest

from apm_tf.reporting.verdict import DefenseVerdict


def build_record(attack, recall=0.5, ap50=0.5, **fields):
    scores = {"recall": recall, "ap50": ap50, "images": 20}
    return {"defense": "mask", "attack": attack, **scores, **fields}


def build_audit_record(*, quick=False, passed=True, **fields):
    audit = {"steps": 200, "quick": quick, "checks": [{"passed": passed}], **fields}
    return build_record("worst", audit=audit | {"controls": {"clean": 0.7}})


def build_verdict(*records):
    return DefenseVerdict("mask", records)


def build_class_scores(**recalls):
    return {name: {"objects": 4, "recall": x, "ap50": 1 - x} for name, x in recalls.items()}


def test_worst_scores_take_each_minimum_over_attacks():
    verdict = build_verdict(
        build_record("clean", 0.1, 0.1),
        build_record("pgd:9:goal=invent", 0.8, 0.2),
        build_record("noise", 0.3, 0.6),
    )
    assert verdict.worst_scores == (0.3, 0.2)
    assert verdict.worst_attack_sentence == (
        "Worst attack for recall: patches of random noise. For AP50: patches optimized for each "
        "image to add false objects, by 9 steps of gradient descent."
    )


def test_worst_attack_is_stronger_category_in_tie():
    verdict = build_verdict(build_record("noise"), build_record("pgd"), build_record("search"))
    assert verdict.example_record["attack"] == "pgd"


def test_recall_is_derived_from_missed_share():
    verdict = build_verdict({"attack": "pgd", "ap50": 0.5, "missed_share": 0.9})
    assert verdict.worst_scores.recall == 0.1


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([build_audit_record(), build_record("clean", 0.9, 0.8)], (0.9, 0.8)),
        ([build_record("pgd", clean={"recall": 0.6, "ap50": 0.4})], (0.6, 0.4)),
        ([build_audit_record(clean_recall=0.3, clean_ap50=0.2)], (0.3, 0.2)),
        ([build_audit_record()], (None, 0.7)),
        ([build_record("pgd")], (None, None)),
    ],
)
def test_clean_scores_come_from_any_record(records, expected):
    assert build_verdict(*records).clean_scores == expected


def test_worst_class_scores_take_each_minimum_of_each_class():
    verdict = build_verdict(
        build_record("pgd", per_class=build_class_scores(car=0.25, sign=1)),
        build_record("pgd:classes=sign", per_class=build_class_scores(car=0.5, sign=0)),
    )
    assert verdict.worst_class_scores == {
        "car": {"objects": 4, "recall": 0.25, "ap50": 0.5},
        "sign": {"objects": 4, "recall": 0, "ap50": 0},
    }


def test_worst_class_scores_are_empty_if_an_attack_lacks_them():
    records = build_record("noise", per_class=build_class_scores(car=1)), build_record("pgd", 0)
    assert build_verdict(*records).worst_class_scores == {}


@pytest.mark.parametrize(
    ("records", "label", "caveat_texts"),
    [
        ([build_record("clean")], "No attack was run", []),
        ([build_audit_record()], "Upper bound", []),
        ([build_audit_record(quick=True)], "Upper bound", ["at most 200 steps"]),
        ([build_audit_record(passed=False)], "Weak upper bound", ["failed 1 of its own checks"]),
        ([build_audit_record() | {"surrogate": "a"}], "Weak upper bound", ["black box"]),
        ([build_record("noise"), build_record("oracle")], "Weak upper bound", ["Only noise"]),
        ([build_record("pgd@none")], "Weak upper bound", ["No attack was optimized"]),
        ([build_record("pgd", stalled=2)], "Upper bound", ["single attacks"]),
        ([build_record("pgd", stalled=3)], "Weak upper bound", ["3 of the 20", "single attacks"]),
        ([build_record("pgd", ap50=0, stalled=9)], "Upper bound", ["single attacks"]),
        ([build_record("pgd"), build_record("noise")], "Weak upper bound", ["noise", "single"]),
        ([build_record("pgd"), build_record("clean")], "Weak upper bound", ["at all", "single"]),
        ([build_record("pgd"), build_record("noise", ap50=0.9)], "Upper bound", ["single"]),
    ],
)
def test_bound_label_follows_caveats(records, label, caveat_texts):
    verdict = build_verdict(*records)
    assert verdict.bound_label == label
    for caveat, text in zip(verdict.caveats, caveat_texts, strict=True):
        assert text in caveat.text


def test_gate_fails_if_any_record_fails():
    gate = {"passed": True, "failures": [], "min_recall": 0.5, "min_ap50": 0}
    failed_gate = gate | {"passed": False, "failures": ["recall is low"]}
    verdict = build_verdict(
        build_record("clean", gate=gate), build_record("oracle", gate=failed_gate)
    )
    assert verdict.gate == failed_gate | {"failures": ["With black patches: recall is low."]}
    assert verdict.gate_requirement == "recall of at least 50.0% and AP50 of at least 0.0%"


@pytest.mark.parametrize(
    ("attack", "expected"), [("worst:epsilon=8", "Weak upper bound"), ("worst", "Upper bound")]
)
def test_audit_of_faint_patches_alone_is_a_weak_bound(attack, expected):
    assert build_verdict(build_audit_record() | {"attack": attack}).bound_label == expected
