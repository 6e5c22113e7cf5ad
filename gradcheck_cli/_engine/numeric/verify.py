"""From probes to a verdict: backward agrees with finite differences, disagrees, or cannot be judged by them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Raised
from ..util.precision import DIFFERENCING, dot, epsilon, narrowest, norm
from .probe import StepSizes, central, probe, probe_with, weighed
from .survey import Agreement, Judgement, Mismatch, Survey, Unresolved
from .tolerances import MARGIN
from .vector import VectorFunction

MAX_NUDGES = 3
UPSTREAM_SCALE = 2.0**8
TIE_TRIALS = 12  # all of them pick the same side of a three-way tie once in 500,000 times

_NEARBY = "the output is not smooth here, as at a kink or a tie, so the gradient was checked at nearby points"
_ROUNDED = (
    "the gradient is lost in backward's own rounding, since its terms cancel or underflow; "
    "use better scaled inputs, or let the code run in a wider dtype"
)
_MIXED = (
    "finite differences disagree with backward at some nearby points and agree at others; "
    "choose inputs away from kinks and ties, or give a reference"
)


def verify(
    function: VectorFunction,
    rng: np.random.Generator,
    resolutions: Sequence[torch.dtype],
    upstream: Sequence[Tensor] | None = None,
    floor: float = 0,
) -> Judgement:
    """All outputs together, and then each alone. `upstream` leads the first probe. `floor` is a gap to tolerate.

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
    doubt = next((result for result in results if isinstance(result, Unresolved)), None)
    return doubt or _combined([result for result in results if isinstance(result, Agreement)] or [joint])  # type: ignore[list-item]


def _is_right_with_the_others(function: VectorFunction, mismatch: Mismatch, rng: np.random.Generator) -> bool:
    """Whether what this output adds to the gradient is right, once the others have upstream gradients too."""
    alone, failed = mismatch.function, mismatch.probe
    everything = VectorFunction(replace(alone.source, left_out=function.subject.left_out), alone.native)
    own, others = everything.flat_upstream(alone.upstream_tensors(failed.upstream)), everything.random_upstream(rng)
    others[own != 0] = 0
    added = everything.gradient(others + own) - everything.gradient(others)
    return abs(dot(added, failed.direction) - failed.numeric) < failed.gap / 4


