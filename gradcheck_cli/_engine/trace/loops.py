"""Telling an iteration that runs to a tolerance from a loop that merely tests its data."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ..compat import op_names
from ..util import source
from ..util.source import Site
from .facts import Op, TensorInfo


class _Test(NamedTuple):
    outcome: Any
    depth: int  # the longest chain of ops from an input to what was tested; 0 if there is none


class Loops:
    """The scalars that code outside autograd's sight reads from tensors, line by line."""

    def __init__(self) -> None:
        self._tests: dict[Site | None, list[_Test]] = defaultdict(list)
        self._depths: dict[TensorInfo, int] = {}
        self.follows_values = False  # another run, on other values, has taken another number of rounds

    def note(self, op: Op, returned: Any) -> None:
        depth = max((self._depths.get(info, bool(info.lineage.sources)) for info in op.operands), default=0)
        if depth:
            self._depths.update(dict.fromkeys(op.results, depth + 1))
        if op.name in op_names.SCALAR_READS:
            self._tests[source.library_caller() or op.site].append(_Test(returned, depth))

    @property
    def counts(self) -> dict[Site | None, int]:
        """How often each line tested a value that depends on the inputs."""
        return {site: len(tests) for site, tests in self._tests.items() if tests[-1].depth}

    @property
    def has_solver(self) -> bool:
        """Whether some line tests a value that each round computes from the last, until the answer changes."""
        return any(
            tests[-1].depth > tests[0].depth and _settles([test.outcome for test in tests])
            for tests in self._tests.values()
        )


def _settles(outcomes: list[Any]) -> bool:
    """Whether a line's outcomes look like convergence: a residual that shrinks, or a condition that flips."""
    if all(isinstance(outcome, float) for outcome in outcomes):  # a residual, to be compared in Python
        return bool(abs(outcomes[-1]) < 1e-2 * abs(outcomes[0]) and (np.diff(np.abs(outcomes)) < 0).mean() > 0.75)
    return all(isinstance(outcome, bool) for outcome in outcomes) and len(set(outcomes)) > 1
