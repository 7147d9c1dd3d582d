"""The allocation policy, on attacks whose score and loss are given functions of their steps."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advdet.attacks.pgd import StepSizeSchedule
from advdet.evaluation.matching import MatchResult
from advdet.evaluation.worst_case import ScoredAttackResult
from apm_tf.audit.attack_run import MAX_STALLED_SEGMENTS, AttackRun
from apm_tf.audit.portfolio import Portfolio
from apm_tf.audit.scoring import MatchedImages
from apm_tf.audit.step_allocation import allocate_steps, list_checkpoints


def build_result(score):
    matches = MatchResult(np.array([[abs(score)]]), None)
    return ScoredAttackResult(None, np.array([score]), None, MatchedImages(None, matches))


def start_run(attack, budget):
    """`attack.curve` maps the steps so far to the score, which is also the loss."""

    def run_segment(schedule):
        score = attack.curve(run.steps + schedule.steps)
        return build_result(score), score

    run = AttackRun(attack, run_segment, build_result(1.0), budget)
    return run


def stay_constant(steps):
    return 1.0


def allocate(budget, pgd, *optional_curves, are_costly=False):
    """Return each attack's steps, in the order of pgd, search and `optional_curves`."""
    schedule = StepSizeSchedule(0, 0.2, 0.02)
    pgd, search, *optional = attacks = [
        SimpleNamespace(curve=curve, schedule=schedule, index=index)
        for index, curve in enumerate((pgd, stay_constant, *optional_curves))
    ]
    portfolio = Portfolio(pgd, search, None, optional, tuple(optional) if are_costly else ())
    result = allocate_steps(portfolio, lambda attack: start_run(attack, budget), budget)
    steps = {run.attack.index: run.steps for run in result.runs}
    return [steps.get(index, 0) for index in range(len(attacks))], result.worst_by_checkpoint


@given(st.integers(50, 5000))
def test_allocation_spends_exactly_the_budget_while_an_attack_gains(budget):
    steps, _ = allocate(budget, lambda n: 1 - 0.9 * n / budget)
    assert sum(steps) == budget


def test_allocation_stops_when_no_true_positive_is_left():
    assert allocate(200, lambda n: 1 - n / 30, stay_constant)[0] == [30, 10, 0]


def test_allocation_stops_when_negligible_true_positives_no_longer_change():
    assert allocate(200, lambda n: max(1 - n / 15, -0.02), stay_constant)[0] == [40, 10, 0]


def test_allocation_runs_mandatory_attacks_on_broken_image():
    assert allocate(200, lambda n: 0, stay_constant)[0] == [10, 10, 0]


def test_allocation_stops_when_every_attack_has_converged():
    steps, _ = allocate(200, stay_constant, stay_constant)
    assert sum(steps) < 200
    assert min(steps) >= 10 * MAX_STALLED_SEGMENTS


def test_costly_attack_continues_only_while_it_has_the_lowest_score():
    def allocate_costly(pgd):
        return allocate(200, pgd, lambda n: 1 - n / 500, are_costly=True)[0][2]

    assert allocate_costly(lambda n: 0.9) == 10
    assert allocate_costly(stay_constant) >= 130


def test_allocation_gives_most_steps_to_gaining_attack():
    steps, _ = allocate(200, stay_constant, lambda n: 1 - n / 500, *[stay_constant] * 20)
    assert steps[2] >= 130
    assert sum(steps) == 200


def test_allocation_leaves_attack_that_plateaus():
    steps, _ = allocate(200, lambda n: 0.3, lambda n: 1 - n / 100)
    assert steps[0] <= 30
    assert steps[2] == 100


def test_checkpoints_hold_worst_result_within_their_steps():
    _, worst = allocate(200, lambda n: 1 - n / 150)
    assert list(worst) == list_checkpoints(200) == [50, 100, 200]
    scores = [result.detection_scores[0] for result in worst.values()]
    assert scores == pytest.approx([1 - 40 / 150, 1 - 90 / 150, 0])
