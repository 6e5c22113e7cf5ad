"""Each rank in turn repeats its share of a call as a check wants, while the others go along with theirs unchanged."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..call.repeatable import Followers, Meter, Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import TracedRun
from ..util.precision import dtype_name
from ..util.tensors import duplicate
from .link import Link, sendable
from .lockstep import alone, in_step

T = TypeVar("T")


@sendable
@dataclass(frozen=True)
class _NextPass:
    """The pass that the leader is about to run."""

    is_backward: bool
    earlier: int = 0  # the forward passes that have run on the same values
    is_reference: bool = False
    dtype: str | None = None  # that the inputs were upcast to


@dataclass(frozen=True)
class _Announcing(Followers):
    link: Link
    reference: Callable[..., Any] | None

    @contextlib.contextmanager
    def forward(self, subject: RepeatableCall, earlier: int) -> Iterator[None]:
        dtype = dtype_name(subject.default_dtype) if subject.default_dtype else None
        self.link.send(self.link.others, _NextPass(False, earlier, subject.fn is self.reference, dtype))
        with in_step(self.link):
            yield

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        self.link.send(self.link.others, _NextPass(True))
        with in_step(self.link):
            yield


def in_turn(link: Link, target: Target, reference: Callable[..., Any] | None, work: Callable[[Target], T]) -> T:
    """Do the work on this rank's target in its turn, and follow in the others'. Every rank calls this together."""
    results = []
    for leader in link.members:
        if leader != link.rank:
            _follow(link, leader, target.run, reference)
            continue
        with alone():  # a collective outside the announced passes would wait for ever
            results.append(
                work(target.with_subject(replace(target.run.subject, followers=_Announcing(link, reference))))
            )
        link.send(link.others, None)
    return results[0]


def _follow(link: Link, leader: int, run: TracedRun, reference: Callable[..., Any] | None) -> None:
    own = replace(run.subject, meter=Meter(run.subject.meter.monitor))  # only the leader may run out of time
    outputs: list[Tensor] = []
    with contextlib.ExitStack() as entered:
        while (step := link.receive(leader)) is not None:
            with in_step(link), contextlib.suppress(Raised):
                if not step.is_backward and not step.earlier:
                    entered.close()
                    outputs, invocation = [], entered.enter_context(_as_in(step, own, reference).entered())
                    outputs = invocation.forward()
                elif step.is_backward:
                    invocation.backward(outputs, list(map(duplicate, run.upstream)))
                else:
                    invocation.forward()


def _as_in(step: _NextPass, subject: RepeatableCall, reference: Callable[..., Any] | None) -> RepeatableCall:
    """Return this rank's share of the function that the leader calls, in the same dtype."""
    if step.is_reference and reference is not None:
        subject = subject.calling(reference)
    return subject.upcast_inputs(getattr(torch, step.dtype)) if step.dtype else subject
