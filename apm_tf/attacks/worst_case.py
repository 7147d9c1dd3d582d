"""The entry `worst` of `--attacks`, which `apm_tf.audit` runs."""

from dataclasses import dataclass
from typing import Self

from apm_tf.attacks.arguments import AttackArguments
from apm_tf.attacks.base import AttackSpec
from apm_tf.attacks.image_ops import MAX_EPSILON

DEFAULT_STEPS = 200
MIN_STEPS = 50  # the mandatory attacks take 15 of them


@dataclass(frozen=True, kw_only=True)
class AuditSpec(AttackSpec):
    """The settings of an audit.

    Attributes:
        steps: Each image's budget, over all the attacks.
        epsilon: The L-infinity bound on the change from the clean image, in 8-bit levels.
    """

    syntax = "worst:STEPS"

    steps: int
    epsilon: int = MAX_EPSILON

    @classmethod
    def parse(cls, arguments: AttackArguments) -> Self:
        steps = arguments.take_steps(DEFAULT_STEPS, MIN_STEPS)
        epsilon = arguments.take_integer("epsilon", MAX_EPSILON, 1, MAX_EPSILON)
        return cls(name=arguments.text, steps=steps, epsilon=epsilon)

    @property
    def needs_gradient(self) -> bool:
        return True
