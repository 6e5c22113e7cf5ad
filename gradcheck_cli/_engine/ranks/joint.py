"""The shares of all ranks as one function, which the leading rank can measure like any other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..call.repeatable import Meter, Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import TracedRun, as_if_outermost, observe
from ..compat.bugs import OWN_CODE
from ..trace.facts import Call, Callee
from ..trace.recorder import Recorder
from ..util.precision import dtype_name, narrowest
from ..util.randomness import probe_generator
from ..util.tensors import laid_out_like
from .dtensors import Holders
from .link import sendable
from .lockstep import in_step
from .view import RankView

T = TypeVar("T")
SUMMED = -1  # in place of a rank: the gradient of a shared input is the sum of its holders'


@sendable
@dataclass(frozen=True)
class Piece:
    """An input or an output of the joint function."""

    name: str
    holders: Holders


@sendable
@dataclass(frozen=True)
class Order:
    """What the leader asks of one rank."""

    inputs: tuple[Tensor, ...]
    upstream: tuple[Tensor, ...] | None
    widened: str | None
    traced: bool


@sendable
@dataclass(frozen=True)
class Reply:
    outputs: tuple[Tensor, ...] = ()
    gradients: tuple[Tensor | None, ...] = ()
    dtypes: tuple[str, ...] = ()  # if traced: the narrowest that values passed through, and that each pass worked in
    error: str | None = None


@sendable
@dataclass(frozen=True)
class Outline:
    """One rank's share, as the leader needs to know it."""

    inputs: tuple[Piece, ...]
    values: tuple[Tensor, ...]
    outputs: tuple[Piece | None, ...]  # None for one that is declared not differentiable
    symmetric: tuple[int, ...]
    frozen: tuple[tuple[int, Tensor], ...]


def lead(share: RankView, meter: Meter, work: Callable[["Joint"], T]) -> T:
    """Every rank calls this. The first one does the work while the others serve it, and all get its result."""
    link, subject = share.link, share.subject.with_fresh_holds()
    leader, share = link.members[0], replace(share, subject=subject)
    outline = Outline(
        tuple(Piece(name, share.holders(name)) for name in subject.names),
        tuple(subject.inputs),
        tuple(None if i in subject.left_out else Piece(n, share.holders(n)) for i, n in enumerate(share.outputs)),
        tuple(subject.symmetric),
        tuple((index, torch.from_numpy(mask)) for index, mask in subject.frozen.items()),
    )
    outlines = link.gather(outline, leader)
    if link.rank == leader:
        link.send(link.others, message := (work(Joint(share, outlines, meter)),))
    else:
        while isinstance(message := link.receive(leader), Order):
            link.gather(_obey(share, message), leader)
    result: T = message[0]
    return result


def _obey(share: RankView, order: Order) -> Reply:
    subject = share.subject.upcast_inputs(getattr(torch, order.widened)) if order.widened else share.subject
    subject = subject.with_inputs([laid_out_like(a, b) for a, b in zip(subject.inputs, order.inputs, strict=True)])
    with in_step(share.link):
        try:
            if not order.traced:
                evaluated = subject.evaluate(order.upstream)
                return Reply(tuple(evaluated.outputs), tuple(evaluated.gradients))
            run = observe(subject, probe_generator(0, "dtypes"), Recorder(samples=False))
            if run.raised:
                raise run.raised
        except Raised as raised:
            return Reply(error=f"{type(raised.error).__name__} on rank {share.link.rank}")
    dtypes = run.lowest_precision, run.working_dtype(backward=False), run.working_dtype(backward=True)
    return Reply(tuple(run.evaluation.outputs), dtypes=tuple(map(dtype_name, dtypes)))


class RankRaised(RuntimeError):
    """A rank's share of a call raised."""


