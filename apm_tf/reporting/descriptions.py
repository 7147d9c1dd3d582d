"""A record's `threat` and `attack` strings as English.

The strings are parsed here, since loading an attack would import TensorFlow and run users' files.
"""

import re
from dataclasses import dataclass
from enum import IntEnum, auto

# The patch size and position that a stored `threat` omits, by kind.
OMITTED_THREAT_OPTIONS = {"per_object": (0.8, "centre"), "per_image": (80 / 416, "random")}

_MAX_EPSILON = "255"
_NUMBER = r"\d+(?:\.\d+)?(?:e[+-]\d\d)?"
_THREAT_PATTERN = re.compile(
    rf"(?P<kind>per_object|per_image)(?::size=(?P<size>{_NUMBER})(?P<px>px)?)?"
    rf"(?::place=(?P<place>centre|random|bottom))?(?::aspect=(?P<aspect>{_NUMBER}))?"
    r"(?::count=(?P<count>\d{1,9}))?"
)
_POSITIONS = {
    "centre": "at the center of",
    "bottom": "at the bottom of",
    "random": "at a random position in",
}
_GOALS = {
    "hide": "hide objects",
    "invent": "add false objects",
    "both": "hide objects and add false ones",
    "relabel": "change the class of objects",
}


@dataclass(frozen=True)
class ThreatDescription:
    """The fields of `apm_tf.threat_model.ThreatModel`, as a record states them."""

    kind: str
    size: float
    in_pixels: bool
    place: str
    aspect: float
    count: int

    @property
    def displayed_size(self) -> float:
        """The patch's side in `size_unit`."""
        return self.size if self.in_pixels else 100 * self.size

    @property
    def size_unit(self) -> str:
        if self.in_pixels:
            return "pixels of the network input"
        parent = "object" if self.kind == "per_object" else "network input"
        return f"% of the {parent}'s shorter side"

    def __str__(self) -> str:
        shape = "square" if self.aspect == 1 else "rectangular"
        patches = f"one {shape} patch" if self.count == 1 else f"{self.count} {shape} patches"
        parent = "object" if self.kind == "per_object" else "image"
        size = f"{round(self.displayed_size, 1):g}{' ' if self.in_pixels else ''}{self.size_unit}"
        subject = "The patch" if self.count == 1 else "Each patch"
        if self.aspect == 1:
            extent = f"{subject}'s side is {size}."
        else:
            extent = (
                f"{subject} is {self.aspect:g} times as high as wide, with the area of a square "
                f"whose side is {size}."
            )
        return f"The attacker puts {patches} {_POSITIONS[self.place]} every {parent}. {extent}"


def parse_threat(text: str) -> ThreatDescription | None:
    """Parse a record's `threat`, or return `None` if this version did not write such a string."""
    if not (match := _THREAT_PATTERN.fullmatch(text)):
        return None
    size, place = OMITTED_THREAT_OPTIONS[match["kind"]]
    return ThreatDescription(
        kind=match["kind"],
        size=float(match["size"] or size),
        in_pixels=bool(match["px"]),
        place=match["place"] or place,
        aspect=float(match["aspect"] or 1),
        count=int(match["count"] or 1),
    )


class AttackCategory(IntEnum):
    """In ascending order of expected strength."""

    CLEAN = auto()
    CONTROL = auto()  # a patch that was not optimized
    INDIRECT = auto()  # optimized, but not on each image with the scored model's gradients
    CUSTOM = auto()  # a user's attack, of unknown strength
    ADAPTIVE = auto()
    AUDIT = auto()


@dataclass(frozen=True)
class AttackDescription:
    category: AttackCategory
    text: str  # a noun phrase
    is_faint: bool = False  # it may change each pixel only a little


NOISE_ATTACK = AttackDescription(AttackCategory.CONTROL, "patches of random noise")

_FIXED_ATTACKS = {
    "clean": AttackDescription(AttackCategory.CLEAN, "no attack"),
    "certify": AttackDescription(AttackCategory.CLEAN, "the certificate"),
    "noise": NOISE_ATTACK,
    "oracle": AttackDescription(AttackCategory.CONTROL, "black patches"),
    "patch": AttackDescription(AttackCategory.INDIRECT, "a fixed patch from a file"),
    "print": AttackDescription(
        AttackCategory.INDIRECT, "a fixed patch from a file, with simulated printing and lighting"
    ),
    "worst": AttackDescription(AttackCategory.AUDIT, "an audit (the strongest of many attacks)"),
}


def describe_attack(attack: str, defense: str | None = None) -> AttackDescription:
    """Describe a record's `attack` on the record's `defense`."""
    body, _, source = attack.strip().partition("@")
    type_name, *parts = body.lower().split(":")
    options = {name: value for name, _, value in (part.partition("=") for part in parts)}
    epsilon = options.get("epsilon", _MAX_EPSILON)
    is_faint = epsilon != _MAX_EPSILON
    bound = f", changing each pixel by at most {epsilon} of 255 levels" if is_faint else ""
    if type_name == "worst" and is_faint:
        return AttackDescription(AttackCategory.AUDIT, _FIXED_ATTACKS["worst"].text + bound, True)
    if type_name in _FIXED_ATTACKS:
        return _FIXED_ATTACKS[type_name]
    if type_name not in ("pgd", "search", "universal"):
        return AttackDescription(AttackCategory.CUSTOM, f"the custom attack {attack}")

    text = "one patch optimized for all images"
    if type_name != "universal":
        goal = _GOALS.get(options.get("goal", "hide"), "mislead the detector")
        text = f"patches optimized for each image to {goal}"
        if classes := options.get("classes"):
            text += f" ({classes.replace('+', ', ')})"
        text += bound
        method = "gradient descent" if type_name == "pgd" else "random search"
        if parts and (steps := parts[0].strip()).isdecimal():
            method = f"{steps} step{'' if steps == '1' else 's'} of {method}"
        text += f", by {method}"
    is_transfer = source not in ("", defense)
    if is_transfer:
        text += " against " + ("the undefended detector" if source == "none" else source)
    is_adaptive = type_name == "pgd" and not is_transfer
    return AttackDescription(
        AttackCategory.ADAPTIVE if is_adaptive else AttackCategory.INDIRECT, text, is_faint
    )
