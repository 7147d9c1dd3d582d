"""The auditor's attacks, after Carlini et al. (2019). Each can be run alone, by its text."""

import zlib
from typing import NamedTuple

from apm_tf.attacks.image_ops import MAX_EPSILON
from apm_tf.attacks.iterative_attack import IterativeAttack
from apm_tf.attacks.registry import parse_attack_as

ALGORITHM_VERSION = 2  # of the step allocation and the scoring, which a resumed audit must share

# `goal=both` hides objects as well as `hide` does, and its false positives lower AP further.
_PGD, _TRANSFER, _SEARCH = "pgd:goal=both", "pgd:goal=both@none", "search"
# In the order in which they are tried. Neighbors differ in kind, since similar ones fail together.
_AGAINST_DEFENSE = (
    "pgd:start=photo:step=0.04:blur=1:open=3:goal=both:backward=absent",
    "pgd:start=picture:step=0.01:blur=0.7:warp=60:open=6:goal=both:backward=absent",
    "pgd:start=photo:step=0.04:blur=1:open=3:backward=absent",
    "pgd:start=picture:step=0.03:open=1:goal=both",
    "pgd:open=3:restart=6",
    "pgd:start=picture:step=0.015:blur=0.8:open=8:backward=absent",
    "pgd:backward=straight:restart=2",
    "pgd:start=grey:step=0.03:open=3",
    "pgd:start=picture:step=0.01:blur=1:warp=60:open=3:backward=absent",
    "pgd:open=0.3:backward=bypass:restart=5",
    "pgd:start=photo:step=0.06:open=3:backward=absent",
    "pgd:backward=straight:erase=3:restart=4",
    "pgd:restart=1",
    "pgd:start=picture:step=0.06:open=3:tv=0.001:backward=absent",
    "pgd:open=30:tv=0.003:restart=7",
    "pgd:backward=constant:restart=3",
    "pgd:start=photo:step=0.03:open=1:tv=0.001",
    "pgd:open=2:backward=absent:restart=8",
    "pgd:start=grey:step=0.06:open=1:tv=0.003",
    "pgd:start=universal:step=0.06:open=1",
)
# A step on two random views takes a tenth of the time of one on all.
_PGD_ON_VIEWS = "pgd:goal=both:views=2"
_AGAINST_VIEWS = (
    "pgd:suppress=1:views=2:step=0.1:momentum=0.8",
    "pgd:confirm=1:views=2:momentum=0.9",
    "pgd:covering=1:views=2",
    "pgd:suppress=1:views=0:step=0.1",
    "pgd:goal=invent:views=2",
    "pgd:start=picture:goal=both:confirm=1:views=4",
    _PGD,
    "pgd:suppress=1:confirm=1:views=2:start=picture:step=0.05:momentum=0.8",
    "pgd:restart=1:views=2",
)
_AGAINST_UNDEFENDED = (
    "pgd:restart=1",
    "pgd:start=picture:goal=both",
    "pgd:start=grey:step=0.1:tv=0.003",
    "pgd:start=photo",
    "pgd:start=universal",
)


class Portfolio(NamedTuple):
    """The checks compare the first three attacks, so those run on every image."""

    pgd: IterativeAttack
    search: IterativeAttack
    transfer: IterativeAttack | None  # made for the undefended detector; None without a defense
    optional_attacks: list[IterativeAttack]
    # A step of these passes through every view, so they continue only with the lowest score.
    costly_attacks: tuple[IterativeAttack, ...] = ()

    @property
    def mandatory_attacks(self) -> list[IterativeAttack]:
        return [attack for attack in (self.pgd, self.search, self.transfer) if attack]

    @property
    def attacks(self) -> list[IterativeAttack]:
        return self.mandatory_attacks + self.optional_attacks


def compute_portfolio_fingerprint() -> str:
    """Hash the attacks, so that an audit never resumes with others."""
    view_texts = _PGD_ON_VIEWS, _AGAINST_VIEWS
    texts = _PGD, _TRANSFER, _SEARCH, _AGAINST_DEFENSE, view_texts, _AGAINST_UNDEFENDED
    return f"{zlib.crc32(repr((ALGORITHM_VERSION, texts)).encode()):08x}"


def build_portfolio(
    has_defense: bool, epsilon: int = MAX_EPSILON, *, has_views: bool = False
) -> Portfolio:
    """Return the attacks, each within `epsilon` 8-bit levels of the clean image.

    `has_views` selects those against a certifiable defense, if its detector has gradients.
    """

    def parse_attack(text: str) -> IterativeAttack:
        if epsilon < MAX_EPSILON:
            options, marker, source = text.partition("@")
            text = f"{options}:epsilon={epsilon}{marker}{source}"
        return parse_attack_as(text, IterativeAttack)

    texts = _AGAINST_DEFENSE if has_defense else _AGAINST_UNDEFENDED
    return Portfolio(
        parse_attack(_PGD_ON_VIEWS if has_views else _PGD),
        parse_attack(_SEARCH),
        parse_attack(_TRANSFER) if has_defense or has_views else None,
        list(map(parse_attack, _AGAINST_VIEWS if has_views else texts)),
        tuple(map(parse_attack, (_SEARCH, _PGD))) if has_views else (),
    )
