"""The entry `certify` of `--attacks`, which runs no attack."""

from typing import Self

from apm_tf.attacks.arguments import AttackArguments
from apm_tf.attacks.static_patch import NoAttack


class Certification(NoAttack):
    """Scores the clean images, and bounds what any attack can do to them."""

    syntax = "certify"

    @classmethod
    def parse(cls, arguments: AttackArguments) -> Self:
        return cls(name=cls.syntax)