class Joint:
    def __init__(self, share: RankView, outlines: dict[int, Outline], meter: Meter) -> None:
        self._share, self._outlines, self._meter = share, outlines, meter
        self.leader = share.link.rank
        self._values: dict[Piece, Tensor] = {}
        for outline in outlines.values():
            for piece, value in zip(outline.inputs, outline.values, strict=True):
                self._values.setdefault(piece, value)
        self.inputs = list(self._values)
        self.outputs = list(dict.fromkeys(piece for one in outlines.values() for piece in one.outputs if piece))
        self._narrow: dict[str | None, list[torch.dtype]] = {}  # by the dtype that the call was widened to
        self.latest: dict[int, Reply] = {}

    def label(self, piece: Piece) -> str:
        return piece.name if piece.holders == self._share.link.members else f"rank {piece.holders[0]}'s {piece.name}"

    def function(self, view: int) -> Callable[..., Any]:
        """`view` is the rank whose gradient counts for an input that it shares."""
        return lambda **inputs: _JointFunction.apply(self, view, *inputs.values())

    def observed(self, view: int, seed: int) -> TracedRun:
        named = {self.label(piece): value.clone().requires_grad_() for piece, value in self._values.items()}
        subject = RepeatableCall.of(self.function(view), (), named, self._meter)
        run = observe(subject, probe_generator(seed, "ranks"), Recorder(samples=False))
        places = [(one, [self.inputs.index(piece) for piece in one.inputs]) for one in self._outlines.values()]
        symmetric = frozenset(place[i] for one, place in places for i in one.symmetric)
        frozen = {place[i]: mask.numpy() for one, place in places for i, mask in one.frozen}
        return replace(run, subject=replace(run.subject, symmetric=symmetric, frozen=frozen))

    def target(self, run: TracedRun) -> Target:
        """Return a run of the joint function as a target. It is a hand-written call if the ranks' shares are."""
        return Target(run, self._share.call and replace(self._share.call, callee=self._as_callee(self._share.call)))

    def _as_callee(self, call: Call) -> Callee:
        """Give the call an identity that the leader's own share lacks, so that no oracle replaces that share alone."""
        return call.callee._replace(identity=self)

    def copies(self, piece: Piece, *, gradient: bool) -> dict[int, Tensor]:
        """Each holder's own, in the latest call: of an output, or of the gradient of an input."""
        found = {}
        for rank, one in self._outlines.items():
            reply = self.latest[rank]
            if not gradient and piece in one.outputs:
                found[rank] = reply.outputs[one.outputs.index(piece)]
            elif gradient and piece in one.inputs:
                given = reply.gradients[index := one.inputs.index(piece)]
                found[rank] = torch.zeros_like(one.values[index]) if given is None else given
        return found

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._ask(inputs, None)
        outputs = [next(iter(self.copies(piece, gradient=False).values())) for piece in self.outputs]
        counts = (len(piece.holders) if self._share.counts_each else 1 for piece in self.outputs)
        return [output * count for output, count in zip(outputs, counts, strict=True)]

    def backward(self, inputs: Sequence[Tensor], upstream: Sequence[Tensor], view: int) -> list[Tensor]:
        self._ask(inputs, upstream)
        copies = [self.copies(piece, gradient=True) for piece in self.inputs]
        if view == SUMMED:
            return [torch.stack(list(own.values())).sum(0) for own in copies]
        return [own.get(view, next(iter(own.values()))) for own in copies]

    def show_dtypes(self, inputs: Sequence[Tensor], *, backward: bool) -> None:
        """The leader's trace sees none of the ranks' ops, so it is shown a value that passes through their dtypes."""
        lowest_precision, *working = self._narrow[self._widened(inputs)]
        value = inputs[0].flatten()[:0].abs()
        value.to(lowest_precision), value.to(working[backward]).neg()

    def _widened(self, inputs: Sequence[Tensor]) -> str | None:
        pairs = zip(inputs, self._values.values(), strict=True)
        return next((dtype_name(new.dtype.to_real()) for new, old in pairs if new.dtype != old.dtype), None)

    def _ask(self, inputs: Sequence[Tensor], upstream: Sequence[Tensor] | None) -> None:
        link, widened = self._share.link, self._widened(inputs)
        values, given = dict(zip(self.inputs, inputs, strict=True)), dict(zip(self.outputs, upstream or ()))  # noqa: B905
        unused = torch.empty(0)
        with OWN_CODE:
            orders = {
                rank: Order(
                    tuple(values[piece].detach() for piece in one.inputs),
                    None if upstream is None else tuple(given[piece] if piece else unused for piece in one.outputs),
                    widened,
                    widened not in self._narrow,
                )
                for rank, one in self._outlines.items()
            }
            for rank in link.others:
                link.send([rank], orders[rank])
            self.latest = link.gather(_obey(self._share, orders[link.rank]), link.rank)
        for rank, reply in self.latest.items():
            if reply.error or len(reply.outputs) != len(self._outlines[rank].outputs):
                raise RankRaised(reply.error)
        if widened not in self._narrow:
            columns = zip(*(reply.dtypes for reply in self.latest.values()), strict=True)
            self._narrow[widened] = [narrowest(getattr(torch, name) for name in column) for column in columns]


class _JointFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joint: Joint, view: int, *inputs: Tensor) -> Any:
        ctx.joint, ctx.view = joint, view
        ctx.save_for_backward(*inputs)
        with as_if_outermost():
            outputs = joint.forward(inputs)
        joint.show_dtypes(inputs, backward=False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        with as_if_outermost():
            gradients = ctx.joint.backward(ctx.saved_tensors, upstream, ctx.view)
        ctx.joint.show_dtypes(ctx.saved_tensors, backward=True)
        return None, None, *gradients
