import pytest

from apm_tf.reporting import claims
from apm_tf.reporting.claims import FAILED, HELD, UNDECIDED
from apm_tf.reporting.result_index import PEOPLE, DefenseResultIndex


def build_index(attack, ap50_by_defense, image_count):
    fields = {"threat": PEOPLE, "attack": attack, "weights": "", "images": image_count}
    return DefenseResultIndex(
        [
            fields | {"defense": f"runs/{defense}", "ap50": ap50, "ap50_interval": [0.4, 0.6]}
            for defense, ap50 in ap50_by_defense.items()
        ]
    )


@pytest.mark.parametrize(
    ("ap50", "image_count", "expected"),
    [
        (0.61, 10, HELD),
        (0.59, 10, UNDECIDED),
        (0.39, 10, FAILED),
        (0.61, 9, UNDECIDED),
        (0.39, 9, UNDECIDED),
    ],
)
def test_superiority_claim_is_decided_only_outside_interval(ap50, image_count, expected):
    index = build_index("pgd:30", {"apm-fixed": 0.5, "apm": ap50}, image_count)
    verdicts = [claim and claim.verdict for claim in claims.check_tuning_claims(index)]
    assert verdicts == [None, expected]


@pytest.mark.parametrize(
    ("ap50", "image_count", "expected"),
    [
        (0.49, 10, HELD),
        (0.47, 10, UNDECIDED),
        (0.39, 10, FAILED),
        (0.49, 9, HELD),
        (0.39, 9, UNDECIDED),
    ],
)
def test_equality_claim_holds_within_tolerance(ap50, image_count, expected):
    index = build_index("clean", {"none": 0.5, "apm": ap50}, image_count)
    assert next(claims.check_defense_claims(index, PEOPLE)).verdict == expected
