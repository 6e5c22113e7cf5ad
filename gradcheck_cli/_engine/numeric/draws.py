"""Comparing two ways to run random code, which may or may not draw the same numbers from one seed."""

from dataclasses import replace

import numpy as np

from ..call.repeatable import Evaluation, RepeatableCall
from ..call.traced_run import TracedRun
from ..util.precision import Array, dot, loose_tolerance, norm
from ..util.randomness import RandomState, seed_all
from .closeness import Difference, TensorPair, finite, output_pairs, rms, same_shapes

SEEDS = 16
ALIKE = 0.95  # a correlation across seeds that different draws do not reach
STANDARD_ERRORS = 8.0


class Draws:
    """The outputs of both for many seeds."""

    def __init__(self, run: TracedRun, other: RepeatableCall) -> None:
        runs = [(_reseeded(other, seed), _reseeded(run.subject, seed)) for seed in range(SEEDS)]
        steady = all(same_shapes(evaluated, run.evaluation) for both in runs for evaluated in both)
        self._tolerance = loose_tolerance(run.lowest_precision)
        self._outputs = list(zip(*(output_pairs(run, *both) for both in runs), strict=True)) if steady else []

    def are_the_same(self) -> bool:
        """Whether the outputs of the two vary together."""
        spreads = [tuple((run - run.mean(axis=0)).ravel() for run in _stacked(pairs)) for pairs in self._outputs]
        return bool(spreads) and all(abs(dot(a, b)) >= ALIKE * norm(a) * norm(b) for a, b in spreads)

    def mean_difference(self) -> Difference | None:
        """A gap between their means that chance does not explain."""
        for pairs in self._outputs:
            ours, theirs = _stacked(pairs)
            means: TensorPair = replace(pairs[0], ours=ours.mean(axis=0), theirs=theirs.mean(axis=0))
            chance = STANDARD_ERRORS * rms(np.sqrt((ours.var(axis=0) + theirs.var(axis=0)) / (SEEDS - 1)))
            if rms(means.gaps) > chance and (difference := means.difference(self._tolerance)):
                return replace(difference, name=f"the mean of {difference.name}")
        return None


def _stacked(pairs: tuple[TensorPair, ...]) -> tuple[Array, Array]:
    return finite(np.stack([pair.ours for pair in pairs])), finite(np.stack([pair.theirs for pair in pairs]))


def _reseeded(subject: RepeatableCall, seed: int) -> Evaluation:
    subject.random.restore()
    seed_all(seed)
    random = RandomState(subject.inventory.generators, (value.device for value in subject.values))
    return replace(subject, random=random).evaluate()
