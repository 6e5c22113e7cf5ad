"""Whether another way to run a call, batched or compiled, departs from it by more than rounding and ties explain."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.traced_run import TracedRun
from ..util.precision import TOLERANCE, epsilon
from ..util.tensors import to_array
from .closeness import Difference, TensorPair, finite, first_difference, gradient_pairs, output_pairs, rms, same_shapes
from .widening import SHAKES, perturbed

FAR = 8.0  # times what rounding the inputs, or rounding throughout, does to the plain call
NEARBY_POINTS = 2


def departure(
    run: TracedRun, plain: RepeatableCall, other: RepeatableCall, rng: np.random.Generator
) -> Difference | None:
    """`plain` is the observed subject, perhaps at another point. `other` gets the same inputs. It alone may raise."""
    upstream = None if run.raised else run.upstream
    found = _at(run, plain, other, upstream, rng)
    for _ in range(NEARBY_POINTS if found else 0):
        assert found is not None
        # A tie may go either way. A NaN at an exact zero is no tie.
        off_zeros = bool(np.isfinite(found.ours) and np.isfinite(found.theirs))
        nearby = perturbed(plain, rng, max(16 * epsilon(run.lowest_precision), 2**-10), zeros_too=off_zeros)
        if runs_at(nearby, upstream) and not _at(run, nearby, other, upstream, rng):
            return None
    return found


def runs_at(subject: RepeatableCall, upstream: Sequence[Tensor] | None) -> bool:
    try:
        return all(bool(output.isfinite().any()) for output in subject.evaluate(upstream).outputs if output.numel())
    except Raised:
        return False


def pairs_of(run: TracedRun, ours: Evaluation, theirs: Evaluation) -> Iterator[TensorPair]:
    yield from output_pairs(run, ours, theirs)
    yield from gradient_pairs(run, ours, theirs)


def _at(
    run: TracedRun,
    plain: RepeatableCall,
    other: RepeatableCall,
    upstream: Sequence[Tensor] | None,
    rng: np.random.Generator,
) -> Difference | None:
    theirs, ours = plain.evaluate(upstream), other.with_inputs(plain.inputs).evaluate(upstream)
    tolerance = TOLERANCE[run.lowest_precision]
    first = first_difference(run, ours, theirs, tolerance)
    if first is None or not same_shapes(ours, theirs):
        return first
    effects: dict[tuple[str, str], tuple[float, float]] = {}
    for evaluated in _rounded_otherwise(run, plain, upstream, rng):
        for pair in pairs_of(run, evaluated, theirs) if same_shapes(evaluated, theirs) else ():
            usual, largest = effects.get((pair.role, pair.name), (0.0, 0.0))
            gaps = finite(pair.gaps)
            effects[pair.role, pair.name] = max(usual, rms(gaps)), max(largest, float(gaps.max(initial=0)))
    for pair in pairs_of(run, ours, theirs):
        usual, largest = effects.get((pair.role, pair.name), (0.0, 0.0))
        beyond = rms(pair.gaps) > FAR / 2 * usual or pair.gaps.max(initial=0) > FAR * largest
        if beyond and (difference := pair.difference(tolerance)):
            return difference
    return None


def _rounded_otherwise(
    run: TracedRun, plain: RepeatableCall, upstream: Sequence[Tensor] | None, rng: np.random.Generator
) -> Iterator[Evaluation]:
    """With its inputs moved by a rounding, and in float64: a fused kernel skips the rounding between its ops."""
    subjects = [perturbed(plain, rng, 2 * epsilon(run.lowest_precision)) for _ in range(SHAKES)]
    if plain.has_float64 and not run.forward.draws:  # each dtype has its own random numbers
        subjects.append(plain.upcast_inputs(torch.float64))
    for subject in subjects:
        with contextlib.suppress(Raised):
            yield subject.evaluate(upstream)


def exact_difference(ours: Sequence[tuple[str, Tensor]], theirs: Sequence[tuple[str, Tensor]]) -> Difference | None:
    """For outputs that are integers or booleans, and have the same shapes."""
    for (name, a), (_, b) in zip(ours, theirs, strict=False):
        if a.shape == b.shape and (
            found := TensorPair("output", name, a, to_array(a), to_array(b), 0.0).difference(0.0)
        ):
            return found
    return None
