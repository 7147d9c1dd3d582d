from dataclasses import replace

import pytest

from apm_tf.audit.checks import AuditMeasurements, run_checks

# A defense that falls to every gradient attack. The tolerance is 0.03.
SOUND = AuditMeasurements(
    object_count=100,
    clean=0.9,
    noise=0.85,
    one_step=0.7,
    direct=0.2,
    indirect=0.5,
    search=0.8,
    transfer=0.5,
    smaller_patch=0.6,
    larger_patch=0.1,
    half_budget=0.21,
    full_budget=0.2,
)
AP50_FIELDS = [name for name in vars(SOUND) if name != "object_count"]
NO_EFFECT = dict.fromkeys(AP50_FIELDS, 0.9)
MASKED = {"direct": 0.85, "one_step": 0.85}


def get_statuses(**changes):
    return {check["check"]: check["status"] for check in run_checks(replace(SOUND, **changes))}


def test_sound_audit_passes_every_check():
    assert list(get_statuses().values()) == ["passed"] * 7


@pytest.mark.parametrize(
    ("check", "changes", "expected"),
    [
        ("beat one", MASKED, "failed"),
        ("beat one", {"direct": 0.64}, "failed"),
        ("beat one", {"direct": 0.62}, "passed"),
        ("beat one", NO_EFFECT, "not applicable"),
        ("beat one", {"direct": 0, "one_step": 0, "indirect": 0}, "not applicable"),
        ("beats noise", MASKED, "failed"),
        ("beats noise", NO_EFFECT, "not applicable"),
        ("beats noise", MASKED | {"transfer": None}, "not applicable"),
        ("undefended detector", {"transfer": 0.16}, "failed"),
        ("undefended detector", {"transfer": 0.18}, "passed"),
        ("undefended detector", NO_EFFECT, "not applicable"),
        ("undefended detector", {"transfer": None}, "not applicable"),
        ("random search", {"search": 0.16}, "failed"),
        ("random search", {"search": 0.16, "transfer": None}, "failed"),
        ("random search", {"search": 0.16, "object_count": 10}, "passed"),
        ("random search", NO_EFFECT, "not applicable"),
        ("larger patch", {"larger_patch": 0.64}, "failed"),
        ("larger patch", {"larger_patch": 1, "smaller_patch": 1}, "not applicable"),
        ("larger patch", {"larger_patch": 0, "smaller_patch": 0}, "not applicable"),
        ("Doubling", {"half_budget": 0.24}, "failed"),
        ("Doubling", {"full_budget": 0.05}, "not applicable"),
        ("Doubling", NO_EFFECT, "passed"),
        ("Noise patches", {"noise": 0.94}, "failed"),
        ("Noise patches", {"noise": 0.92}, "passed"),
        ("Noise patches", {"noise": 1, "clean": 1}, "not applicable"),
    ],
)
def test_check_has_expected_status(check, changes, expected):
    (status,) = (status for name, status in get_statuses(**changes).items() if check in name)
    assert status == expected


@pytest.mark.parametrize("ap50", [0, 0.5, 1])
@pytest.mark.parametrize("has_defense", [False, True])
def test_no_check_fails_if_no_attack_has_any_effect(ap50, has_defense):
    changes = dict.fromkeys(AP50_FIELDS, ap50) | {"transfer": ap50 if has_defense else None}
    assert "failed" not in get_statuses(**changes).values()


def test_passed_is_false_only_for_failed_checks():
    checks = run_checks(replace(SOUND, transfer=None, search=0))
    assert {(check["status"], check["passed"]) for check in checks} == {
        ("passed", True),
        ("not applicable", True),
        ("failed", False),
    }


def test_check_reports_compared_values():
    (check,) = (c for c in run_checks(replace(SOUND, half_budget=0.4)) if not c["passed"])
    assert check["ap50"] == [0.4, 0.2]
    assert check["reason"] == (
        "Half of the steps leave AP50 40.0 and all of them 20.0, so repeat the audit with more "
        "steps."
    )
