"""Measuring what rounding alone does to a call, for `compare`."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.traced_run import TracedRun
from ..util.precision import epsilon, loose_tolerance
from .closeness import Difference, Noise, compare, output_pairs, rms, same_shapes
from .neighbourhood import perturbed
from .tolerances import OTHER_FUNCTION, OTHER_ORDER

SHAKES = 4  # the largest of four draws is seldom under half of the usual size
SHAKE = 2  # epsilons, the least move that changes every element


def shaken(
    run: TracedRun, subject: RepeatableCall, upstream: Sequence[Tensor] | None, rng: np.random.Generator
) -> Iterator[Noise]:
    """Yield the call's results with its inputs moved by a rounding, which shows how well it is conditioned."""
    for _ in range(SHAKES):
        with contextlib.suppress(Raised):
            yield Noise(perturbed(subject, rng, SHAKE * epsilon(run.lowest_precision)).evaluate(upstream))


def in_float64(
    run: TracedRun, subject: RepeatableCall, upstream: Sequence[Tensor] | None, expected: Evaluation
) -> Iterator[Noise]:
    """Yield the call's results without the rounding between its ops, if it computes the same function in float64."""
    if not subject.has_float64 or subject.dtype == torch.float64:
        return
    try:
        wide = subject.upcast_inputs(torch.float64).evaluate(upstream)
    except Raised:
        return
    pairs = output_pairs(run, expected, wide)
    if same_shapes(wide, expected) and all(rms(pair.gaps) <= OTHER_FUNCTION * pair.scale for pair in pairs):
        yield Noise(wide, OTHER_ORDER)


def gross_difference(
    run: TracedRun, subject: RepeatableCall, upstream: Sequence[Tensor], actual: Evaluation, expected: Evaluation
) -> Difference | None:
    """Return a difference from `expected`, which `subject` gave, that summing in another order could not have made."""
    noise = shaken(run, subject, upstream, np.random.default_rng(0))
    return compare(run, actual, expected, loose_tolerance(run.lowest_precision), noise)
