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
from ...call.repeatable import Raised
from ...call.rewrites import inlined
from ...call.targets import Target
from ...explain.gradient import Wrong
from ...numeric.closeness import rms
from ...numeric.kinks import Outside
from ...numeric.probe import StepSizes, along, probe, unmeasured
from ...numeric.survey import Agreement, Mismatch
from ...numeric.tolerances import MARGIN
from ...numeric.vector import VectorFunction
from ...numeric.verify import nudge_distance
from ...numeric.widening import widen
from ...util import source
from ...util.precision import HARMLESS, dot, norm
from ...util.source import Site
from ...util.tensors import cloned, from_array, real_size, to_array
from ...util.trees import map_tensors, named_leaves
from ..protocol import Context
from .measuring import held_whole, measure_gradient

CANCELLING = "cancelling"  # the key under which the context keeps the calls whose errors cancel
RIGHT_ALONE = "right alone"
MOSTLY = 8.0  # times the gap that the whole has
MAX_OTHERS, DIRECTIONS = 8, 4
VISIBLE = 4.0  # times the gap at which the whole would fail


def cancels(target: Target, wrong: Wrong, index: int, context: Context) -> bool:
    """Whether the whole is far nearer to right than an error of this size in that input would leave it."""
    if getattr(wrong, "apart", False) or not _is_exercised(target, wrong):
        return False
    only_here = isinstance(wrong, Outside) or getattr(wrong, "only_here", False)
    share = (
        1.0 if isinstance(wrong, Outside) else min((wrong.probe if isinstance(wrong, Mismatch) else wrong).share, 1.0)
    )

    def shows(spared: Collection[Hashable]) -> bool:
        disturb, rng = functools.partial(_disturb, index, share, spared), context.rng("cancelling")
        views = _views_of_the_whole(context, rng, only_here=only_here)
        return any(_shows_cancelling(view, target, disturb, context, rng, only_here=only_here) for view in views)

    with contextlib.suppress(Raised):
        # Calls of the same Function that are right have no error to cancel, and must not vouch for this one.
        if shows(()) and (not (right := _right_calls(target, context)) or shows(right)):
            context.cache.setdefault(CANCELLING, {})[target.identity] = target.call
            return True
    return False


def _kind(site: Site | None, args: Any, kwargs: Any) -> Hashable:
    leaves = (leaf for _, leaf in named_leaves((args, kwargs)) if isinstance(leaf, Tensor | int | float | str))
    return site, tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)


def _right_calls(target: Target, context: Context) -> set[Hashable]:
    """The kinds of the Function's other calls that agree with finite differences."""
    known = context.cache.setdefault(RIGHT_ALONE, {})
    kinds = {
        other: _kind(other.call.site, other.run.subject.args, other.run.subject.kwargs)
        for other in (target, *context.calls.chosen())
        if other.call and other.identity == target.identity
    }
    others = [other for other, kind in kinds.items() if kind != kinds[target]]
    for other in others:
        if other not in known:
            judged = measure_gradient(other, other.run.subject, context.rng("gradient"))
            known[other] = isinstance(judged.judgement, Agreement)
    return {kinds[other] for other in others if known[other]}


def _views_of_the_whole(context: Context, rng: np.random.Generator, *, only_here: bool) -> Iterator[VectorFunction]:
    """One output can drown another, and at a tie even a right gradient has a gap."""
    run, subject = context.whole.run, held_whole(context)
    wide = widen(run, run.subject)
    function = VectorFunction(subject.upcast_inputs(wide.subject.dtype) if wide else subject)
    yield function
    yield from function.outputs_apart()
    if not only_here and (nearby := function.perturbed(rng, nudge_distance(StepSizes.of(function.precision)))):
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
    disturbed = function.gradient(first.upstream, edited(function.source, target.identity, disturb))
    effect = norm((disturbed - first.gradient) * first.direction)
    if not effect > VISIBLE * MARGIN * (
        first.bound + HARMLESS[run.lowest_precision] * norm(first.gradient * first.direction)
    ):
        return False
    # A gap in the whole may be another Function's doing, so each is mended in turn.
    others = dict.fromkeys(call.callee.identity for call in run.calls if call.callee.identity != target.identity)
    mended = (function.gradient(first.upstream, inlined(function.source, other)) for other in list(others)[:MAX_OTHERS])
    for gradient in itertools.chain([first.gradient], mended):
        # One direction may miss an error by chance.
        more = (along(function, function.direction(rng, function.movable), first, sizes) for _ in range(DIRECTIONS - 1))
        if all(MOSTLY * abs(dot(gradient, p.direction) - p.numeric) < effect for p in itertools.chain([first], more)):
            return True
    return False


def _is_exercised(target: Target, wrong: Wrong) -> bool:
    """A backward that is right only because `sum` sends it the same number everywhere has no error that cancels."""
    upstream = wrong.function.flat_upstream(target.run.upstream)
    if norm(wrong.function.gradient(np.zeros_like(upstream))) > 0:  # nor has one that ignores what it is sent
        return False
    if not isinstance(wrong, Mismatch) or np.ptp(upstream) > 0:
        return True
    return probe(wrong.function, wrong.probe.direction, upstream, replace(wrong.sizes), weighted=True).mismatch


def _disturb(
    index: int,
    share: float,
    spared: Collection[Hashable],
    apply: Callable[..., Any],
    cls: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """Add noise to the gradient that the call returns for one of its differentiable arguments."""
    tensors = {id(t): t for _, t in named_leaves((args, kwargs)) if isinstance(t, Tensor) and t.requires_grad}
    if index >= len(tensors) or not torch.is_grad_enabled() or _kind(source.here(), args, kwargs) in spared:
        return apply(*args, **kwargs)
    chosen = list(tensors.values())[index]

    def noisy(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        noise = from_array(np.random.default_rng(0).normal(size=real_size(gradient)), gradient)
        return gradient + (noise * share * rms(to_array(gradient))).to(gradient)

    stand_in = cloned(chosen)
    stand_in.register_hook(noisy)
    args, kwargs = map_tensors((args, kwargs), lambda tensor: stand_in if tensor is chosen else tensor)
    return apply(*args, **kwargs)
