"""One attack on one image, which runs in segments and is scored after each."""

import math
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from advdet.attacks.pgd import StepSizeSchedule
from advdet.data.batching import ImageBatch
from advdet.evaluation.worst_case import select_worst
from advdet.utils.stateless_random import fold_in
from apm_tf.attacks.initialization import initialize_patches
from apm_tf.attacks.iterative_attack import IterativeAttack
from apm_tf.attacks.patch_optimizer import MIN_STEP_SIZE
from apm_tf.attacks.victim import VictimModel
from apm_tf.audit.runners import SequentialRunner
from apm_tf.audit.scoring import ScoredImage

# A gain counts if its rate would give this much over the whole budget, so a larger budget also
# pursues slower gains.
MIN_LOSS_GAIN = 1.0  # in nats
MIN_SCORE_GAIN = 0.2  # of `estimate_ap_contribution`
MAX_STALLED_SEGMENTS = 3  # consecutive segments with neither gain, after which a run has converged
STALL_DECAY = 0.5  # multiplies the step size after each such segment
RATE_WINDOW = 2  # the segments over which the gain rate is measured


# Runs the steps of a schedule from where the last call ended. Returns the result and its loss.
type SegmentFn = Callable[[StepSizeSchedule], tuple[ScoredImage, float]]


def build_segment_fn(
    attack: IterativeAttack, victim: VictimModel, runner: SequentialRunner, batch: ImageBatch
) -> SegmentFn:
    """Start `attack` on a batch of one. Each call continues from the iterate with the lowest loss.

    Args:
        attack: Its schedule is ignored.
        victim: What the attack is optimized against.
        runner: Runs the steps, and scores each result on the audited model.
        batch: The clean image.
    """
    request = attack.build_request(victim, batch)
    initial_images = initialize_patches(attack.initialization, victim, request)
    state: tf.Tensor | None = None

    def run_segment(schedule: StepSizeSchedule) -> tuple[ScoredImage, float]:
        nonlocal request, state
        segment = replace(attack, schedule=schedule)
        result = runner.optimize(segment, victim, request, initial_images, state)
        random_keys = fold_in(request.batch.random_keys, 1)  # a random search needs new squares
        request = request._replace(batch=request.batch._replace(random_keys=random_keys))
        state = result.state
        return runner.score_image(attack.name, result.parameters, batch), float(result.loss[0])

    return run_segment


class AttackRun:
    """An attack's progress on one image, and its position in its step-size schedule.

    Args:
        attack: Gives the step sizes. Its step count is ignored.
        segment_fn: From `build_segment_fn`.
        clean: The result without a patch.
        step_budget: Of the image, over all attacks.

    Attributes:
        worst: The lowest-scoring result of any segment, or `clean` before the first.
        steps: The steps so far.
    """

    def __init__(
        self, attack: IterativeAttack, segment_fn: SegmentFn, clean: ScoredImage, step_budget: int
    ) -> None:
        self.attack, self.worst, self.steps = attack, clean, 0
        self._segment_fn, self._step_budget = segment_fn, step_budget
        self._history = [(0, self.score)]  # the steps and the lowest score, after each segment
        self._loss, self._step_scale, self._stalled_count = math.inf, 1.0, 0

    @property
    def score(self) -> float:
        return float(self.worst.detection_scores[0])

    @property
    def gain_rate(self) -> float:
        """The recent decrease of `score` per step."""
        steps, score = self._history[-1 - RATE_WINDOW :][0]
        return max(score - self.score, 0) / max(self.steps - steps, 1)

    @property
    def has_converged(self) -> bool:
        return self._stalled_count >= MAX_STALLED_SEGMENTS

    def run_segment(self, steps: int, remaining_steps: int) -> None:
        """Continue the attack.

        Args:
            steps: Of this segment.
            remaining_steps: Of the image's budget, including `steps`. The step size decays as if
                this run got them all.
        """
        result, loss = self._segment_fn(self._build_schedule(steps, remaining_steps))
        previous_loss, previous_score = self._loss, self.score
        self._loss, self.worst = loss, select_worst([self.worst, result]) if self.steps else result
        gain = max(
            (previous_loss - loss) / MIN_LOSS_GAIN, (previous_score - self.score) / MIN_SCORE_GAIN
        )
        if gain >= steps / self._step_budget:
            self._stalled_count = 0
        else:
            self._stalled_count += 1
            self._step_scale *= STALL_DECAY
        self.steps += steps
        self._history.append((self.steps, self.score))

    def _build_schedule(self, steps: int, remaining_steps: int) -> StepSizeSchedule:
        """Return this segment's part of the attack's cosine schedule."""
        _, initial_size, final_size, momentum = self.attack.schedule

        def compute_step_size(step: int) -> float:
            weight = (1 + math.cos(math.pi * step / (self.steps + remaining_steps))) / 2
            step_size = final_size + (initial_size - final_size) * weight
            return max(self._step_scale * step_size, MIN_STEP_SIZE)

        first_size, last_size = map(compute_step_size, (self.steps, self.steps + steps))
        return StepSizeSchedule(steps, first_size, last_size, momentum)
