"""A forward-mode rule against the two oracles that there are for it: a checked backward, and finite differences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..call.repeatable import Raised
from ..compat import torch_messages
from ..util.precision import TOLERANCE, Array, dot, norm, signs, typical
from ..util.tensors import from_array, laid_out_like, plain
from .probe import StepSizes, measure, unmeasured, weigh
from .stencil import Slopes
from .survey import BLIND_SHARE, MAX_APART
from .tolerances import MARGIN
from .vector import VectorFunction, flatten
from .verify import nudge_distance

PROJECTIONS = 3
LONE_MARGIN = 16.0  # bounds, for one output among many: some of them come out too tight by chance
NEARBY_POINTS = 2


@dataclass(frozen=True)
class WrongTangent:
    function: VectorFunction
    moved: Sequence[int]  # the inputs that had a tangent
    tangent: Array  # of the outputs, by the rule
    slopes: Slopes | None  # None if only backward could tell
    wrong: Array


class UnresolvedTangent(Exception):
    """Neither oracle can tell."""


def groups(function: VectorFunction) -> Iterator[list[int]]:
    """Each input alone, so that a fault has a name and absent tangents are tried, and then all together."""
    movable = function.movable
    yield from ([i] for i in movable[:MAX_APART])
    if len(movable) > 1:
        yield movable


def push_forward(function: VectorFunction, direction: Array) -> Array:
    """The tangents of the outputs. An input that does not move gets no tangent.

    Dual tensors come first, since torch.func.jvp refuses a Function whose forward takes ctx, and a rule in NumPy. But a
    rule that itself calls torch.func.jvp can run only under that.
    """
    try:
        return _push_forward(function, direction, _with_duals)
    except Raised as raised:
        if not torch_messages.says(raised.error, torch_messages.NESTED_FORWARD_MODE):
            raise
        try:
            return _push_forward(function, direction, torch.func.jvp)
        except Raised as again:
            raise raised if torch_messages.says(again.error, torch_messages.NEEDS_SETUP_CONTEXT) else again from None


def _push_forward(function: VectorFunction, direction: Array, jvp: Callable[..., Any]) -> Array:
    subject = function.subject
    places = [i for i, slot in enumerate(subject.slots) if slot.differentiable]
    moving = {i: direction[span] for i, span in zip(places, function.spans, strict=True) if direction[span].any()}
    if not moving:
        return np.zeros(function.live.shape)
    with subject.entered() as invocation:

        def call(*duals: Tensor) -> tuple[Tensor, ...]:
            # A dual is a view, which may not be written to.
            given = {
                i: dual.clone() if subject.clones_arguments else dual for i, dual in zip(moving, duals, strict=True)
            }
            outputs = invocation.forward([given.get(i, tensor) for i, tensor in enumerate(invocation.passed)])
            return tuple(outputs[i] for i in function.kept)

        primals = tuple(invocation.passed[i] for i in moving)
        tangents = (
            laid_out_like(plain(t), from_array(part, t)) for t, part in zip(primals, moving.values(), strict=True)
        )
        pairs = zip(*jvp(call, primals, tuple(tangents)), strict=True)
        flat = flatten([torch.zeros_like(o) if t is None else t.to(o.dtype) + torch.zeros_like(o) for o, t in pairs])
    return np.where(function.live, flat, 0)


def _with_duals(
    call: Callable[..., Sequence[Tensor]], primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Sequence[Tensor], list[Tensor | None]]:
    with forward_ad.dual_level():
        outputs = call(*map(forward_ad.make_dual, primals, tangents))
        return outputs, [forward_ad.unpack_dual(output).tangent for output in outputs]


@dataclass(frozen=True)
class TangentJudge:
    rng: np.random.Generator
    lowest_precision: torch.dtype  # the narrowest dtype that the values pass through
    floor: float  # the relative gap that is no fault
    has_backward: bool  # which has been checked, or whose fault is waived

    def find(self, function: VectorFunction, moved: Sequence[int]) -> WrongTangent | None:
        """A rule is right if it is backward's transpose, which covers a surrogate, or if it gives the slopes."""
        direction = function.direction(self.rng, moved)
        tangent = push_forward(function, direction)
        if self._transposes_backward(function, direction, tangent, max(self.floor, TOLERANCE[self.lowest_precision])):
            return None
        sizes = replace(StepSizes.of(function.precision), floor=max(function.precision.floor, self.floor))
        slopes = measure(function, direction, sizes)
        wrong = self._wrong(function, tangent, slopes, sizes)
        here = WrongTangent(function, moved, tangent, slopes, wrong)
        if not wrong.any() and _resolves(function, slopes):
            return None
        # No tie excuses a gap where backward does give the slopes.
        if wrong.any() and self._backward_gives(function, direction, slopes, wrong, sizes):
            return here
        return self._nearby(here, direction, sizes)

    def _nearby(self, here: WrongTangent, direction: Array, sizes: StepSizes) -> WrongTangent | None:
        found = []
        for _ in range(NEARBY_POINTS):
            function = here.function.perturbed(self.rng, nudge_distance(sizes), direction) or here.function
            tangent, slopes = push_forward(function, direction), measure(function, direction, sizes)
            wrong = self._wrong(function, tangent, slopes, sizes)
            if self._transposes_backward(
                function, direction, tangent, 4 * max(self.floor, TOLERANCE[self.lowest_precision])
            ):
                return None
            if wrong.any():
                if self._other_steps_agree(function, direction, tangent, sizes, wrong):
                    return None
                found.append(WrongTangent(function, here.moved, tangent, slopes, wrong))
            elif _resolves(function, slopes):
                return None
            elif self.has_backward and not self._transposes_backward(function, direction, tangent, _gross(self)):
                found.append(WrongTangent(function, here.moved, tangent, None, wrong))
            else:
                raise UnresolvedTangent
        return here if here.wrong.any() else found[0]

    def _transposes_backward(self, function: VectorFunction, direction: Array, tangent: Array, slack: float) -> bool:
        if not self.has_backward or not np.isfinite(tangent).all():
            return False
        # A wrong factor adds up where the signs follow the tangent's, and a wrong element shows in either.
        for way in (np.where(tangent < 0, -1, 1), signs(self.rng, tangent.size)):
            upstream = function.rounded(np.abs(function.random_upstream(self.rng)) * way)
            if (terms := _pulled_back(function, direction, upstream)) is None:
                return False
            size = abs(terms.sum()) + norm(terms) + norm(upstream * tangent)
            if not abs(dot(upstream, tangent) - terms.sum()) <= slack * size / 2:
                return False
        return True

    def _wrong(self, function: VectorFunction, tangent: Array, slopes: Slopes, sizes: StepSizes) -> Array:
        """The outputs that are off, if any is by itself or their projection is."""
        known = function.live & np.isfinite(slopes.bound)
        scale = np.abs(slopes.value) + typical(np.abs(slopes.value) * known)
        gaps = np.where(known, np.nan_to_num(np.abs(tangent - slopes.value), nan=np.inf), 0)
        bounds = slopes.bound + sizes.floor * scale
        if (lone := np.asarray(gaps > LONE_MARGIN * bounds)).any():
            return np.asarray(gaps > MARGIN * bounds)
        clear = np.where(np.abs(slopes.value) > MARGIN * slopes.bound, np.sign(slopes.value), 0)
        for way in (clear, *(signs(self.rng, tangent.size) for _ in range(PROJECTIONS))):
            upstream = weigh(function, slopes, np.abs(function.random_upstream(self.rng)) * way)
            (numeric, bound), terms = slopes.project(upstream), np.where(upstream == 0, 0, tangent) * upstream
            if abs(terms.sum() - numeric) > MARGIN * (bound + sizes.floor * (abs(numeric) + norm(terms))):
                return np.asarray(gaps > bounds)
        return lone

    def _backward_gives(
        self, function: VectorFunction, direction: Array, slopes: Slopes, wrong: Array, sizes: StepSizes
    ) -> bool:
        upstream = function.random_upstream(self.rng) * (wrong & ~slopes.rough)
        terms = _pulled_back(function, direction, upstream) if self.has_backward and upstream.any() else None
        numeric, bound = slopes.project(upstream)
        return terms is not None and abs(terms.sum() - numeric) <= bound + sizes.floor * norm(terms)

    def _other_steps_agree(
        self, function: VectorFunction, direction: Array, tangent: Array, sizes: StepSizes, wrong: Array
    ) -> bool:
        """An iterative solver is a fine staircase, on which short steps agree on a wrong slope."""
        for step in sizes.steps[: sizes.steps.index(sizes.best)][::-1]:
            slopes = function.slopes(direction, step)
            tight = slopes.bound[wrong] <= function.precision.loosest * np.abs(slopes.value[wrong])
            if tight.mean() > 0.5 and not self._wrong(function, tangent, slopes, sizes).any():
                return True
        return False


def _gross(judge: TangentJudge) -> float:
    return max(16 * judge.floor, 4 * TOLERANCE[judge.lowest_precision], 1e-2)


def _pulled_back(function: VectorFunction, direction: Array, upstream: Array) -> Array | None:
    try:
        return np.where(direction == 0, 0, function.gradient(upstream)) * direction
    except Raised:
        return None


def _resolves(function: VectorFunction, slopes: Slopes) -> bool:
    """Whether a tangent that is off by as much as a pass must notice would have shown."""
    if unmeasured(function, slopes)[function.live].mean() > BLIND_SHARE:
        return False
    if function.subject.dtype == torch.float64 and not slopes.rough[function.live].any():
        return True
    known = function.live & np.isfinite(slopes.bound) & ~slopes.flat
    strength = np.abs(slopes.value[known]) / np.maximum(slopes.bound[known], 1e-300)
    return not known.any() or bool(strength.sum() * function.precision.loosest > MARGIN * np.sqrt(known.sum()))