def _combined(agreements: list[Agreement]) -> Agreement:
    return Agreement(
        max((one.sensitivity for one in agreements if one.sensitivity is not None), default=None),
        tuple(dict.fromkeys(note for one in agreements for note in one.notes)),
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
        return Agreement(None, ("there are no finite elements to differentiate",), exact=True)
    lowest_precision = narrowest(resolutions[i] for i in original.kept)
    sizes = StepSizes.of(original.precision)
    sizes.floor = max(sizes.floor, floor)
    if epsilon(lowest_precision) > epsilon(original.subject.dtype):  # a fine step would not move such an output
        sizes.best = max(step for step in sizes.steps if step <= DIFFERENCING[lowest_precision].start + 2)
    first = None if upstream is None else original.flat_upstream(upstream)
    first = first if first is not None and first.any() and np.isfinite(first).all() else None
    function, survey, notes, nudges = original, Survey(original, rng, sizes, lowest_precision), [], 0
    while True:
        mismatch = survey.run(function, first if function is original else None)
        mismatch = mismatch or (survey.run_apart(function) if function is original else None)
        nearby = None
        if mismatch is not None:
            if (other := _other_steps(mismatch, rng)) is not None:
                notes.append(
                    f"the forward pass is irregular at other scales, so steps near {2.0**-other.best:.0e} were used"
                )
                survey = Survey(function, rng, other, lowest_precision)
                continue
            nearby = function.perturbed(rng, nudge_distance(survey.sizes), mismatch.probe.direction)
            if nearby is None or _persists(mismatch, nearby, rng):
                return Unresolved(_ROUNDED) if _is_own_rounding(mismatch, nearby or function, rng) else mismatch
            least = max(2.0**-10, 16 * epsilon(function.subject.dtype))
            if any(
                _wrong_only_here(mismatch, rng, far) for far in dict.fromkeys((least, nudge_distance(survey.sizes)))
            ):
                return replace(mismatch, only_here=True)
            survey = Survey(nearby, rng, survey.sizes, lowest_precision)
        conclusion = survey.conclusion(function)
        covered = isinstance(conclusion, Agreement) and (nudges > 0 or survey.blind.mean() < 1e-3)
        noisy = (
            isinstance(conclusion, Unresolved) and nudges > 0 and not survey.blind.any()
        )  # another point will not help
        if mismatch is None and (covered or noisy or nudges == MAX_NUDGES):
            break
        if nudges == MAX_NUDGES:
            return Unresolved(_MIXED)
        nudges += 1
        if (
            nearby := nearby or original.perturbed(rng, nudge_distance(survey.sizes) if nudges == 1 else 2.0**-4)
        ) is None:
            break
        function = nearby
    if isinstance(conclusion, Unresolved):
        return conclusion
    if function is not original and (mismatch := _on_the_other_side(original, function, survey.sizes, rng)):
        return mismatch
    notes += [_NEARBY] * bool(nudges)
    return replace(conclusion, notes=(*notes, *conclusion.notes), nearby=nudges > 0)


def _on_the_other_side(
    original: VectorFunction, checked: VectorFunction, sizes: StepSizes, rng: np.random.Generator
) -> Mismatch | None:
    """A kink has two sides, and backward may be right on only one."""
    side = np.nan_to_num(np.sign(original.point - checked.point))
    if (other := original.perturbed(rng, nudge_distance(sizes), side=side)) is None:
        return None
    result = probe(other, other.direction(rng, other.movable), other.random_upstream(rng), sizes := replace(sizes))
    if not result.mismatch or _other_steps(mismatch := Mismatch(other, result, sizes), rng):
        return None
    again = original.perturbed(rng, nudge_distance(sizes), side=side)
    real = again is not None and _persists(mismatch, again, rng) and not _is_own_rounding(mismatch, again, rng)
    return mismatch if real else None


def nudge_distance(sizes: StepSizes) -> float:
    """Far enough that the samples do not reach back to the kink."""
    return float(np.clip(2.0 ** (6 - sizes.best), 2.0**-10, 2.0**-3))


def _other_steps(mismatch: Mismatch, rng: np.random.Generator) -> StepSizes | None:
    """Steps that measure another slope, and confirm backward: an iterative solver is a fine staircase."""
    function, failed, sizes = mismatch.function, mismatch.probe, mismatch.sizes
    here = sizes.steps.index(sizes.best)
    finer = sizes.steps[here + 1 : here + 3]
    upstream = np.where(failed.upstream == 0, function.random_upstream(rng), np.sign(failed.upstream))
    for step in (*sizes.steps[:here][::-1], *finer):
        if failed.gap > 64 * failed.bound:  # two calls are enough to see that this step is no nearer to backward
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
    """Whether the gap is there at a nearby point too. At a tie, even a right gradient has one."""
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
        if result.mismatch or (alike and 0.6 < ratio < 1.6 and result.gap > result.bound / 2):
            return True
    return False


def _wrong_only_here(mismatch: Mismatch, rng: np.random.Generator, distance: float) -> bool:
    """Whether backward gives the measured slope on every side of the point, so that there is no kink to excuse it.

    The sides must agree element by element too: tied elements that happen to move alike give one slope.
    """
    failed, first = mismatch.probe, None
    for _ in range(TIE_TRIALS):
        nearby = mismatch.function.perturbed(rng, distance, failed.direction)
        if nearby is None or nearby.centre.size != failed.upstream.size:
            return False
        terms = nearby.gradient(failed.upstream) * failed.direction
        first = terms if first is None else first
        if not (abs(terms.sum() - failed.numeric) < failed.gap / 8 and norm(terms - first) < failed.gap / 4):
            return False
    return True


def _is_own_rounding(mismatch: Mismatch, generic: VectorFunction, rng: np.random.Generator) -> bool:
    """Whether backward's answer is as uncertain as the gap is wide. `generic` is a point that lies on no kink."""
    function, failed = mismatch.function, mismatch.probe
    dtypes = [value.dtype for value in (*(function.native or function.subject).inputs, *function.outputs)]
    if torch.float16 in dtypes:
        scaled = dot(function.gradient(failed.upstream * UPSTREAM_SCALE), failed.direction) / UPSTREAM_SCALE
        if abs(scaled - failed.numeric) < failed.gap / 4:
            return True
    if generic.centre.size != failed.upstream.size:
        return False
    here = dot(generic.gradient(failed.upstream), failed.direction)
    for _ in range(2):
        other = generic.perturbed(rng, 2 * epsilon(function.subject.dtype), failed.direction)
        if other is None or other.centre.size != failed.upstream.size:
            break
        if abs(dot(other.gradient(failed.upstream), failed.direction) - here) > failed.gap / 4:
            return True
    return False


def lies_in_flat_outputs(mismatch: Mismatch) -> bool:
    """Whether all of the gap is in outputs that did not move. Adding a large number can round their change away."""
    function, failed = mismatch.function, mismatch.probe
    upstream = failed.upstream * ~failed.slopes.flat
    if mismatch.only_here or not failed.slopes.flat.any():
        return False
    return not probe_with(
        function, failed.direction, upstream, function.gradient(upstream), failed.slopes, mismatch.sizes.floor
    ).mismatch
