"""A forward-mode rule, turned into the backward of another call, so that the one judge can judge it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..call.repeatable import Meter, Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import as_if_outermost, observe
from ..compat import torch_messages
from ..trace.recorder import Recorder
from ..util.precision import Array, dot, norm, signs
from ..util.tensors import from_array, laid_out_like, plain, to_array
from .closeness import finite
from .judgements import Mismatch
from .probe import StepSizes, measure
from .stencil import Slopes
from .survey import MAX_APART
from .vector import VectorFunction, flatten

DIRECTIONS = 2  # for each group of inputs. An error seldom cancels in the sum along both


@dataclass(frozen=True)
class WrongTangent:
    function: VectorFunction
    moved: Sequence[int]  # the inputs that had a tangent
    tangent: Array  # of the outputs, by the rule
    slopes: Slopes | None  # None if only backward could tell
    wrong: Array


def groups(function: VectorFunction) -> Iterator[list[int]]:
    """Yield each input alone, so that a fault has a name and absent tangents are tried, and then all together."""
    movable = function.movable
    yield from ([i] for i in movable[:MAX_APART])
    if len(movable) > 1:
        yield movable


def push_forward(function: VectorFunction, direction: Array) -> Array:
    """Return the tangents of the outputs. An input that does not move gets no tangent.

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


def transposes_backward(function: VectorFunction, direction: Array, slack: float, rng: np.random.Generator) -> bool:
    """Tell whether the rule and backward are the same linear map along this direction, up to a relative slack."""
    tangent = push_forward(function, direction)
    if not np.isfinite(tangent).all():
        return False
    # A wrong factor adds up where the signs follow the tangent's, and a wrong element shows in either.
    for way in (np.where(tangent < 0, -1, 1), signs(rng, tangent.size)):
        upstream = function.rounded(np.abs(function.random_upstream(rng)) * way)
        try:
            terms = np.where(direction == 0, 0, function.gradient(upstream)) * direction
        except Raised:
            return False
        size = abs(terms.sum()) + norm(terms) + norm(upstream * tangent)
        if not abs(dot(upstream, tangent) - terms.sum()) <= slack * size / 2:
            return False
    return True


class AlongDirections:
    """The map from a few distances, each along one direction in the inputs, to the function's outputs there.

    Its backward multiplies the upstream gradient with the tangents that the rule gives for those directions.
    """

    def __init__(self, function: VectorFunction, moved: Sequence[int], rng: np.random.Generator) -> None:
        self._function, self._moved = function, moved
        self.directions = [function.direction(rng, moved) for _ in range(DIRECTIONS)]
        self._tangents: dict[bytes, list[Array]] = {}  # at the latest point, for any upstream gradient

    def target(self, rng: np.random.Generator) -> Target:
        distances = torch.zeros(DIRECTIONS, dtype=self._function.subject.dtype, requires_grad=True)
        # Its own meter, since every call of it makes calls that the function's meter counts.
        subject = RepeatableCall.of(lambda distances: _Along.apply(self, distances), (distances,), {}, Meter())
        return Target(observe(subject, rng, Recorder(samples=False)))

    def at(self, distances: Tensor) -> VectorFunction:
        shifts = (
            distance * direction for distance, direction in zip(to_array(distances), self.directions, strict=True)
        )
        return self._function.at(self._function.point + sum(shifts))

    def gradient(self, distances: Tensor, upstream: Sequence[Tensor]) -> Tensor:
        if (key := to_array(distances).tobytes()) not in self._tangents:
            function = self.at(distances)
            self._tangents = {key: [push_forward(function, direction) for direction in self.directions]}
        return torch.tensor([dot(flatten(upstream), tangent) for tangent in self._tangents[key]], dtype=distances.dtype)

    def worst(self, mismatch: Mismatch) -> WrongTangent:
        """Compare the tangents with the slopes output by output, along the direction in which they differ most."""
        function, found = self.at(mismatch.function.inputs[0]), []
        for direction in self.directions:
            tangent, slopes = (
                push_forward(function, direction),
                measure(function, direction, StepSizes.of(function.precision)),
            )
            gaps = np.nan_to_num(np.abs(tangent - slopes.value), nan=np.inf) * np.isfinite(slopes.bound)
            found.append(
                (norm(finite(gaps)), WrongTangent(function, self._moved, tangent, slopes, gaps > slopes.bound))
            )
        return max(found, key=lambda pair: pair[0])[1]


class _Along(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, along: AlongDirections, distances: Tensor) -> Any:
        ctx.along = along
        ctx.save_for_backward(distances)
        with as_if_outermost():
            return tuple(output.clone() for output in along.at(distances).outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        with as_if_outermost():
            return None, ctx.along.gradient(*ctx.saved_tensors, upstream)
