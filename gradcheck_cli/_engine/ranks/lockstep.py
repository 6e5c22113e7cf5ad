"""No rank enters a collective before the others have reached the same one, so none is ever left waiting inside."""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..._model.ranks import ARRIVED_BY
from ..compat import torch_private
from ..hooks import distributed, intercept
from ..hooks.distributed import CollectiveCall
from ..messages.ranks import Mention, laid_out_otherwise
from ..trace.facts import NonFiniteOrigin
from ..trace.finite import is_bad
from ..trace.recorder import Recorder
from ..trace.tracer import Tracer
from ..util.source import Site
from ..util.tensors import describe, is_dense
from .link import Link, sendable

IN_PAIRS = ("send", "recv")  # these do not involve their whole group
_ALIKE = ("all_reduce", "reduce", "broadcast")  # every rank's tensors must have the same sizes and dtypes
_BY_MEMORY = (*_ALIKE, "reduce_scatter", "all_to_all")  # these take elements in the order that they lie in memory


class OutOfStep(RuntimeError):
    """Raised in place of a collective that would never have ended."""


@sendable
@dataclass(frozen=True)
class Collective:
    name: str
    ranks: tuple[int, ...]
    place: tuple[str, int, str] | None
    in_backward: bool
    tensors: str  # the dtypes and shapes of what it was given
    sizes: tuple[tuple[str, int], ...]
    inside: tuple[tuple[str, int], ...] = ()  # if traced: the name and first line of each function on the stack
    severs: bool = False  # autograd is recording, and knows nothing of it
    storages: tuple[int, ...] = ()  # of what it was given
    strides: tuple[tuple[int, ...], ...] = ()  # of those that are not contiguous, if that matters to it

    @property
    def site(self) -> Site | None:
        return Site(*self.place) if self.place else None

    @property
    def mention(self) -> Mention:
        return Mention(self.name, self.site, self.in_backward, self.tensors)

    @classmethod
    def of(cls, launch: CollectiveCall, trace: Tracer | None, in_backward: bool) -> "Collective":
        codes = (frame.f_code for frame, _ in traceback.walk_stack(None)) if trace else ()
        tracked = any(tensor.requires_grad for tensor in launch.given)
        return cls(
            launch.name,
            launch.ranks,
            launch.site,
            in_backward,
            ", ".join(describe(tensor.shape, tensor.dtype) for tensor in launch.given[:2]),
            tuple((str(tensor.dtype), tensor.numel()) for tensor in launch.given),
            tuple((code.co_name, code.co_firstlineno) for code in codes),
            tracked and not in_backward and not torch_private.inside_function_forward(),
            tuple(map(torch_private.storage_key, launch.given)),
            tuple(
                t.stride() for t in launch.given if launch.name in _BY_MEMORY and is_dense(t) and not t.is_contiguous()
            ),
        )

    def matches(self, other: "Collective") -> bool:
        same = (self.name, self.ranks) == (other.name, other.ranks)
        return same and (self.name not in _ALIKE or self.sizes == other.sizes)


@dataclass
class SyncRegion:
    """What one rank launched between two points where all of them meet."""

    launched: list[Collective] = field(default_factory=list)
    refused: Collective | None = None  # the one that the others did not come to
    ended: set[int] = field(default_factory=set)  # the others who are known to have reached the end


def note_writes(trace: Tracer, launch: CollectiveCall) -> None:
    """No op shows what a collective writes. A NaN in that is another rank's, unless this one gave it one."""
    taints, evidence = trace.ledger.taints, {"input": "another rank", ARRIVED_BY: launch.name}
    op, arrival = trace.new_op(launch.name, ()), NonFiniteOrigin("input", launch.name, launch.site, "NaN", evidence)
    made_here = (taints.of(tensor) for tensor in launch.given if is_bad(tensor))
    own = next((one for one in made_here if one and one.kind not in ("mask", "uninitialised")), None)
    for key in map(torch_private.storage_key, launch.written):
        trace.ledger.writes.put(key, op)
        taints.mark(key, own or arrival)


@contextlib.contextmanager
def in_step(link: Link) -> Iterator[SyncRegion]:
    """Every member enters this together, and leaves it together."""
    stretch, outer = SyncRegion(), distributed.backward_pass()

    def hear(launch: CollectiveCall) -> None:
        trace = next((mode for mode in reversed(intercept.ambient) if isinstance(mode, Recorder)), None)
        collective = Collective.of(launch, trace, distributed.backward_pass() != outer)
        if stretch.refused or not _meet(link, stretch, collective):
            stretch.refused = stretch.refused or collective
            raise OutOfStep(f"the other ranks do not reach this {launch.name}")
        stretch.launched.append(collective)
        if trace is not None:
            note_writes(trace, launch)

    try:
        with distributed.hearing_collectives(hear, alone=True):
            yield stretch
    finally:
        link.send(link.others, None)
        for other in set(link.others) - stretch.ended:
            while link.receive(other) is not None:
                pass


def _meet(link: Link, stretch: SyncRegion, collective: Collective) -> bool:
    others = [rank for rank in collective.ranks if rank != link.rank]
    if not set(others) <= set(link.members):
        return False
    if collective.name in IN_PAIRS:
        return True
    link.send(others, collective)
    answers: dict[int, Any] = {other: None if other in stretch.ended else link.receive(other) for other in others}
    stretch.ended |= {other for other, answer in answers.items() if answer is None}
    if not all(answer is not None and collective.matches(answer) for answer in answers.values()):
        return False
    is_alike = all(answer.strides == collective.strides for answer in answers.values())
    if collective.strides and not is_alike:  # the result would be scrambled, or the backend would raise here alone
        raise ValueError(laid_out_otherwise(collective.name))
    return is_alike


@contextlib.contextmanager
def alone() -> Iterator[list[CollectiveCall]]:
    """For work that only this rank does. Each collective is refused, and listed."""
    attempts: list[CollectiveCall] = []

    def refuse(launch: CollectiveCall) -> None:
        if len(launch.ranks) > 1:
            attempts.append(launch)
            raise OutOfStep(f"the other ranks do not reach this {launch.name}")

    with distributed.hearing_collectives(refuse, alone=True):
        yield attempts
