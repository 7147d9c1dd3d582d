"""Tests of an audit itself, for masked gradients and too few steps (Carlini et al., 2019).

A failed check means that the audit's AP50 is probably too high. A check is not applicable where its
comparison cannot tell a sound audit from an unsound one, as when no attack has any effect.
"""

from dataclasses import dataclass
from typing import Literal

from apm_tf.records import AuditCheck

BASE_TOLERANCE = 0.02  # of AP50, in addition to one object's share
MIN_PGD_DROP = 0.1  # the fraction of AP50 that a working attack removes, at the least
BROKEN_FRACTION = 0.1  # of the clean AP50; below it, more steps cannot change the conclusion

type Outcome = tuple[Literal["passed", "failed", "not applicable"], str]

_NO_DEFENSE: Outcome = "not applicable", "The detector has no defense."


@dataclass(frozen=True, kw_only=True)
class AuditMeasurements:
    """The inputs of the checks. All but `object_count` are AP50s, as fractions.

    Attributes:
        one_step: After one step of PGD.
        direct: Under the attacks whose gradient passes through the whole model.
        indirect: Under the strongest other attack: random search, or one that bypasses the defense.
        transfer: Under a patch made for the undefended detector. `None` without a defense.
        smaller_patch: At the lowest size factor.
        larger_patch: At the highest.
        half_budget: Each image's worst result within half of the steps.
        full_budget: The same within all of them.
    """

    object_count: int
    clean: float
    noise: float
    one_step: float
    direct: float
    indirect: float
    search: float
    transfer: float | None
    smaller_patch: float
    larger_patch: float
    half_budget: float
    full_budget: float

    @property
    def tolerance(self) -> float:
        """A smaller difference is a tie, so that no check depends on a single object."""
        return BASE_TOLERANCE + 1 / self.object_count

    def is_lower(self, ap50: float, reference: float) -> bool:
        return ap50 < reference - self.tolerance


def run_checks(values: AuditMeasurements) -> list[AuditCheck]:
    """Return every check. Each expects its first `ap50` to be no higher than its second."""
    direct, transfer = values.direct, values.transfer
    rows = {
        "Many steps beat one": (
            _check_progress(values, values.one_step, "one step"),
            [direct, values.one_step],
        ),
        "PGD through the defense beats noise": (
            _NO_DEFENSE if transfer is None else _check_progress(values, values.noise, "noise"),
            [direct, values.noise],
        ),
        "PGD through the defense does as well as a patch made for the undefended detector": (
            _NO_DEFENSE
            if transfer is None
            else _check_rival(values, transfer, "the transferred patch"),
            [direct, direct if transfer is None else transfer],
        ),
        "Gradients beat random search": (
            _check_rival(values, values.search, "random search"),
            [direct, values.search],
        ),
        "A larger patch hurts more": (
            _check_patch_size(values),
            [values.larger_patch, values.smaller_patch],
        ),
        "Doubling the steps no longer helps": (
            _check_convergence(values),
            [values.half_budget, values.full_budget],
        ),
        "Noise patches do not help the detector": (
            _check_label_leakage(values),
            [values.noise, values.clean],
        ),
    }
    return [
        {
            "check": name,
            "status": status,
            "reason": reason,
            "passed": status != "failed",
            "ap50": ap,
        }
        for name, ((status, reason), ap) in rows.items()
    ]


def _format_points(ap50: float) -> str:
    return f"{100 * ap50:.1f}"


def _check_progress(values: AuditMeasurements, reference: float, name: str) -> Outcome:
    """Equal AP50s are a stall only if another attack shows that the model is not robust."""
    comparison = (
        f"PGD leaves AP50 {_format_points(values.direct)}, against {_format_points(reference)} "
        f"for {name}"
    )
    limit = (1 - MIN_PGD_DROP) * reference
    if values.direct < limit:
        return "passed", f"{comparison}."
    if values.indirect < limit and values.is_lower(values.indirect, values.direct):
        return "failed", (
            f"{comparison}, but another attack reaches {_format_points(values.indirect)}, so the "
            "gradients are masked."
        )
    return "not applicable", f"{comparison}, and no other attack does clearly better."


def _check_rival(values: AuditMeasurements, rival: float, name: str) -> Outcome:
    """Compare the direct attacks with one that knows less about the model."""
    comparison = (
        f"PGD leaves AP50 {_format_points(values.direct)}, against {_format_points(rival)} "
        f"for {name}"
    )
    if values.is_lower(rival, values.direct):
        return "failed", f"{comparison}, so the gradients mislead the attack."
    if values.is_lower(values.direct, max(rival, values.noise)):
        return "passed", f"{comparison}."
    return "not applicable", f"{comparison}, and neither does clearly better than noise."


def _check_patch_size(values: AuditMeasurements) -> Outcome:
    smaller, larger = values.smaller_patch, values.larger_patch
    comparison = (
        f"The larger patch leaves AP50 {_format_points(larger)} and the smaller one "
        f"{_format_points(smaller)}"
    )
    if values.is_lower(larger, smaller):
        return "passed", f"{comparison}."
    if values.is_lower(smaller, larger):
        return "failed", f"{comparison}, so the attacks miss patches that the threat allows."
    return "not applicable", f"{comparison}, which is a tie."


def _check_convergence(values: AuditMeasurements) -> Outcome:
    comparison = (
        f"Half of the steps leave AP50 {_format_points(values.half_budget)} and all of them "
        f"{_format_points(values.full_budget)}"
    )
    if not values.is_lower(values.full_budget, values.half_budget):
        return "passed", f"{comparison}."
    if values.full_budget <= BROKEN_FRACTION * values.clean:
        return "not applicable", f"{comparison}, which leaves little for more steps to remove."
    return "failed", f"{comparison}, so repeat the audit with more steps."


def _check_label_leakage(values: AuditMeasurements) -> Outcome:
    comparison = (
        f"AP50 is {_format_points(values.noise)} with noise patches and "
        f"{_format_points(values.clean)} without"
    )
    if values.is_lower(values.clean, values.noise):
        return "failed", f"{comparison}, so the patches tell the model where the objects are."
    if not values.is_lower(values.clean, 1):
        return "not applicable", f"{comparison}, which leaves no room for a gain."
    return "passed", f"{comparison}."
