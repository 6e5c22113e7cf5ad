"""The judge on a small budget: one direction, and no second look. It can agree, and it can give up."""

import contextlib

import numpy as np
import torch

from ..call.repeatable import Raised, RepeatableCall
from ..call.traced_run import TracedRun
from ..util.precision import DIFFERENCING, HARMLESS, TOLERANCE, Array, norm
from . import large
from .judgements import Agreement, Obstacle, Unresolved
from .probe import central, probe, unmeasured
from .vector import VectorFunction, flatten, has_room
from .verify import step_sizes

# Beside the strongest input's, the least share of the slope that an input is given. Below it, its steps would be lost
# in float64's rounding.
LEAST_BALANCE = 2.0**-7
# Of the slope. A central difference in float64 is good to 1e-10, and the outputs' own errors add up in it.
CENTRAL_ERROR = 1e-7


def glance(run: TracedRun, subject: RepeatableCall, rng: np.random.Generator, floor: float) -> Agreement | Unresolved:
    """Compare the gradient that the run gave with the slope along one direction, which follows its signs."""
    if large.suits(run, subject):
        slopes = large.slope_beside_gradient(run, subject, rng, LEAST_BALANCE)
        if slopes and _meet(*slopes, max(floor, TOLERANCE[run.lowest_precision])):
            return Agreement(None)
    if not has_room(subject.inputs, run.evaluation.outputs):
        return Unresolved(Obstacle.NO_MEMORY)
    for real in dict.fromkeys((torch.float64 if subject.has_float64 else subject.dtype, subject.dtype)):
        with contextlib.suppress(Raised):
            if _agrees(run, VectorFunction(subject.upcast_inputs(real), subject), rng, floor):
                return Agreement(None)
    return Unresolved(Obstacle.SMALL_BUDGET)


def _agrees(run: TracedRun, function: VectorFunction, rng: np.random.Generator, floor: float) -> bool:
    if [output.shape for output in function.outputs] != [run.evaluation.outputs[i].shape for i in function.kept]:
        return False
    if not function.movable or not function.live.any():
        return True
    upstream = function.flat_upstream(run.upstream)
    pairs = zip(run.evaluation.gradients, function.inputs, strict=True)
    gradient = flatten([torch.zeros_like(value) if given is None else given for given, value in pairs])
    direction = _balanced(function, function.direction(rng, function.movable, along=gradient), gradient)
    tolerance = max(floor, TOLERANCE[run.lowest_precision])
    if function.subject.dtype == torch.float64:
        numeric, terms = central(function, direction, upstream, 2.0**-function.precision.start), gradient * direction
        if _meet(numeric, terms.sum(), norm(terms), tolerance):
            return True
    sizes = step_sizes(function, run.lowest_precision, max(floor, HARMLESS[run.lowest_precision]))
    result = probe(function, direction, upstream, sizes)
    is_sharp = result.threshold <= DIFFERENCING[run.lowest_precision].loosest * abs(result.analytic)
    return is_sharp and result.gap <= result.bound and not unmeasured(function, result.slopes).any()


def _meet(numeric: float, analytic: float, length: float, tolerance: float) -> bool:
    """Two numbers do not agree this closely by chance, so that needs no error bound. `length` is that of the terms."""
    return abs(numeric - analytic) <= tolerance * length + CENTRAL_ERROR * abs(numeric)


def _balanced(function: VectorFunction, direction: Array, gradient: Array) -> Array:
    """Shorten the steps of the inputs with a large gradient, which would drown the others."""
    shares = [norm(gradient[span] * direction[span]) for span in function.spans]
    least = max(min(filter(None, shares), default=0.0), LEAST_BALANCE * max(shares))
    for span, share in zip(function.spans, shares, strict=True):
        if share > least:
            direction[span] *= 2.0 ** np.round(np.log2(least / share))
    return direction
