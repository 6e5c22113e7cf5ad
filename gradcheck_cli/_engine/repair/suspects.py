"""The statements that could explain a wrong gradient, each with the value that would make it right."""

import ast
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from ..util.precision import Array, norm
from ..util.source import Site
from ..util.tensors import position, to_array
from .influence import EXACT, SPARE_EQUATIONS, Influence, Linearised, changed_by

SAME_RATIO = 1e-3


@dataclass(frozen=True)
class Correction:
    """Other values of a statement's result, with which the gradient was seen to be right."""

    index: list[int]  # of the element that changes most
    was: float
    wanted: float
    changed: int  # elements
    size: int
    is_a_factor: bool  # all that change do so by the same one


@dataclass(frozen=True)
class Suspect:
    site: Site
    correction: Correction | None = None
    is_narrow: bool = False  # it has too few values to make just any wrong gradient right


def solved_suspects(
    linearised: Linearised, freedom: int, is_right: Callable[[AbstractContextManager[None]], bool]
) -> Iterator[Suspect]:
    """Yield the suspects whose values can be solved for, those that explain the most with the least first.

    `freedom` is the number of elements in the wrong gradients. `is_right` runs the call within a context.
    """
    gaps, solved = linearised.gaps, []
    for influence in filter(_is_assigned, linearised.influences):
        change, _, used, _ = np.linalg.lstsq(influence.matrix, gaps, rcond=1e-9)
        if used <= len(gaps) - SPARE_EQUATIONS and norm(influence.matrix @ change - gaps) < EXACT * norm(gaps):
            solved.append((int(used), _correction(influence, change), influence, change))
    for rank, correction, influence, change in sorted(solved, key=lambda one: (one[0], one[1].changed)):
        if is_right(changed_by(influence, change)):
            yield Suspect(influence.statement.site, correction, is_narrow=rank < freedom)


def _is_assigned(influence: Influence) -> bool:
    statement = influence.statement
    return isinstance(statement.node, ast.Assign | ast.AugAssign) and influence.node is statement.values[0]


def _correction(influence: Influence, change: Array) -> Correction:
    value, worst = to_array(influence.value), int(np.abs(change).argmax())
    changes = np.abs(change) > SAME_RATIO * abs(change[worst])
    ratios = change[changes] / value[changes]
    is_a_factor = len(ratios) > 1 and bool(np.ptp(ratios) < SAME_RATIO * abs(ratios[0]))
    index, was = position(worst, influence.value), float(value[worst])
    return Correction(index, was, was + float(change[worst]), int(changes.sum()), value.size, is_a_factor)
