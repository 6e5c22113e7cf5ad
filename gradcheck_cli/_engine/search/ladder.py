"""The order of a search: each dimension's first mutation before any second one, then options paired with the rest."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .groups import group_dimensions
from .hints import Hints
from .mutations import Dimension, Mutation, Variant, setting
from .optional import optional_dimensions
from .options import option_dimensions
from .resizing import Size
from .screen import Screen
from .sizes import LARGE, Sizes, size_dimension
from .structure import structure_dimensions
from .ties import Ties, find_ties
from .values import value_dimensions
from .variants import VariantRunner

T = TypeVar("T")

SINGLES_SHARE = 0.7  # of the budget, before pairs get their turn


@dataclass(frozen=True)
class SearchPlan:
    dimensions: Sequence[Dimension]
    sizes: Sequence[Size]
    ties: Ties
    fixed_axes: Sequence[str]


def make_plan(runner: VariantRunner, screen: Screen) -> SearchPlan:
    """Find all that can be varied, in the order in which to try it.

    Sizes come after values: growing an index makes repeats, and the size would get the blame.
    """
    closed_over = [place for place in runner.example.tensors if place.spots[0].is_in_closure]
    runner.example.leave_out([place for place in closed_over if runner.ignores(setting(place, None))])
    hints, ties = Hints(runner.first), find_ties(runner)
    sizes = Sizes(runner, ties, hints)
    dimensions = [
        *option_dimensions(runner, ties, hints),
        *optional_dimensions(runner, screen),
        *value_dimensions(runner, ties),
        *(size_dimension(size, hints) for size in sizes.found),
        *structure_dimensions(runner, ties),
        *group_dimensions(runner, sizes.found),
    ]
    runner.forget()
    return SearchPlan([dimension for dimension in dimensions if dimension.mutations], sizes.found, ties, sizes.fixed)


def climb(dimensions: Sequence[Dimension], valid: set[Mutation], max_variants: int) -> Iterator[Variant]:
    """Yield the variants to try: single mutations, then pairs, then the remaining singles.

    The caller adds each single mutation that passes to `valid`, and only those are paired.
    """
    singles = ((mutation,) for mutation in _in_turn(dimension.mutations for dimension in dimensions))
    while len(valid) < SINGLES_SHARE * max_variants and (single := next(singles, None)):
        yield single
    passed = [
        (dimension, [mutation for mutation in dimension.mutations if mutation in valid]) for dimension in dimensions
    ]
    others = list(_in_turn(_for_pairs(mutations) for _, mutations in passed))
    rows = []
    for dimension, mutations in passed:
        if dimension.branches:
            ranked = sorted(itertools.product(enumerate(mutations), enumerate(others)), key=_sooner)
            rows.append([(mutation, other) for (_, mutation), (_, other) in ranked if _go_together(mutation, other)])
    tried: set[frozenset[Mutation]] = set()
    for pair in _in_turn(rows):
        if frozenset(pair) not in tried:
            tried.add(frozenset(pair))
            yield pair
    yield from singles


def _for_pairs(mutations: Sequence[Mutation]) -> list[Mutation]:
    """Return the mutations that are worth pairing, which of the large lengths are the least and the largest.

    The largest is past every block that the others are past, and the least is the cheapest.
    """
    large = sorted(mutation.size for mutation in mutations if mutation.size and mutation.size >= LARGE[0])
    return [mutation for mutation in mutations if mutation.size not in large[1:-1]]


def _sooner(pair: tuple[tuple[int, Mutation], tuple[int, Mutation]]) -> int:
    return (pair[0][0] + 1) * (pair[1][0] + 1)


def _go_together(mutation: Mutation, other: Mutation) -> bool:
    return mutation.dimension not in (other.dimension, other.pins)


def _in_turn(rows: Iterable[Sequence[T]]) -> Iterator[T]:
    """Yield the first item of every row, then the second of every row, and so on."""
    return (item for rung in itertools.zip_longest(*rows) for item in rung if item is not None)
