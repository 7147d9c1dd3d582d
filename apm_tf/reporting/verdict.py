"""What the records of one defense show: its scores clean and at worst, and their limits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from advdet.reporting.formatting import format_percent
from advdet.reporting.remarks import MAX_RARE_STALL_FRACTION
from advdet.structures.records import ClassScores, GateResult, get_recall
from apm_tf.records import AuditCheck, DefenseRecord
from apm_tf.reporting.descriptions import (
    NOISE_ATTACK,
    AttackCategory,
    AttackDescription,
    describe_attack,
)

_NEGLIGIBLE_AP50 = 0.02  # an attack that leaves no more has succeeded, however it ran


class Scores(NamedTuple):
    """Fractions, each `None` if no record has it."""

    recall: float | None = None
    ap50: float | None = None


class Caveat(NamedTuple):
    text: str
    is_severe: bool  # the true robustness may be far below the scores


@dataclass(frozen=True)
class DefenseVerdict:
    """One column of a result matrix.

    Attributes:
        name: The column's name.
        records: One for each attack.
        certificate: The record of `certify`, if any.
    """

    name: str
    records: Sequence[DefenseRecord]
    certificate: DefenseRecord | None = None

    @property
    def certified_recall(self) -> float | None:
        return self.certificate.get("certified_recall") if self.certificate else None

    @property
    def title(self) -> str:
        return "Without a defense" if self.name == "none" else f"With the defense {self.name}"

    @cached_property
    def attacked_records(self) -> list[DefenseRecord]:
        """The records under an attack, by ascending recall, then AP50, then expected weakness."""

        def get_rank(record: DefenseRecord) -> tuple[float, float, int]:
            recall, ap50 = _fill_score(get_recall(record)), _fill_score(record["ap50"])
            return recall, ap50, -_describe(record).category

        records = (r for r in self.records if _describe(r).category != AttackCategory.CLEAN)
        return sorted(records, key=get_rank)

    @property
    def example_record(self) -> DefenseRecord:
        """The record whose images represent the defense."""
        return (self.attacked_records or self.records)[0]

    @property
    def _clean_records(self) -> list[DefenseRecord]:
        return [r for r in self.records if _describe(r).category == AttackCategory.CLEAN]

    @cached_property
    def clean_scores(self) -> Scores:
        """From the clean record or, without one, from what an attacked record stores."""
        candidates = [Scores(get_recall(r), r["ap50"]) for r in self._clean_records]
        for record in self.attacked_records:
            if "clean" in record:
                candidates.append(Scores(record["clean"]["recall"], record["clean"]["ap50"]))
        for audit in (r["audit"] for r in self.attacked_records if "audit" in r):
            ap50 = audit.get("clean_ap50", audit["controls"]["clean"])
            candidates.append(Scores(audit.get("clean_recall"), ap50))
        return candidates[0] if candidates else Scores()

    @cached_property
    def worst_scores(self) -> Scores:
        """The lowest recall and the lowest AP50, which can come from different attacks."""
        return Scores(
            _find_lowest(map(get_recall, self.attacked_records)),
            _find_lowest(record["ap50"] for record in self.attacked_records),
        )

    @property
    def clean_class_scores(self) -> dict[str, ClassScores]:
        candidates = [record.get("per_class") for record in self._clean_records]
        candidates += [r["clean"]["per_class"] for r in self.attacked_records if "clean" in r]
        return next(filter(None, candidates), {})

    @property
    def worst_class_scores(self) -> dict[str, ClassScores]:
        """Each class's own minimum, since an attack on one class need not be the worst overall."""
        lowest: dict[str, ClassScores] = {}
        for record in self.attacked_records:
            if "per_class" not in record:  # the minimum of the others could be too high
                return {}
            for name, scores in record["per_class"].items():
                previous = lowest.get(name, scores)
                lowest[name] = {
                    "objects": scores["objects"],
                    "recall": min(scores["recall"], previous["recall"]),
                    "ap50": min(scores["ap50"], previous["ap50"]),
                }
        return lowest

    @property
    def has_scores(self) -> bool:
        return any(record["ap50"] is not None for record in self.records)

    @property
    def summary(self) -> str:
        """One sentence, on recall."""
        if not self.has_scores:
            return "The images have no labeled objects, so nothing was scored."
        clauses: list[str] = []
        for recall, condition in (
            (self.clean_scores.recall, "in clean images"),
            (self.worst_scores.recall, "under the worst attack that was run"),
        ):
            if recall is not None:
                unit = "%" if clauses else "% of the objects"
                clauses.append(f"{format_percent(recall)}{unit} {condition}")
        if not clauses:
            return "The results do not include recall."
        return f"The detector finds {', and '.join(clauses)}."

    @property
    def worst_attack_sentence(self) -> str:
        """Name the attack behind each of `worst_scores`. There must be an attacked record."""
        by_recall = self.attacked_records[0]
        by_ap50 = min(self.attacked_records, key=lambda record: _fill_score(record["ap50"]))
        recall_text, ap50_text = _describe(by_recall).text, _describe(by_ap50).text
        if recall_text == ap50_text:
            return f"Worst attack: {recall_text}."
        return f"Worst attack for recall: {recall_text}. For AP50: {ap50_text}."

    @property
    def example_attack_text(self) -> str:
        return _describe(self.example_record).text

    @property
    def gate(self) -> GateResult | None:
        """The gate's results in all records as one, with the strictest thresholds."""
        records = [*self.records, *filter(None, [self.certificate])]
        gates = [record["gate"] for record in records if "gate" in record]
        if not gates:
            return None
        failures = (
            f"With {_describe(record).text}: {'; '.join(record['gate']['failures'])}."
            for record in records
            if "gate" in record and record["gate"]["failures"]
        )
        return {
            "passed": all(gate["passed"] for gate in gates),
            "failures": list(dict.fromkeys(failures)),
            "min_recall": _find_highest(gate["min_recall"] for gate in gates),
            "min_ap50": _find_highest(gate["min_ap50"] for gate in gates),
        }

    @property
    def gate_requirement(self) -> str:
        """Such as `recall of at least 50.0%`, or the empty string."""
        if not (gate := self.gate):
            return ""
        thresholds = {"recall": gate["min_recall"], "AP50": gate["min_ap50"]}
        return " and ".join(
            f"{name} of at least {format_percent(threshold)}%"
            for name, threshold in thresholds.items()
            if threshold is not None
        )

    @cached_property
    def caveats(self) -> list[Caveat]:
        """The reasons why `worst_scores` may be too high, the severe ones first."""
        if not self.attacked_records:
            return []
        return sorted(self._generate_caveats(), key=lambda caveat: not caveat.is_severe)

    @property
    def has_severe_caveat(self) -> bool:
        return any(caveat.is_severe for caveat in self.caveats)

    @property
    def bound_label(self) -> str:
        if not self.attacked_records:
            return "No attack was run"
        return "Weak upper bound" if self.has_severe_caveat else "Upper bound"

    def _generate_caveats(self) -> Iterator[Caveat]:
        records = self.attacked_records
        strongest_category = max(_describe(record).category for record in records)
        audits = [record["audit"] for record in records if "audit" in record]
        if any("surrogate" in record for record in records):
            text = (
                "The detector is a black box: no attack had its true gradients. An attacker who "
                "has the model may do much more damage."
            )
            yield Caveat(text, is_severe=True)
        adaptive = [d for d in map(_describe, records) if d.category >= AttackCategory.ADAPTIVE]
        if adaptive and all(description.is_faint for description in adaptive):
            text = (
                "Only faint patches were optimized against this model. Patches that may take any "
                "color are much stronger."
            )
            yield Caveat(text, is_severe=True)
        if strongest_category == AttackCategory.CONTROL:
            text = "Only noise or black patches were tried. No real attack was run."
            yield Caveat(text, is_severe=True)
        elif strongest_category == AttackCategory.INDIRECT:
            text = (
                "No attack was optimized for each image with the gradients of this detector and "
                "defense. Such attacks are usually much stronger."
            )
            yield Caveat(text, is_severe=True)
        elif not audits:
            yield from self._generate_single_attack_caveats()
        statuses = [get_check_status(check) for audit in audits for check in audit["checks"]]
        if failed_count := statuses.count("failed"):
            text = (
                f"The audit failed {failed_count} of its own checks, a sign that its attacks did "
                "not reach full strength. The scores are probably too high."
            )
            yield Caveat(text, is_severe=True)
        if audits and all(audit["quick"] for audit in audits):
            steps = max(audit["steps"] for audit in audits)
            text = (
                f"The audit was a quick one, with at most {steps} steps per image. A longer one "
                "may give lower scores."
            )
            yield Caveat(text, is_severe=False)

    def _generate_single_attack_caveats(self) -> Iterator[Caveat]:
        """Look for signs of masked gradients, in place of an audit's checks."""
        text = "Only single attacks were run. An audit tries many, and may give lower scores."
        yield Caveat(text, is_severe=False)
        records = self.attacked_records
        optimized = [r for r in records if _describe(r).category > AttackCategory.CONTROL]
        strongest = min(optimized, key=lambda record: _fill_score(record["ap50"]))
        ap50, stalled_count = _fill_score(strongest["ap50"]), strongest.get("stalled", 0)
        if ap50 <= _NEGLIGIBLE_AP50:
            return
        if stalled_count > MAX_RARE_STALL_FRACTION * strongest["images"]:
            text = (
                f"The strongest optimized attack made no progress on {stalled_count} of the "
                f"{strongest['images']} images, so it may have failed to find a weakness."
            )
            yield Caveat(text, is_severe=True)
        if self.clean_scores.ap50 is not None and self.clean_scores.ap50 <= ap50:
            text = "No optimized attack lowered AP50 at all, so the attacks may be too weak."
            yield Caveat(text, is_severe=True)
        elif any(_describe(r) == NOISE_ATTACK and _fill_score(r["ap50"]) <= ap50 for r in records):
            text = "No optimized attack lowered AP50 more than random noise did."
            yield Caveat(text, is_severe=True)


def get_check_status(check: AuditCheck) -> str:
    """Return "passed", "failed" or "not applicable". A stored check may have only `passed`."""
    return check.get("status", "passed") if check["passed"] else "failed"


def _describe(record: DefenseRecord) -> AttackDescription:
    return describe_attack(record["attack"], record.get("defense"))


def _fill_score(score: float | None) -> float:
    """Rank a missing score as the best."""
    return 1.0 if score is None else score


def _find_lowest(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value is not None), default=None)


def _find_highest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
