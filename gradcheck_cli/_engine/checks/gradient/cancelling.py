"""Two Functions can be wrong alone and right together, as when they pass each other gradients in a tangent space."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...call.edits import CallEdit, edited
from ...call.hold import ConstantOp, held
from ...call.repeatable import Raised, RepeatableCall
from ...call.rewrites import inlined
from ...call.targets import Target
from ...messages.graph import cancels
from ...numeric.closeness import rms
from ...numeric.decision import Wrong, judge
from ...numeric.judgements import Mismatch
from ...numeric.kinks import Outside
from ...numeric.probe import StepSizes, along, probe, unmeasured
from ...numeric.tolerances import MARGIN, VISIBLE
from ...numeric.vector import VectorFunction
from ...numeric.verify import move_distance
from ...numeric.widening import widen
from ...util import source
from ...util.precision import HARMLESS, dot, norm
from ...util.source import Site
from ...util.tensors import cloned, from_array, real_size, to_array
from ...util.trees import map_tensors, named_leaves
from ..protocol import Context, Fault, WrongInput

MOSTLY = 8.0  # the error that cancels is at least this many times the gap that the whole has
MAX_OTHERS = 8  # Functions that are mended in turn
SHARE_PROBES = 3
DIRECTIONS = 4  # one may miss an error by chance


def wrong_input(target: Target, wrong: Wrong, index: int) -> WrongInput:
    """Describe a call's error for whoever can tell whether it cancels."""
    if isinstance(wrong, Outside):
        share, only_here = 1.0, True
    elif isinstance(wrong, Mismatch):
        only_here = wrong.only_here
        share = wrong.probe.share if only_here else _share_of_the_error(target, wrong.function, wrong.sizes, index)
    else:
        sizes, only_here = StepSizes.of(wrong.function.precision), False
        share = min(wrong.share, _share_of_the_error(target, wrong.function, sizes, index))
    could_cancel = functools.partial(_could_cancel, target, wrong)
    return WrongInput(index, target.run.subject.names[index], min(share, 1.0), only_here, could_cancel)


def _share_of_the_error(target: Target, function: VectorFunction, sizes: StepSizes, index: int) -> float:
    """Return how much of one input's gradient is wrong, for the upstream gradient that the call really got.

    An error that hardly shows there is small, and the whole cannot show that it cancels.
    """
    rng, upstream = np.random.default_rng(0), function.flat_upstream(target.run.upstream)
    try:
        directions = (function.direction(rng, [index]) for _ in range(SHARE_PROBES))
        probes = [probe(function, direction, upstream, replace(sizes), weighted=True) for direction in directions]
    except Raised:
        return 0.0
    return rms(np.nan_to_num([one.share * max(1 - one.bound / one.gap, 0) if one.gap else 0.0 for one in probes]))


def cancels_in_the_whole(target: Target, fault: Fault, context: Context) -> str | None:
    """Excuse a call of a case, if the whole is far nearer to right than an error of this size would leave it."""
    wrong = fault.wrong_input
    if target is context.whole or target.call is None or wrong is None or not wrong.could_cancel():
        return None

    def shows(kinds: Collection[Hashable] | None) -> bool:
        disturb, rng = functools.partial(disturbed, wrong, kinds), context.rng("cancelling")
        views = _views_of_the_whole(context, rng, only_here=wrong.only_here)
        return any(_shows_cancelling(view, target, disturb, context, rng, only_here=wrong.only_here) for view in views)

    with contextlib.suppress(Raised):
        # Calls of the same Function that are right have no error to cancel, and must not vouch for this one.
        if shows({kind_at(target)}) or (shows(None) and shows(_wrong_kinds(target, context))):
            context.memo.cancelling[target.identity] = target.call
            return cancels(target.name)
    return None


def kind_at(target: Target) -> Hashable:
    """Return what `disturbed` knows the calls like this one by."""
    assert target.call is not None
    return _kind(target.call.site, target.run.subject.args, target.run.subject.kwargs)


def _kind(site: Site | None, args: Any, kwargs: Any) -> Hashable:
    leaves = (leaf for _, leaf in named_leaves((args, kwargs)) if isinstance(leaf, Tensor | int | float | str))
    return site, tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)


