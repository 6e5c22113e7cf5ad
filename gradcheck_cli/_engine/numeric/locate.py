"""Where a mismatch is: the input, and the fewest of its elements in which the gap shows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..call.repeatable import OutOfTime
from ..util.precision import Array, dot, typical
from .judgements import Mismatch
from .probe import Probe, along, central, measure, probe_with


@dataclass(frozen=True)
class Culprit:
    input: int
    whole: Probe  # along that input alone
    worst: Probe  # along the fewest elements in which the gap shows
    elements: Array  # those elements, as offsets into the input

    @property
    def unit(self) -> float:
        """Return the length of `worst.direction`, by which to turn its figures into derivatives."""
        return float(np.abs(self.worst.direction).max())


def locate(mismatch: Mismatch, index: int, whole: Probe, expected: Array | None = None) -> Culprit:
    """Narrow a mismatch down to the fewest elements of one input.

    `index` and `whole` come from `find_input`. `expected` is the right gradient, where an oracle knows it.
    """
    span = mismatch.function.spans[index]
    elements = np.flatnonzero(whole.direction[span])
    try:
        if expected is not None:
            offset = int(np.argmax(np.abs((expected - whole.gradient) * whole.direction)[span]))
            if (single := _single(mismatch, whole, span, offset)).mismatch:
                return Culprit(index, whole, single, np.array([offset]))
        if elements.size > 1:
            fewest, worst = _halve(mismatch, whole, span, elements)
            return Culprit(index, whole, worst, fewest)
    except OutOfTime:
        pass  # the mismatch is established; only its address is rougher
    return Culprit(index, whole, whole, elements)


def _only(mismatch: Mismatch, like: Probe, where: slice | Array) -> Array:
    direction = np.zeros(like.direction.size)
    direction[where] = like.direction[where]
    return mismatch.function.constrained(direction)


def _restricted(mismatch: Mismatch, like: Probe, where: slice | Array) -> Probe:
    return along(mismatch.function, _only(mismatch, like, where), like, mismatch.sizes)


def find_input(mismatch: Mismatch) -> tuple[int, Probe]:
    """Find the input whose gradient is wrong by halving, and return its index and the probe along it."""
    spans, current = mismatch.function.spans, mismatch.probe
    suspects = [i for i, span in enumerate(spans) if current.direction[span].any()]
    while len(suspects) > 1:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        probes = []
        for half in halves:
            probes.append(_restricted(mismatch, mismatch.probe, slice(spans[half[0]].start, spans[half[-1]].stop)))
            if probes[-1].mismatch:
                break
        if not probes[-1].mismatch:  # it takes more than one size of step to see
            probes = [_measured(mismatch, one.direction) for one in probes]
        best = max(range(len(probes)), key=lambda i: _strength(probes[i]))
        suspects, current = halves[best], probes[best]
    return suspects[0], current


def _measured(mismatch: Mismatch, direction: Array) -> Probe:
    failed, slopes = mismatch.probe, measure(mismatch.function, direction, replace(mismatch.sizes))
    return probe_with(mismatch.function, direction, failed.upstream, failed.gradient, slopes, mismatch.sizes.floor)


def _strength(probe: Probe) -> float:
    return probe.gap / probe.bound if probe.bound else float(probe.gap > 0)


def _halve(mismatch: Mismatch, whole: Probe, span: slice, elements: Array) -> tuple[Array, Probe]:
    """Return the fewest elements in which the gap shows, and their probe.

    It follows the larger gap, at two calls for each halving: gaps add, so one half's tells the other's.
    """
    path, gap = [elements], whole.analytic - whole.numeric
    while path[-1].size > 1:
        first, second = np.array_split(path[-1], 2)
        direction = _only(mismatch, whole, first + span.start)
        own = dot(direction, whole.gradient) - central(
            mismatch.function, direction, whole.upstream, 2.0**-mismatch.sizes.best
        )
        if not math.isfinite(own):
            break
        path.append(first if abs(own) >= abs(gap - own) else second)
        gap = own if path[-1] is first else gap - own
    if path[-1].size == 1 and (single := _single(mismatch, whole, span, int(path[-1][0]))).mismatch:
        return path[-1], single
    for block in path[-2:0:-3]:  # one element's gap is lost in the noise
        if (result := _restricted(mismatch, whole, block + span.start)).mismatch:
            return block, result
    return elements, whole


def unit_direction(mismatch: Mismatch, whole: Probe, flat: int) -> Array:
    direction = np.zeros(whole.direction.size)
    direction[flat] = abs(whole.direction[flat])
    return mismatch.function.constrained(direction)


def _single(mismatch: Mismatch, whole: Probe, span: slice, offset: int) -> Probe:
    """Probe along one element, with other steps if the best one shows no mismatch."""
    direction = unit_direction(mismatch, whole, span.start + offset)
    sizes = replace(mismatch.sizes)
    result = along(mismatch.function, direction, whole, sizes)
    for step in sizes.steps[: sizes.steps.index(sizes.best)][::-1][:3]:
        if result.mismatch or not direction.any():
            break
        result = along(mismatch.function, direction, whole, replace(sizes, best=step))
    if not result.mismatch and direction.any():
        result = probe_with(
            mismatch.function,
            direction,
            whole.upstream,
            whole.gradient,
            measure(mismatch.function, direction, sizes),
            sizes.floor,
        )
    return result


def relative_gap(mismatch: Mismatch, culprit: Culprit) -> float:
    """Return the worst gap, relative to that element's gradient or to the input's usual one."""
    worst = culprit.worst
    usual = typical(np.abs(worst.gradient[mismatch.function.spans[culprit.input]])) * culprit.unit
    return worst.gap / max(abs(worst.analytic), abs(worst.numeric), usual, 1e-300)
