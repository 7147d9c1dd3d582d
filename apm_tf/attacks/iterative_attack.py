"""Attacks that optimize each image's patches: PGD, and random search."""

from dataclasses import dataclass, field, replace
from typing import Self

import tensorflow as tf

from advdet.attacks.pgd import StepSizeSchedule
from advdet.certification.views import MAX_VIEW_COUNT
from advdet.detectors.base import list_class_indices
from advdet.errors import UserError
from apm_tf.attacks.arguments import AttackArguments
from apm_tf.attacks.base import PatchAttack, PatchedImages, PatchRequest
from apm_tf.attacks.goals import GOAL_WEIGHTS, AttackGoal
from apm_tf.attacks.image_ops import MAX_EPSILON
from apm_tf.attacks.initialization import INITIALIZATIONS, initialize_patches
from apm_tf.attacks.losses import CustomLossFn, LossWeights
from apm_tf.attacks.patch_optimizer import (
    DEFAULT_MOMENTUM,
    DEFAULT_STEP_SIZE,
    MIN_STEP_SIZE,
    OptimizedPatches,
    PatchOptimizer,
    SmoothnessConstraint,
    build_schedule,
)
from apm_tf.attacks.victim import VictimModel
from apm_tf.attacks.view_losses import ViewLossWeights
from apm_tf.defenses.base import GradientMode

DEFAULT_STEPS = 30
_VIEW_LOSS_NAMES = ViewLossWeights._fields
_FLOAT, _INTEGER = tf.TensorSpec([]), tf.TensorSpec([], tf.int32)


