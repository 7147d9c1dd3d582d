import math
from types import SimpleNamespace

import numpy as np
import pytest

from advdet.attacks.pgd import StepSizeSchedule
from advdet.evaluation.worst_case import ScoredAttackResult
from apm_tf.audit.attack_run import AttackRun


def run_segments(scores, losses):
    """Return a run after a segment of 10 steps for each score, and the segments' schedules."""
    schedules, outcomes = [], zip(scores, losses, strict=True)

    def build_result(score):
        return ScoredAttackResult(None, np.array([score]), None, None)

    def run_segment(schedule):
        schedules.append(schedule)
        score, loss = next(outcomes)
        return build_result(score), loss

    attack = SimpleNamespace(schedule=StepSizeSchedule(30, 0.2, 0.02, 0.5))
    run = AttackRun(attack, run_segment, build_result(1.0), 40)
    for _ in scores:
        run.run_segment(10, 40 - run.steps)
    return run, schedules


def test_segments_follow_one_cosine_schedule():
    _, schedules = run_segments([1] * 4, [4, 3, 2, 1])
    expected = [0.02 + 0.18 * math.cos(math.pi * index / 8) ** 2 for index in range(5)]
    assert [s.initial_step_size for s in schedules] == pytest.approx(expected[:-1])
    assert [s.final_step_size for s in schedules] == pytest.approx(expected[1:])


def test_stalled_segment_halves_step_size():
    _, schedules = run_segments([1] * 3, [4] * 3)
    assert schedules[2].initial_step_size == pytest.approx(schedules[1].final_step_size / 2)


@pytest.mark.parametrize(
    ("scores", "losses", "expected"),
    [
        ([1, 1, 1, 1], [4, 4, 4, 4], True),
        ([1, 1, 1, 1], [4, 4, 3, 3], False),
        ([1, 1, 0.5, 0.5], [4, 4, 4, 4], False),
    ],
)
def test_run_converges_after_three_segments_without_gain(scores, losses, expected):
    assert run_segments(scores, losses)[0].has_converged == expected


def test_run_keeps_lowest_score():
    assert run_segments([0.9, 0.3, 0.8], [3, 2, 1])[0].score == 0.3


def test_gain_rate_covers_last_two_segments():
    assert run_segments([0.5, 0.4, 0.2], [3, 2, 1])[0].gain_rate == pytest.approx(0.3 / 20)
