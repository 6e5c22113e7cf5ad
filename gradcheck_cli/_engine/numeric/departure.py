"""Whether another way to run a call, batched or compiled, departs from it by more than rounding and ties explain."""

import itertools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..call.repeatable import Raised, RepeatableCall
from ..call.traced_run import TracedRun
from ..util.precision import TOLERANCE
from .closeness import Difference, compare
from .neighbourhood import FEW_POINTS, around_call
from .noise import in_float64, shaken


def departure(
    run: TracedRun, plain: RepeatableCall, other: RepeatableCall, rng: np.random.Generator
) -> Difference | None:
    """Return how `other` departs from `plain` on the same inputs, here and nearby. Only `other` may raise."""
    upstream = None if run.raised else run.upstream

    def difference_at(point: RepeatableCall) -> Difference | None:
        expected, actual = point.evaluate(upstream), other.with_inputs(point.inputs).evaluate(upstream)
        noise = shaken(run, point, upstream, rng)
        if not run.forward.draws:  # each dtype has its own random numbers
            noise = itertools.chain(noise, in_float64(run, point, upstream, expected))
        return compare(run, actual, expected, TOLERANCE[run.lowest_precision], noise)

    if (found := difference_at(plain)) is None:
        return None
    # A tie may go either way. A NaN at an exact zero is no tie, so the zeros then stay.
    is_finite = bool(np.isfinite(found.ours) and np.isfinite(found.theirs))
    nearby = around_call(plain, rng, run.lowest_precision, FEW_POINTS, zeros_too=is_finite)
    lasts = nearby.everywhere(lambda point: not runs_at(point, upstream) or difference_at(point) is not None)
    return None if lasts is False else found


def runs_at(subject: RepeatableCall, upstream: Sequence[Tensor] | None) -> bool:
    try:
        return all(bool(output.isfinite().any()) for output in subject.evaluate(upstream).outputs if output.numel())
    except Raised:
        return False
