"""The APM paper's claims, each checked by comparing two measurements.

Every `check_*_claims` function yields one item per claim: None if a measurement is missing.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from advdet.reporting.formatting import format_percent, get_ap50_interval
from apm_tf.records import DefenseRecord
from apm_tf.reporting import published_results
from apm_tf.reporting.result_index import (
    OBJECTS,
    PEOPLE,
    SETTING_NAMES,
    DefenseResultIndex,
    get_ap50,
)

AP50_TOLERANCE = 0.02  # for a claim that one AP50 is no lower than another
MIN_DECISIVE_RATIO = 1.1  # between two times or distances, which have no interval
VIDEO_FRAME_MS = 1000 / 30
HELD, FAILED, UNDECIDED = "held", "**did not hold**", "undecided"
BASELINES = ("roc", "lgs", "adv")


class ClaimResult(NamedTuple):
    """A claim and its outcome, as Markdown."""

    text: str
    measurements: str
    verdict: str  # HELD, FAILED or UNDECIDED


type ClaimResults = Iterator[ClaimResult | None]


def check_defense_claims(index: DefenseResultIndex, threat: str) -> ClaimResults:
    """Check the claims of Table 1 (`OBJECTS`) or Table 2 (`PEOPLE`)."""

    def get_record(defense: str, attack: str) -> DefenseRecord | None:
        return index.get_record(threat, defense, attack)

    shortest, *_, longest = (f"pgd:{n}" for n in published_results.ATTACK_STEP_COUNTS[threat])
    undefended, apm, roc = (index.find_worst_case(threat, name) for name in ("none", "apm", "roc"))
    best_baseline = _select_highest(index.find_worst_case(threat, name) for name in BASELINES)
    yield _compare_ap50(
        "APM keeps the clean AP",
        get_record("apm", "clean"),
        get_record("none", "clean"),
        allow_equal=True,
    )
    yield _compare_ap50(
        f"APM beats the undefended detector under `{shortest}`",
        get_record("apm", shortest),
        get_record("none", shortest),
    )
    yield _compare_ap50(
        "APM beats the undefended detector, each under its strongest attack", apm, undefended
    )
    yield _compare_ap50(
        "APM beats the best baseline, each under its strongest attack", apm, best_baseline
    )
    yield _compare_ap50(
        f"APM loses nothing from `{shortest}` to `{longest}`",
        get_record("apm", longest),
        get_record("apm", shortest),
        allow_equal=True,
    )
    yield _compare_ap50(
        "The undefended detector is at least as robust as ROC", undefended, roc, allow_equal=True
    )
    yield _compare_ap50(
        f"LGS beats the undefended detector under `{longest}@none`",
        get_record("lgs", f"{longest}@none"),
        get_record("none", longest),
    )
    if threat == PEOPLE:
        yield _compare_ap50(
            f"ADV scores higher under `{shortest}` than under `{longest}`",
            get_record("adv", shortest),
            get_record("adv", longest),
        )
        yield _compare_ap50(
            "ADV scores higher with noise patches than on clean images",
            get_record("adv", "noise"),
            get_record("adv", "clean"),
        )


def check_frequency_claims(index: DefenseResultIndex, threat: str) -> ClaimResults:
    """Check the claims of Table 3 (`OBJECTS`) or Table 4 (`PEOPLE`)."""
    attack = f"pgd:{published_results.ATTACK_STEP_COUNTS[threat][-1]}"

    def get_low_and_high(defense: str, source: str = "") -> list[DefenseRecord | None]:
        return [index.get_record(threat, defense, attack + tv + source) for tv in (":tv=0.01", "")]

    undefended_low, undefended_high = get_low_and_high("none")
    lgs_low, lgs_high = get_low_and_high("lgs", "@none")
    apm_low, apm_high = get_low_and_high("apm-tv")
    yield _compare_ap50(
        "The undefended detector scores higher with low-frequency patches",
        undefended_low,
        undefended_high,
    )
    yield _compare_ap50(
        "LGS, under transfer, scores higher with high-frequency patches", lgs_high, lgs_low
    )
    yield _compare_ap50(
        "APM loses nothing with low-frequency patches", apm_low, apm_high, allow_equal=True
    )


def check_time_claims(index: DefenseResultIndex) -> ClaimResults:
    """Check the claims of Table 5."""
    apm_objects, adv_objects, apm_people, adv_people = (
        index.get_timings(threat, defense)
        for threat in (OBJECTS, PEOPLE)
        for defense in ("apm", "adv")
    )
    yield _compare_magnitudes(
        "On objects, APM trains longer than ADV (seconds)",
        apm_objects.training_seconds,
        adv_objects.training_seconds,
    )
    yield _compare_magnitudes(
        "On people, ADV trains longer than APM (seconds)",
        adv_people.training_seconds,
        apm_people.training_seconds,
    )
    yield _compare_magnitudes(
        "On objects, ADV's inference takes longer than APM's (ms)",
        adv_objects.inference_ms,
        apm_objects.inference_ms,
    )
    yield _compare_magnitudes(
        "On people, a frame at 30 fps lasts longer than APM's inference (ms)",
        VIDEO_FRAME_MS,
        apm_people.inference_ms,
    )


def check_long_attack_claims(index: DefenseResultIndex) -> ClaimResults:
    """Check the claims of Table 6."""
    for step_count in index.list_training_step_counts():
        apm, adv = f"apm-n{step_count}", f"adv-n{step_count}"
        attack = f"pgd:{max(index.list_attack_step_counts(PEOPLE, apm), default=0)}"
        yield _compare_ap50(
            f"With N = {step_count}, APM beats ADV under `{attack}`",
            index.get_record(PEOPLE, apm, attack),
            index.get_record(PEOPLE, adv, attack),
        )


def check_tuning_claims(index: DefenseResultIndex) -> ClaimResults:
    """Check the claims of Table 7."""
    for threat, (fixed, tunable) in published_results.TUNING_SCORES.items():
        yield _compare_ap50(
            f"On {SETTING_NAMES[threat]}, a tunable detector is more robust under `pgd:30`",
            index.get_record(threat, tunable, "pgd:30"),
            index.get_record(threat, fixed, "pgd:30"),
        )


def check_unseen_threat_claims(index: DefenseResultIndex) -> ClaimResults:
    """Check the claims of Table 8."""
    best_baseline = _select_highest(index.get_record(PEOPLE, name, "pgd:50") for name in BASELINES)
    for heading, (threat, _) in published_results.UNSEEN_THREAT_SCORES.items():
        if threat != PEOPLE:
            yield _compare_ap50(
                f"{heading}: APM beats Table 2's best baseline",
                index.get_record(threat, "apm", "pgd:50"),
                best_baseline,
            )


def check_feature_claims(index: DefenseResultIndex) -> ClaimResults:
    """Check the claim of section 4.6."""
    distances = index.get_feature_distances("apm")
    yield _compare_magnitudes(
        "Attacked features are farther from the clean features than masked features are",
        distances.get("attacked"),
        distances.get("defended"),
    )


def _compare_ap50(
    text: str,
    record: DefenseRecord | None,
    reference: DefenseRecord | None,
    *,
    allow_equal: bool = False,
) -> ClaimResult | None:
    """Check that the AP50 of `record` is above the 95% interval of `reference`.

    With `allow_equal`, the claim holds down to `AP50_TOLERANCE` below the AP50 of `reference`.
    """
    if record is None or reference is None:
        return None
    ap50, reference_ap50 = get_ap50(record), get_ap50(reference)
    low, high = get_ap50_interval(reference) or (-math.inf, math.inf)
    holds = ap50 >= reference_ap50 - AP50_TOLERANCE if allow_equal else ap50 > high
    verdict = HELD if holds else FAILED if ap50 < low else UNDECIDED
    measurements = f"{format_percent(ap50)} against {format_percent(reference_ap50)}"
    return ClaimResult(text, measurements, verdict)


def _compare_magnitudes(
    text: str, value: float | None, reference: float | None
) -> ClaimResult | None:
    """Check that `value` exceeds `reference` by a factor of `MIN_DECISIVE_RATIO`."""
    if value is None or reference is None:
        return None
    if value > MIN_DECISIVE_RATIO * reference:
        verdict = HELD
    else:
        verdict = FAILED if reference > MIN_DECISIVE_RATIO * value else UNDECIDED
    return ClaimResult(text, f"{value:.3g} against {reference:.3g}", verdict)


def _select_highest(records: Iterable[DefenseRecord | None]) -> DefenseRecord | None:
    """Return the record with the highest AP50, or None if any record is missing."""
    candidates = list(records)
    return max(filter(None, candidates), key=get_ap50) if all(candidates) else None
