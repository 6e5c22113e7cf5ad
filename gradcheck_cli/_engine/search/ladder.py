"""The order of a search: every knob's first edit before any knob's second, and then options paired with the rest."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .groups import group_knobs
from .hints import Hints
from .mutations import Dimension, Mutation, Variant, setting
from .optional import optional_knobs
from .options import option_knobs
from .resizing import Size
from .screen import Screen
from .sizes import LARGE, Sizes, size_knob
from .structure import structure_knobs
from .ties import Ties, find_ties
from .values import value_knobs
from .variants import VariantRunner

T = TypeVar("T")

SINGLES_SHARE = 0.7  # of the budget, before pairs get their turn


@dataclass(frozen=True)
class SearchPlan:
    knobs: Sequence[Dimension]
    sizes: Sequence[Size]
    ties: Ties
    fixed_axes: Sequence[str]


def make_plan(bench: VariantRunner, screen: Screen) -> SearchPlan:
    """Sizes come after values: growing an index makes repeats, and the size would get the blame."""
    closed_over = [place for place in bench.example.tensors if place.spots[0].is_in_closure]
    bench.example.leave_out([place for place in closed_over if bench.ignores(setting(place, None))])
    hints, ties = Hints(bench.first), find_ties(bench)
    sizes = Sizes(bench, ties, hints)
    knobs = [
        *option_knobs(bench, ties, hints),
        *optional_knobs(bench, screen),
        *value_knobs(bench, ties),
        *(size_knob(size, hints) for size in sizes.found),
        *structure_knobs(bench, ties),
        *group_knobs(bench, sizes.found),
    ]
    bench.forget()
    return SearchPlan([knob for knob in knobs if knob.edits], sizes.found, ties, sizes.fixed)


def climb(knobs: Sequence[Dimension], valid: set[Mutation], budget: int) -> Iterator[Variant]:
    """The caller adds each single edit that passes to `valid`, and only those are paired."""
    singles = ((edit,) for edit in _in_turn(knob.edits for knob in knobs))
    while len(valid) < SINGLES_SHARE * budget and (single := next(singles, None)):
        yield single
    passed = [(knob, [edit for edit in knob.edits if edit in valid]) for knob in knobs]
    others = list(_in_turn(_for_pairs(edits) for _, edits in passed))
    rows = []
    for knob, edits in passed:
        if knob.branches:
            ranked = sorted(itertools.product(enumerate(edits), enumerate(others)), key=_sooner)
            rows.append([(edit, other) for (_, edit), (_, other) in ranked if _go_together(edit, other)])
    tried: set[frozenset[Mutation]] = set()
    for pair in _in_turn(rows):
        if frozenset(pair) not in tried:
            tried.add(frozenset(pair))
            yield pair
    yield from singles


def _for_pairs(edits: Sequence[Mutation]) -> list[Mutation]:
    """The largest length is past every block that the other large ones are past, and the least is the cheapest."""
    large = sorted(edit.size for edit in edits if edit.size and edit.size >= LARGE[0])
    return [edit for edit in edits if edit.size not in large[1:-1]]


def _sooner(pair: tuple[tuple[int, Mutation], tuple[int, Mutation]]) -> int:
    return (pair[0][0] + 1) * (pair[1][0] + 1)


def _go_together(edit: Mutation, other: Mutation) -> bool:
    return edit.knob not in (other.knob, other.pins)


def _in_turn(rows: Iterable[Sequence[T]]) -> Iterator[T]:
    return (item for rung in itertools.zip_longest(*rows) for item in rung if item is not None)
