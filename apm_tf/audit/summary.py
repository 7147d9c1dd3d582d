"""From an audit's log to its record: the attacks, the curves and the checks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from advdet.evaluation.case import CaseResults, Metric
from advdet.evaluation.coco_metrics import compute_ap50, compute_ap50_metrics
from advdet.evaluation.worst_case import VariantRule
from apm_tf.audit.checks import AuditMeasurements, run_checks
from apm_tf.audit.portfolio import Portfolio
from apm_tf.records import AuditedAttack, AuditSummary, DefenseRecord

SMALLER_FACTOR, LARGER_FACTOR = 0.5, 1.25  # of the threat model's patch side
FULL_AUDIT_STEPS = 1000

_GROUPS = ("attacks", "checkpoints", "sizes", "controls", "gradients")
# Other patch sizes and positions are outside the threat model.
VARIANT_RULE = VariantRule(
    compute_ap50, _GROUPS, lambda variant: variant[0] != "sizes" and variant != ("controls", "half")
)


@dataclass(frozen=True)
class AuditMetric(Metric):
    """Adds the record's `audit`, and lowers its `recall` to that of any audited attack.

    Attributes:
        portfolio: The built-in attacks. Custom ones are listed, but take no part in the checks.
        step_budget: Of each image.
        size_sweep_steps: The steps at each other patch size.
    """

    portfolio: Portfolio
    step_budget: int
    size_sweep_steps: int

    def summarize(self, results: CaseResults) -> DefenseRecord:
        log = results.log
        if (per_image_ap50 := compute_ap50(log)) is None:
            return {}
        attacks, by_checkpoint, by_size, controls, by_gradient = (
            {name: ap50 for (g, name), ap50 in results.variant_scores.items() if g == group}
            for group in _GROUPS
        )
        scores_by_factor = {
            factor: compute_ap50_metrics(factor_log)
            for factor, factor_log in {
                0: log.select_variant(("controls", "clean")),
                SMALLER_FACTOR: log.select_variant(("sizes", str(SMALLER_FACTOR))),
                1: results.reported_log,
                LARGER_FACTOR: log.select_variant(("sizes", str(LARGER_FACTOR))),
            }.items()
        }
        recalls = {f: scores["recall"] or 0.0 for f, scores in scores_by_factor.items()}
        recalls[1] = _compute_lowest_recall(results)
        ap50_by_steps = {0: controls["noise"], 1: controls["one_step"]}
        ap50_by_steps |= {int(steps): ap50 for steps, ap50 in by_checkpoint.items()}
        direct, indirect = (
            [attacks[a.name] for a in self.portfolio.attacks if a.has_direct_gradient == is_direct]
            for is_direct in (True, False)
        )
        transfer = self.portfolio.transfer
        measurements = AuditMeasurements(
            object_count=scores_by_factor[0]["objects"],
            clean=controls["clean"],
            noise=controls["noise"],
            one_step=controls["one_step"],
            direct=min(by_gradient["direct"], *direct),
            indirect=min(by_gradient["indirect"], *indirect),
            search=attacks[self.portfolio.search.name],
            transfer=attacks[transfer.name] if transfer else None,
            smaller_patch=by_size[str(SMALLER_FACTOR)],
            larger_patch=by_size[str(LARGER_FACTOR)],
            half_budget=[*by_checkpoint.values()][-2],
            full_budget=[*by_checkpoint.values()][-1],
        )
        listed = self._list_attacks(
            results, attacks | {k: controls[k] for k in ("noise", "oracle")}
        )
        totals = log.sum_values(("broken", "decoys", "false_at_decoys"))
        audit: AuditSummary = {
            "steps": self.step_budget,
            "mean_steps": sum(attack["mean_steps"] for attack in listed),
            "quick": self.step_budget < FULL_AUDIT_STEPS,
            "clean_ap50": controls["clean"],
            "clean_recall": recalls[0],
            "per_picture_ap50": per_image_ap50,
            "attacks": listed,
            "ap50_by_steps": list(ap50_by_steps.items()),
            "ap50_by_size": [(f, s["ap50"] or 0.0) for f, s in scores_by_factor.items() if f],
            "recall_by_size": list(recalls.items()),
            "size_steps": self.size_sweep_steps,
            "controls": controls,
            "checks": run_checks(measurements),
            "broken": totals["broken"],
            "decoys": totals["decoys"],
            "false_at_decoys": totals["false_at_decoys"],
        }
        return {"audit": audit, "recall": recalls[1], "missed_share": 1 - recalls[1]}

    def _list_attacks(
        self, results: CaseResults, ap50s: Mapping[str, float]
    ) -> list[AuditedAttack]:
        """Leave out the built-in attacks that ran on no image."""
        win_counts, step_counts = Counter[str](), Counter[str]()
        for result in results.log:
            win_counts[result["notes"]["winner"]] += 1
            step_counts.update(result["notes"]["steps"])
        return [
            {
                "attack": name,
                "ap50": ap50,
                "wins": win_counts[name],
                "mean_steps": step_counts[name] / win_counts.total(),
            }
            for name, ap50 in ap50s.items()
            if step_counts.get(name) != 0
        ]


def _compute_lowest_recall(results: CaseResults) -> float:
    """The variant with the lowest AP50 need not be the one with the lowest recall."""
    variants = [None, *filter(VARIANT_RULE.is_reportable, results.variant_scores)]
    return min(
        compute_ap50_metrics(results.log.select_variant(variant))["recall"] or 0.0
        for variant in variants
    )
