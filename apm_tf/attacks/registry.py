"""The values of `--attack`."""

from dataclasses import replace
from typing import Any

from advdet.adapters.loading import import_adapter, is_adapter_reference
from advdet.config.options import NamedObject, Source
from advdet.errors import UserError
from apm_tf.attacks import static_patch
from apm_tf.attacks.adapters import AttackAdapter
from apm_tf.attacks.arguments import AttackArguments
from apm_tf.attacks.base import AttackSpec
from apm_tf.attacks.certify import Certification
from apm_tf.attacks.iterative_attack import PgdAttack, RandomSearchAttack
from apm_tf.attacks.worst_case import AuditSpec

ATTACK_TYPES: dict[str, type[AttackSpec]] = {
    "clean": static_patch.NoAttack,
    "noise": static_patch.NoisePatch,
    "oracle": static_patch.BlackPatch,
    "pgd": PgdAttack,
    "search": RandomSearchAttack,
    "universal": static_patch.UniversalPatch,
    "patch": static_patch.FilePatch,
    "print": static_patch.PrintedPatch,
    "worst": AuditSpec,
    "certify": Certification,
}


def is_custom_attack(source: Source[Any]) -> bool:
    if isinstance(source, NamedObject):
        return True
    is_built_in = AttackArguments(source).type_name in ATTACK_TYPES
    return not is_built_in and is_adapter_reference(source.strip().partition("@")[0])


def load_attack(source: Source[Any]) -> AttackSpec:
    """Parse a built-in attack, or import a custom one.

    Args:
        source: What `--attack` takes, or an `AttackAdapter`.

    Raises:
        UserError: The attack is unknown, or an argument is invalid.
    """
    if isinstance(source, NamedObject):
        if not isinstance(source.value, AttackAdapter):
            raise UserError(
                f"attack is a {type(source.value).__name__}; wrap it in an AttackLoss or a "
                "CustomAttack (see docs/extending.md)."
            )
        return source.value.build_attack(source.label)
    arguments = AttackArguments(source)
    if is_custom_attack(source):
        reference, marker, attack_source = source.strip().partition("@")
        adapter = import_adapter(reference, AttackAdapter)
        attack = adapter.build_attack(f"{adapter.name or reference}{marker}{attack_source}")
        return replace(attack, source=arguments.take_source() or attack.source)
    if not (attack_type := ATTACK_TYPES.get(arguments.type_name)):
        expected = ", ".join(attack_type.syntax for attack_type in ATTACK_TYPES.values())
        raise UserError(f"The attack '{source}' is unknown; use {expected} or FILE.py:NAME.")
    spec = attack_type.parse(arguments)
    arguments.check_exhausted()
    return spec


def parse_attack_as[T: AttackSpec](text: str, attack_class: type[T]) -> T:
    """Parse an attack of a known class, such as one that the library itself names."""
    if not isinstance(spec := load_attack(text), attack_class):
        raise TypeError(f"'{text}' is a {type(spec).__name__}, not a {attack_class.__name__}.")
    return spec