@dataclass(frozen=True, kw_only=True)
class IterativeAttack(PatchAttack):
    """docs/attacks.md describes the options.

    Attributes:
        initialization: One of `INITIALIZATIONS`.
        bypass_defense: The detector sees the patch unmasked while it is optimized.
        epsilon: The L-infinity bound on the change from the clean image, in 8-bit levels.
        custom_loss: Replaces the goal's loss.
        view_count: Each step uses that many random views of the defense. `None` uses all.
    """

    schedule: StepSizeSchedule
    initialization: str = "noise"
    weights: LossWeights = field(default_factory=LossWeights)
    bypass_defense: bool = False
    smoothness: SmoothnessConstraint = field(default_factory=SmoothnessConstraint)
    epsilon: int = MAX_EPSILON
    custom_loss: CustomLossFn | None = None
    view_count: int | None = None

    @classmethod
    def parse(cls, arguments: AttackArguments) -> Self:
        steps = arguments.take_steps(DEFAULT_STEPS)
        epsilon = arguments.take_integer("epsilon", MAX_EPSILON, 1, MAX_EPSILON)
        # The default step is the same fraction of the range that epsilon leaves to a pixel.
        default_step_size = DEFAULT_STEP_SIZE * min(2 * epsilon / MAX_EPSILON, 1)
        step_size = arguments.take_number("step", default_step_size, MIN_STEP_SIZE, 1)
        momentum = arguments.take_number("momentum", DEFAULT_MOMENTUM, maximum=1)
        schedule = build_schedule(steps, step_size, momentum)
        final_size = arguments.take_number("last_step", schedule.final_step_size, MIN_STEP_SIZE, 1)
        goal = _parse_goal(arguments)
        hide, invent, relabel = GOAL_WEIGHTS[goal.kind]
        modes = {mode.name.lower(): mode for mode in GradientMode} | {"absent": GradientMode.TRUE}
        mode = arguments.take_choice("backward", list(modes))
        open_, erase, tv = (arguments.take_number(name, 0) for name in ("open", "erase", "tv"))
        view_weights = [arguments.take_number(name, 0) for name in _VIEW_LOSS_NAMES]
        covering, suppress, _ = view_weights
        if covering or suppress:
            hide = 0.0  # each is another way to hide
        return cls(
            name=arguments.text,
            source=arguments.take_source(),
            goal=goal,
            schedule=schedule._replace(final_step_size=final_size),
            weights=LossWeights(
                hide, invent, open_, erase, tv, int(modes[mode]), relabel, *view_weights
            ),
            bypass_defense=mode == "absent",
            epsilon=epsilon,
            initialization=arguments.take_choice("start", INITIALIZATIONS),
            restart=int(arguments.take_number("restart", 0)),
        )

    @property
    def method(self) -> str:
        """The `PatchOptimizer.method`."""
        return self.smoothness.method

    @property
    def has_direct_gradient(self) -> bool:
        """Whether it follows the gradient of the scored model's own predictions."""
        return not (self.method == "search" or self.bypass_defense or self.source)

    def replace_steps(self, steps: int) -> Self:
        return replace(self, schedule=self.schedule._replace(steps=steps))

    def generate(self, victim: VictimModel, request: PatchRequest) -> PatchedImages:
        initial_images = initialize_patches(self.initialization, victim, request)
        result = self.optimize(victim, request, initial_images)
        return PatchedImages(result.parameters, request.patch_mask, result.stalled)

    def optimize(
        self,
        victim: VictimModel,
        request: PatchRequest,
        initial_images: tf.Tensor,
        state: tf.Tensor | None = None,
    ) -> OptimizedPatches:
        """Run the steps from `initial_images` [B, H, W, 3], or from an earlier result's `state`."""
        optimizer = self.build_optimizer(victim)
        has_view_loss = any(getattr(self.weights, name) for name in _VIEW_LOSS_NAMES)
        if (has_view_loss or self.view_count is not None) and not optimizer.model.is_certifiable:
            raise UserError(
                f"'{self.name}': {', '.join(_VIEW_LOSS_NAMES)} and views need the gradients of a "
                "defense with views, such as certified."
            )
        state = optimizer.create_state(initial_images) if state is None else state
        target_classes = self.list_target_classes(victim)
        trace_key = self.method, optimizer.model.bypass_defense, self.view_count
        optimize = victim.get_compiled(
            (*trace_key, bool(target_classes), self.custom_loss),
            optimizer.__call__,
            victim.batch_signature,
            tf.TensorSpec([None, *victim.model.image_size, 1], tf.bool),
            victim.batch_signature.images,
            StepSizeSchedule(_INTEGER, _FLOAT, _FLOAT, _FLOAT),
            LossWeights(_FLOAT, _FLOAT, _FLOAT, _FLOAT, _FLOAT, _INTEGER, *[_FLOAT] * 4),
            SmoothnessConstraint(_FLOAT, _FLOAT),
            _FLOAT,
            tf.TensorSpec([None, *state.shape[1:]]),
            *[tf.TensorSpec([None], tf.int32)] * bool(target_classes),
        )
        return optimize(
            request.batch,
            request.patch_mask,
            initial_images,
            self.schedule,
            self.weights,
            self.smoothness,
            float(self.epsilon),
            state,
            *([tf.constant(target_classes)] if target_classes else []),
        )

    def build_optimizer(self, victim: VictimModel) -> PatchOptimizer:
        model = victim.model if self.method == "search" else victim.differentiable_model
        model = replace(model, bypass_defense=self.bypass_defense and model.defense is not None)
        return PatchOptimizer(
            model,
            victim.expected_span,
            keep_best=not self.view_count,  # losses on different views are not comparable
            method=self.method,
            custom_loss=self.custom_loss,
            view_count=self.view_count,
        )

    def list_target_classes(self, victim: VictimModel) -> tuple[int, ...]:
        """Return the classes that the loss reads, besides those of the objects."""
        if self.custom_loss:
            return list_class_indices(victim.model)
        return self.goal.resolve_classes(victim.model.class_names).target_classes


class PgdAttack(IterativeAttack):
    syntax = "pgd:STEPS"

    @classmethod
    def parse(cls, arguments: AttackArguments) -> Self:
        attack = super().parse(arguments)
        blur = arguments.take_number("blur", 0, maximum=100)
        warp = arguments.take_number("warp", 0, maximum=1000)
        view_count = arguments.take_integer("views", -1, 0, MAX_VIEW_COUNT)
        return replace(
            attack,
            smoothness=SmoothnessConstraint(blur, warp),
            view_count=None if view_count < 0 else view_count,
        )

    @property
    def needs_gradient(self) -> bool:
        return True


class RandomSearchAttack(IterativeAttack):
    syntax = "search:STEPS"

    @property
    def method(self) -> str:
        return "search"

    @property
    def needs_gradient(self) -> bool:
        return self.initialization == "universal"


def _parse_goal(arguments: AttackArguments) -> AttackGoal:
    kind = arguments.take_choice("goal", list(GOAL_WEIGHTS))
    texts = arguments.take_text("classes"), arguments.take_text("to")
    if "" in texts:
        raise arguments.build_error("classes and to need names, joined by +")
    classes, to = (tuple(filter(None, (text or "").split("+"))) for text in texts)
    if to and kind != "relabel":
        raise arguments.build_error("to needs goal=relabel")
    return AttackGoal(kind, classes, to)
