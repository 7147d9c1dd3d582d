"""Shares one image's step budget among the portfolio's attacks, by their recent gains."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from advdet.evaluation.worst_case import select_worst
from apm_tf.attacks.iterative_attack import IterativeAttack
from apm_tf.audit.attack_run import MIN_SCORE_GAIN, AttackRun
from apm_tf.audit.portfolio import Portfolio
from apm_tf.audit.scoring import ScoredImage, has_true_positive

# While an attack is gaining, the first segments of new ones may take this much of the budget.
EXPLORATION_FRACTION = 0.35
CHECKPOINT_FRACTIONS = (0.25, 0.5, 1)  # of the budget, for the curve of AP against steps


def compute_segment_steps(step_budget: int) -> int:
    """Return the steps between two decisions. A larger budget has longer segments, and more."""
    return round(math.sqrt(step_budget / 2))


def list_checkpoints(step_budget: int) -> list[int]:
    return [round(fraction * step_budget) for fraction in CHECKPOINT_FRACTIONS]


class AllocationResult(NamedTuple):
    runs: list[AttackRun]  # the attacks that were started
    worst_by_checkpoint: dict[int, ScoredImage]  # the worst result within so many steps


def allocate_steps(
    portfolio: Portfolio, start_run: Callable[[IterativeAttack], AttackRun], step_budget: int
) -> AllocationResult:
    """Attack one image until it is broken, all attacks converge or the budget ends.

    Args:
        portfolio: Its mandatory attacks get one segment each, whatever the result.
        start_run: Returns an attack's run on the image, before its first step.
        step_budget: The most steps over all attacks.
    """
    segment_steps, min_gain_rate = compute_segment_steps(step_budget), MIN_SCORE_GAIN / step_budget
    runs: list[AttackRun] = []
    pending, spent_steps = portfolio.attacks, 0
    worst_by_checkpoint: dict[int, ScoredImage] = {}
    while (remaining_steps := step_budget - spent_steps) > 0:
        if len(runs) < len(portfolio.mandatory_attacks):
            run = None
        elif any(_is_finished(run, min_gain_rate) for run in runs):
            break
        else:
            may_explore = (len(runs) + 1) * segment_steps <= EXPLORATION_FRACTION * step_budget
            lowest_score = min(run.score for run in runs)
            eligible = [
                r
                for r in runs
                if r.score == lowest_score or r.attack not in portfolio.costly_attacks
            ]
            run = _select_run(eligible, remaining_steps, min_gain_rate, bool(pending), may_explore)
        if run is None:
            if not pending:
                break
            runs.append(run := start_run(pending.pop(0)))
        steps = min(segment_steps, remaining_steps)
        run.run_segment(steps, remaining_steps)
        spent_steps += steps
        worst = select_worst(run.worst for run in runs)
        worst_by_checkpoint |= {c: worst for c in list_checkpoints(step_budget) if spent_steps <= c}
    return AllocationResult(runs, worst_by_checkpoint)


def _is_finished(run: AttackRun, min_gain_rate: float) -> bool:
    """Return whether `run` left no true positive, or only negligible ones and no longer gains."""
    is_negligible = run.score <= 0 and run.gain_rate < min_gain_rate
    return is_negligible or not has_true_positive(run.worst)


def _select_run(
    runs: Sequence[AttackRun],
    remaining_steps: int,
    min_gain_rate: float,
    has_pending: bool,
    may_explore: bool,
) -> AttackRun | None:
    """Return the run to continue, or `None` to start the next attack.

    A run's forecast is its score after all the remaining steps, at its recent gain rate. A score
    of 0 is an image whose true positives no longer matter.
    """

    def forecast_score(run: AttackRun) -> float:
        return run.score - run.gain_rate * remaining_steps

    leader = min((run for run in runs if not run.has_converged), key=forecast_score, default=None)
    if leader is None or not has_pending or forecast_score(leader) <= 0:
        return leader
    expected_gain = min(run.score for run in runs) - forecast_score(leader)
    is_gaining = expected_gain >= min_gain_rate * remaining_steps
    return leader if is_gaining and not may_explore else None
