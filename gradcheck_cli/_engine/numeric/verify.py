"""From probes to a verdict: backward agrees with finite differences, disagrees, or cannot be judged by them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Raised
from ..util.precision import DIFFERENCING, Array, dot, epsilon, narrowest, norm
from .judgements import Agreement, Caveat, Judgement, Mismatch, Obstacle, Unresolved
from .neighbourhood import FEW_POINTS, MANY_POINTS, around_function
from .noise import SHAKE
from .probe import StepSizes, central, probe, probe_with, weighed
from .survey import Survey
from .tolerances import MARGIN, MOSTLY_CLOSED, tie_distance
from .vector import VectorFunction

MAX_MOVES = 3  # to other points, to get off a kink
FAR_MOVE = 2.0**-4  # for each move after the first, which evidently fell short
NEAREST_MOVE, FARTHEST_MOVE = 2.0**-10, 2.0**-3
STEPS_TO_CLEAR = 2**6  # a move is this many steps long, so that the nine samples do not reach back to the kink
CLEAR_GAP = 64  # bounds, at which a plain central difference can tell whether another step would close the gap
SAME_GAP = (0.6, 1.6)  # the ratio of two gaps that are one fault, measured at two points
UPSTREAM_SCALE = 2.0**8  # lifts a gradient out of float16's subnormal numbers, as loss scaling does


def verify(
    function: VectorFunction,
    rng: np.random.Generator,
    resolutions: Sequence[torch.dtype],
    upstream: Sequence[Tensor] | None = None,
    floor: float = 0,
) -> Judgement:
    """Judge backward by finite differences, for all outputs together and then for each alone.

    `upstream` leads the first probe, and `floor` is a relative gap to tolerate.
    `resolutions` has, for each output, the dtype whose rounding it carries.
    """
    joint = _verify(function, rng, resolutions, upstream, floor)
    if isinstance(joint, Mismatch) or len(function.outputs) == 1:
        return joint
    results = []
    for alone in function.outputs_apart():
        try:
            result = _verify(alone, rng, resolutions, None, floor)
        except Raised:  # backward needs every upstream gradient, and says so
            result = _verify(alone.sending_zeros(), rng, resolutions, None, floor)
        if isinstance(result, Mismatch):
            return replace(result, apart=_is_right_with_the_others(function, result, rng))
        results.append(result)
    doubts = [result for result in results if isinstance(result, Unresolved)]
    agreements = [result for result in results if isinstance(result, Agreement)]
    if not doubts:
        return combined(agreements) if results else joint
    if lasting := [doubt for doubt in doubts if doubt.rest is None]:
        return lasting[0]
    rest = combined([*agreements, *(doubt.rest for doubt in doubts if doubt.rest)])
    return replace(doubts[0], unmeasured=tuple(one for doubt in doubts for one in doubt.unmeasured), rest=rest)


def _is_right_with_the_others(function: VectorFunction, mismatch: Mismatch, rng: np.random.Generator) -> bool:
    """Tell whether what this output adds to the gradient is right, once the others have upstream gradients too."""
    alone, failed = mismatch.function, mismatch.probe
    everything = VectorFunction(replace(alone.source, left_out=function.subject.left_out), alone.native)
    own, others = everything.flat_upstream(alone.upstream_tensors(failed.upstream)), everything.random_upstream(rng)
    others[own != 0] = 0
    added = everything.gradient(others + own) - everything.gradient(others)
    return abs(dot(added, failed.direction) - failed.numeric) < MOSTLY_CLOSED * failed.gap


def combined(agreements: list[Agreement]) -> Agreement:
    """Return what agreements on different parts of a gradient say of the whole."""
    return Agreement(
        max((one.sensitivity for one in agreements if one.sensitivity is not None), default=None),
        tuple(dict.fromkeys(caveat for one in agreements for caveat in one.caveats)),
        next((one.sizes for one in agreements if one.sizes), None),
        any(one.nearby for one in agreements),
        all(one.exact for one in agreements),
    )


def _verify(
    original: VectorFunction,
    rng: np.random.Generator,
    resolutions: Sequence[torch.dtype],
    upstream: Sequence[Tensor] | None,
    floor: float,
) -> Judgement:
    if not original.movable or not original.live.any():
        return Agreement(None, (Caveat("no elements"),), exact=True)
    first = None if upstream is None else original.flat_upstream(upstream)
    is_usable = first is not None and first.any() and np.isfinite(first).all()
    lowest_precision = narrowest(resolutions[i] for i in original.kept)
    return _Verification(original, rng, lowest_precision, floor).run(first if is_usable else None)


def step_sizes(function: VectorFunction, lowest_precision: torch.dtype, floor: float) -> StepSizes:
    """Return the steps to begin with, for a function whose outputs carry the rounding of `lowest_precision`."""
    sizes = StepSizes.of(function.precision)
    sizes.floor = max(sizes.floor, floor)
    if epsilon(lowest_precision) > epsilon(function.subject.dtype):  # a fine step would not move such an output
        sizes.best = max(step for step in sizes.steps if step <= DIFFERENCING[lowest_precision].start + 2)
    return sizes


class _Verification:
    """Surveys the point, and moves on to nearby ones for as long as a kink or a tie is in the way."""

    def __init__(
        self, original: VectorFunction, rng: np.random.Generator, lowest_precision: torch.dtype, floor: float
    ) -> None:
        self._original, self._rng, self._lowest_precision = original, rng, lowest_precision
        self._function = original  # at the point that is being surveyed
        self._survey = Survey(original, rng, step_sizes(original, lowest_precision, floor), lowest_precision)
        self._caveats: list[Caveat] = []

    def run(self, first: Array | None) -> Judgement:
        for moves in range(MAX_MOVES + 1):
            if (mismatch := self._find_mismatch(first)) is not None:
                if (judgement := self._confirm_or_move(mismatch)) is not None:
                    return judgement
                continue
            conclusion = self._survey.conclusion(self._function)
            if moves == MAX_MOVES or self._is_final(conclusion, moves) or not self._move(moves):
                return self._finish(conclusion)
        return Unresolved(Obstacle.MIXED)

    def _find_mismatch(self, first: Array | None) -> Mismatch | None:
        """Survey the current point, again with other steps whenever those refute a mismatch."""
        is_original = self._function is self._original
        while True:
            mismatch = self._survey.run(self._function, first if is_original else None)
            if mismatch is None and is_original:
                mismatch = self._survey.run_apart(self._function)
            if mismatch is None or (sizes := _other_steps(mismatch, self._rng)) is None:
                return mismatch
            self._caveats.append(Caveat("other steps", f"{2.0**-sizes.best:.0e}"))
            self._survey = Survey(self._function, self._rng, sizes, self._lowest_precision)

    def _confirm_or_move(self, mismatch: Mismatch) -> Judgement | None:
        """Return the verdict on a mismatch that no kink explains. Otherwise start afresh at a nearby point."""
        function, rng, distance = self._function, self._rng, move_distance(self._survey.sizes)
        nearby = function.perturbed(rng, distance, mismatch.probe.direction)
        if nearby is None or _persists(mismatch, nearby, rng):
            is_rounding = _is_own_rounding(mismatch, nearby or function, rng)
            return Unresolved(Obstacle.OWN_ROUNDING) if is_rounding else mismatch
        least = max(NEAREST_MOVE, tie_distance(function.subject.dtype))
        if any(_wrong_only_here(mismatch, rng, far) for far in dict.fromkeys((least, distance))):
            return replace(mismatch, only_here=True)
        self._function, self._survey = nearby, Survey(nearby, rng, self._survey.sizes, self._lowest_precision)
        return None

    def _is_final(self, conclusion: Agreement | Unresolved, moves: int) -> bool:
        """Tell whether another point would add nothing."""
        if isinstance(conclusion, Agreement):
            return moves > 0 or not self._survey.blind.any()
        return moves > 0 and not self._survey.blind.any()

    def _move(self, moves: int) -> bool:
        """Go to another point, to measure the outputs that were blind so far. Returns whether there was one."""
        nearby = self._original.perturbed(self._rng, FAR_MOVE if moves else move_distance(self._survey.sizes))
        self._function = nearby or self._function
        return nearby is not None

    def _finish(self, conclusion: Agreement | Unresolved) -> Judgement:
        if isinstance(conclusion, Unresolved):
            return conclusion
        has_moved = self._function is not self._original
        if has_moved:
            if mismatch := _on_the_other_side(self._original, self._function, self._survey.sizes, self._rng):
                return mismatch
            self._caveats.append(Caveat("nearby"))
        return replace(conclusion, caveats=(*self._caveats, *conclusion.caveats), nearby=has_moved)


def _on_the_other_side(
    original: VectorFunction, checked: VectorFunction, sizes: StepSizes, rng: np.random.Generator
) -> Mismatch | None:
    """Look for a mismatch opposite the point that was checked. Backward may be right on only one side of a kink."""
    side = np.nan_to_num(np.sign(original.point - checked.point))
    if (other := original.perturbed(rng, move_distance(sizes), side=side)) is None:
        return None
    result = probe(other, other.direction(rng, other.movable), other.random_upstream(rng), sizes := replace(sizes))
    if not result.mismatch or _other_steps(mismatch := Mismatch(other, result, sizes), rng):
        return None
    again = original.perturbed(rng, move_distance(sizes), side=side)
    real = again is not None and _persists(mismatch, again, rng) and not _is_own_rounding(mismatch, again, rng)
    return mismatch if real else None


def move_distance(sizes: StepSizes) -> float:
    """Return how far to move off a kink, so that the samples of these steps do not reach back to it."""
    return float(np.clip(STEPS_TO_CLEAR * 2.0**-sizes.best, NEAREST_MOVE, FARTHEST_MOVE))


def _other_steps(mismatch: Mismatch, rng: np.random.Generator) -> StepSizes | None:
    """Find steps that measure another slope and confirm backward, as on the fine staircase of an iterative solver."""
    function, failed, sizes = mismatch.function, mismatch.probe, mismatch.sizes
    here = sizes.steps.index(sizes.best)
    finer = sizes.steps[here + 1 : here + 3]
    upstream = np.where(failed.upstream == 0, function.random_upstream(rng), np.sign(failed.upstream))
    for step in (*sizes.steps[:here][::-1], *finer):
        if failed.gap > CLEAR_GAP * failed.bound:  # two calls are enough to see that this step is no nearer to backward
            rough = central(function, failed.direction, failed.upstream, 2.0**-step)
            if abs(rough - failed.analytic) > failed.gap / 2:
                continue
        slopes = function.slopes(failed.direction, step)
        # Steps that give the failed probe's slopes again cannot rescue backward, and need no backward pass.
        if not (np.abs(slopes.value - failed.slopes.value) > slopes.bound).any():
            continue
        result = weighed(function, failed.direction, upstream, slopes, sizes.floor)
        contradicts = abs(dot(failed.slopes.value, result.upstream) - result.numeric) > MARGIN * result.bound
        if contradicts and result.gap <= result.bound and np.isfinite(slopes.bound[function.live]).mean() > 0.5:
            kept = [other for other in sizes.steps if (other >= step if step in finer else other <= step)]
            return replace(sizes, steps=tuple(kept), best=step)
    return None


def _persists(mismatch: Mismatch, nearby: VectorFunction, rng: np.random.Generator) -> bool:
    """Tell whether the gap is there at a nearby point too. At a tie, even a right gradient has one."""
    failed = mismatch.probe
    same_outputs = nearby.centre.size == failed.upstream.size
    for attempt in range(2):
        alike = same_outputs and not attempt
        try:
            upstream = failed.upstream if alike else nearby.random_upstream(rng)
            result = probe(nearby, failed.direction, upstream, replace(mismatch.sizes), weighted=alike)
        except Raised:
            return True
        # The same gap a second time is no accident, even where this point's bound is wider.
        ratio = (result.analytic - result.numeric) / (failed.analytic - failed.numeric)
        if result.mismatch or (alike and SAME_GAP[0] < ratio < SAME_GAP[1] and result.gap > result.bound / 2):
            return True
    return False


def _wrong_only_here(mismatch: Mismatch, rng: np.random.Generator, distance: float) -> bool:
    """Tell whether backward gives the measured slope on every side of the point, so that no kink excuses it.

    The sides must agree element by element too: tied elements that happen to move alike give one slope.
    """
    failed = mismatch.probe
    sides: list[Array] = []

    def gives_the_slope(nearby: VectorFunction) -> bool:
        terms = nearby.gradient(failed.upstream) * failed.direction
        if not sides:
            sides.append(terms)
        left = MOSTLY_CLOSED * failed.gap
        return bool(abs(terms.sum() - failed.numeric) < left / 2 and norm(terms - sides[0]) < left)

    return bool(
        around_function(mismatch.function, rng, distance, MANY_POINTS, failed.direction).everywhere(gives_the_slope)
    )


def _is_own_rounding(mismatch: Mismatch, generic: VectorFunction, rng: np.random.Generator) -> bool:
    """Tell whether backward's answer is as uncertain as the gap is wide. `generic` is a point that lies on no kink."""
    function, failed = mismatch.function, mismatch.probe
    dtypes = [value.dtype for value in (*(function.native or function.subject).inputs, *function.outputs)]
    if torch.float16 in dtypes:
        scaled = dot(function.gradient(failed.upstream * UPSTREAM_SCALE), failed.direction) / UPSTREAM_SCALE
        if abs(scaled - failed.numeric) < MOSTLY_CLOSED * failed.gap:
            return True
    if generic.centre.size != failed.upstream.size:
        return False
    here = dot(generic.gradient(failed.upstream), failed.direction)

    def is_steady(other: VectorFunction) -> bool:
        return abs(dot(other.gradient(failed.upstream), failed.direction) - here) <= MOSTLY_CLOSED * failed.gap

    distance = SHAKE * epsilon(function.subject.dtype)
    return around_function(generic, rng, distance, FEW_POINTS, failed.direction).everywhere(is_steady) is False


def lies_in_flat_outputs(mismatch: Mismatch) -> bool:
    """Tell whether all of the gap is in outputs that did not move. Adding a large number can round a change away."""
    function, failed = mismatch.function, mismatch.probe
    upstream = failed.upstream * ~failed.slopes.flat
    if mismatch.only_here or not failed.slopes.flat.any():
        return False
    return not probe_with(
        function, failed.direction, upstream, function.gradient(upstream), failed.slopes, mismatch.sizes.floor
    ).mismatch