def _wrong_kinds(target: Target, context: Context) -> set[Hashable]:
    """Return the kinds of the Function's calls that are wrong by themselves."""
    known = context.memo.wrong_alone
    known[target] = True
    for other in context.calls.chosen():
        if other.identity == target.identity and other not in known:
            known[other] = judge(other, other.run.subject, context.rng).verdict == "fail"
    return {kind_at(other) for other, is_wrong in known.items() if is_wrong and other.identity == target.identity}


def held_whole(target: Target, context: Context) -> RepeatableCall:
    """Return the whole case with the waived values held constant, and those that torch cuts by design."""
    by_design = {ConstantOp.of_cut(cut) for cut in target.run.trace.cuts if cut.cause.by_design}
    return held(target.run.subject, context.holds | by_design)


def _views_of_the_whole(context: Context, rng: np.random.Generator, *, only_here: bool) -> Iterator[VectorFunction]:
    """Yield the whole, each output alone since one can drown another, and a nearby point since a tie has a gap."""
    run, subject = context.whole.run, held_whole(context.whole, context)
    wide = widen(run, run.subject)
    function = VectorFunction(subject.upcast_inputs(wide.subject.dtype) if wide else subject)
    yield function
    yield from function.outputs_apart()
    if not only_here and (nearby := function.perturbed(rng, move_distance(StepSizes.of(function.precision)))):
        yield nearby


def _shows_cancelling(
    function: VectorFunction,
    target: Target,
    disturb: CallEdit,
    context: Context,
    rng: np.random.Generator,
    *,
    only_here: bool,
) -> bool:
    run, sizes = context.whole.run, StepSizes.of(function.precision)
    first = probe(function, function.direction(rng, function.movable), function.random_upstream(rng), sizes)
    if only_here and unmeasured(function, first.slopes).any():
        return False
    noisy = function.gradient(first.upstream, edited(function.source, target.identity, disturb))
    effect = norm((noisy - first.gradient) * first.direction)
    if not effect > VISIBLE * MARGIN * (
        first.bound + HARMLESS[run.lowest_precision] * norm(first.gradient * first.direction)
    ):
        return False
    # A gap in the whole may be another Function's doing, so each is mended in turn.
    others = dict.fromkeys(call.callee.identity for call in run.calls if call.callee.identity != target.identity)
    mended = (function.gradient(first.upstream, inlined(function.source, other)) for other in list(others)[:MAX_OTHERS])
    for gradient in itertools.chain([first.gradient], mended):
        more = (along(function, function.direction(rng, function.movable), first, sizes) for _ in range(DIRECTIONS - 1))
        if all(MOSTLY * abs(dot(gradient, p.direction) - p.numeric) < effect for p in itertools.chain([first], more)):
            return True
    return False


def _could_cancel(target: Target, wrong: Wrong) -> bool:
    """Rule out the errors that are hidden and not cancelled, as when `sum` sends the same number everywhere."""
    if not isinstance(wrong, Outside) and wrong.apart:
        return False
    upstream = wrong.function.flat_upstream(target.run.upstream)
    if norm(wrong.function.gradient(np.zeros_like(upstream))) > 0:  # it ignores what it is sent
        return False
    if not isinstance(wrong, Mismatch) or np.ptp(upstream) > 0:
        return True
    return probe(wrong.function, wrong.probe.direction, upstream, replace(wrong.sizes), weighted=True).mismatch


def disturbed(
    wrong: WrongInput,
    kinds: Collection[Hashable] | None,
    apply: Callable[..., Any],
    cls: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """Add noise as large as the error to the gradient of the wrong input, in the calls of these kinds or in all."""
    tensors = {id(t): t for _, t in named_leaves((args, kwargs)) if isinstance(t, Tensor) and t.requires_grad}
    is_spared = kinds is not None and _kind(source.here(), args, kwargs) not in kinds
    if wrong.index >= len(tensors) or not torch.is_grad_enabled() or is_spared:
        return apply(*args, **kwargs)
    chosen = list(tensors.values())[wrong.index]

    def noisy(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        noise = from_array(np.random.default_rng(0).normal(size=real_size(gradient)), gradient)
        return gradient + (noise * wrong.share * rms(to_array(gradient))).to(gradient)

    stand_in = cloned(chosen)
    stand_in.register_hook(noisy)
    args, kwargs = map_tensors((args, kwargs), lambda tensor: stand_in if tensor is chosen else tensor)
    return apply(*args, **kwargs)
