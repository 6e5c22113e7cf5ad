"""The first run of a subject: as the user made it, under the trace."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base import torch_messages, torch_private
from ..base.precision import narrowest, signs
from ..base.tensors import differing, duplicate, from_array, is_dense, plain, real_size
from ..base.trees import tensors_in
from ..devices.kernels import Journal
from ..trace.facts import UPSTREAM_BIT, Birth, Call, Fact, Lineage, Op, Origin
from ..trace.finite import is_bad
from ..trace.graph import BackwardPass, UnseenFunction, node_of, op_of
from ..trace.recorder import Recorder
from .constraints import constrained, input_bit
from .inventory import Slot
from .subject import Evaluation, Invocation, Raised, Subject, floating_outputs


@dataclass(frozen=True)
class Output:
    name: str
    fact: Fact
    tracked: bool  # it requires grad
    origin: Origin | None  # of its non-finite values
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Change:
    """A tensor of the caller's that has other values after the call."""

    name: str
    slot: Slot | None  # None for an upstream gradient
    before: Tensor
    after: Tensor
    write: Op | None
    in_backward: bool
    announced: bool  # its version counter moved, so autograd knows
    returned: bool


@dataclass(frozen=True)
class Forward:
    returned: Any = None  # only its structure and its values are read
    outputs: tuple[Output, ...] = ()
    draws: bool = False  # random numbers
    written: tuple[int, ...] = ()  # the inputs that are parameters and that it wrote to
    kept: tuple[str, ...] = ()  # the attributes that hold on to its graph


@dataclass(frozen=True)
class Backward:
    upstream: Sequence[Tensor] = ()
    graph: BackwardPass | None = None
    origins: Mapping[int, Origin] = field(default_factory=dict)  # of the non-finite values in each input's gradient
    draws: bool = False


@dataclass(frozen=True)
class Observation:
    subject: Subject
    trace: Recorder
    evaluation: Evaluation = field(default_factory=lambda: Evaluation([], []))
    forward: Forward = Forward()
    backward: Backward = field(default_factory=Backward)
    changes: tuple[Change, ...] = ()
    raised: Raised | None = None
    journal: Journal = field(default_factory=Journal)  # of its Triton kernels

    @property
    def upstream(self) -> Sequence[Tensor]:
        return self.backward.upstream

    @property
    def is_differentiable(self) -> bool:
        return any(output.tracked for output in self.forward.outputs)

    @property
    def is_finite(self) -> bool:
        return not any(map(is_bad, (*self.subject.inputs, *self.evaluation.outputs, *self.evaluation.gradients)))

    @functools.cached_property
    def unseen_functions(self) -> list[UnseenFunction]:
        return self.backward.graph.unseen_functions() if self.backward.graph else []

    @property
    def calls(self) -> list[Call]:
        """The hand-written calls that backward reached, in that order."""
        return [sample.call for sample in self.trace.samples]

    @functools.cached_property
    def coarsest(self) -> torch.dtype:
        """The narrowest dtype that a value from the inputs passed through."""
        dtypes = {
            fact.dtype for op in self.trace.ops for fact in op.results if fact.lineage.sources
        } | self.journal.dtypes()
        return narrowest({torch.float64, *dtypes, *(t.dtype for t in (*self.subject.inputs, *self.evaluation.outputs))})

    def working_dtype(self, *, backward: bool) -> torch.dtype:
        """The narrowest dtype that was computed from, in forward or in both passes. The cast of a result is not one."""
        ops = (op for op in self.trace.ops if backward or not op.in_backward)
        facts = (fact for op in ops if op.name != "grad" for fact in op.operands if fact.birth.name != "upstream")
        dtypes = {fact.dtype for fact in facts if fact.lineage.sources} | self.journal.dtypes(backward=backward)
        return narrowest({self.subject.dtype, *dtypes})


def random_upstream(outputs: Sequence[Tensor], rng: np.random.Generator) -> list[Tensor]:
    """Signed, away from 0 and from 1, and zero for a non-finite output."""
    upstream = []
    for output in outputs:
        size = real_size(output)
        drawn = from_array(rng.uniform(0.25, 0.75, size) * signs(rng, size), output).to(output.dtype)
        upstream.append((drawn * output.detach().isfinite().cpu() if is_bad(output) else drawn).to(output.device))
    return upstream


def observe(
    subject: Subject,
    rng: np.random.Generator,
    trace: Recorder | None = None,
    upstream: Sequence[Tensor | None] | None = None,
) -> Observation:
    """The subject that comes back knows what the trace showed: how to pass its arguments, and what to leave out."""
    trace = trace or Recorder()
    trace.begin()
    with subject.within(trace.active).entered() as invocation:
        invocation.journal.watches = True
        seen = _forward(Observation(subject, trace, journal=invocation.journal), invocation)
        if seen.raised is None:
            seen = _backward(seen, invocation, _upstream(seen.evaluation.outputs, rng, upstream))
    if seen.raised is None:
        return replace(seen, subject=constrained(seen.subject, trace, seen.backward.graph, seen.forward.written))
    if not subject.clones_arguments and torch_messages.says(seen.raised.error, torch_messages.LEAF_WRITTEN):
        return observe(replace(subject, clones_arguments=True), rng, trace, upstream)
    return seen


def _upstream(
    outputs: Sequence[Tensor], rng: np.random.Generator, given: Sequence[Tensor | None] | None
) -> list[Tensor]:
    drawn = random_upstream(outputs, rng)
    if not given or len(given) != len(drawn):
        return drawn
    pairs = list(zip(drawn, given, strict=True))
    if any(real is not None and real.shape != own.shape for own, real in pairs):
        return drawn
    return [torch.zeros_like(own) if real is None else real for own, real in pairs]


def _forward(seen: Observation, invocation: Invocation) -> Observation:
    subject, ledger = seen.subject, seen.trace.ledger
    bits = map(input_bit, range(len(subject.slots)))
    for slot, tensor in zip(subject.slots, invocation.passed, strict=True):
        born = ledger.fact(slot.tensor).birth
        birth = Birth(born.site, born.root, slot.name, inference=born.inference, attribute=born.attribute)
        ledger.learn(tensor, birth, Lineage(next(bits) if slot.differentiable else 0))
    generators = subject.random.fingerprint()
    try:
        tensors = invocation.forward()
    except Raised as raised:
        return replace(seen, raised=raised)
    names = [name for name, _ in floating_outputs(invocation.returned)]
    outputs = tuple(
        Output(name, ledger.fact(t), t.requires_grad, ledger.taints.of(t) if is_bad(plain(t)) else None, t.stride())
        for name, t in zip(names, tensors, strict=True)
    )
    changes = tuple(_changes(seen, invocation, in_backward=False))
    written = _written_parameters(seen, invocation, changes)
    draws = subject.random.fingerprint() != generators
    forward = Forward(invocation.returned, outputs, draws, written, tuple(_graph_keepers(seen, invocation)))
    left_out = subject.left_out | _without_gradient(outputs)
    invocation.subject = replace(invocation.subject, left_out=left_out)
    evaluation = Evaluation([plain(tensor).clone() for tensor in tensors], [])
    return replace(
        seen, subject=replace(subject, left_out=left_out), evaluation=evaluation, forward=forward, changes=changes
    )


def _without_gradient(outputs: Sequence[Output]) -> frozenset[int]:
    """Those that an op declares non-differentiable, and detached aliases of other outputs, as for logging."""
    attached = {(output.fact.key, output.fact.shape) for output in outputs if output.tracked}
    facts = {i: output.fact for i, output in enumerate(outputs) if not output.tracked}
    return frozenset(
        i for i, f in facts.items() if (f.lineage.declared and not f.lineage.cuts) or (f.key, f.shape) in attached
    )


def _written_parameters(seen: Observation, invocation: Invocation, changes: Sequence[Change]) -> tuple[int, ...]:
    slots = [slot for slot in seen.subject.slots if slot.differentiable]
    changed, writes = [change.slot for change in changes], seen.trace.ledger.writes
    return tuple(
        i
        for i, (slot, leaf) in enumerate(zip(slots, invocation.leaves, strict=True))
        if slot.kind == "parameter" and (slot in changed or torch_private.storage_key(leaf) in writes)
    )


def _graph_keepers(seen: Observation, invocation: Invocation) -> Iterator[str]:
    live = set(map(id, invocation.live))
    for holder in seen.subject.inventory.containers:
        for name, value in holder.items() if isinstance(holder, dict) else ():
            ops = (op_of(node_of(tensor)) for tensor in tensors_in([value]) if id(tensor) not in live)
            if any(op and op.serial > seen.trace.first_serial for op in ops):
                yield name


def _backward(seen: Observation, invocation: Invocation, upstream: list[Tensor]) -> Observation:
    trace, sent, generators = seen.trace, list(map(duplicate, upstream)), seen.subject.random.fingerprint()
    for tensor in sent:
        trace.ledger.learn(tensor, Birth(name="upstream"), Lineage(UPSTREAM_BIT))
    try:
        with trace.backward(invocation.outputs, frees=False) as graph, trace.hearing_backward():
            gradients = invocation.backward(invocation.outputs, sent)
    except Raised as raised:
        return replace(seen, backward=Backward(upstream, graph), raised=raised)
    places = {id(leaf): i for i, leaf in enumerate(invocation.leaves)}
    origins = {places[id(leaf)]: origin for leaf, origin in reversed(graph.nonfinite_leaves) if id(leaf) in places}
    changes = [
        Change(
            output.name,
            None,
            before,
            after,
            trace.ledger.writes.get(torch_private.storage_key(after)),
            True,
            False,
            False,
        )
        for output, before, after in zip(seen.forward.outputs, upstream, sent, strict=True)
        if differing(before, after).any()
    ]
    return replace(
        seen,
        evaluation=Evaluation(seen.evaluation.outputs, gradients),
        backward=Backward(upstream, graph, origins, seen.subject.random.fingerprint() != generators),
        changes=(*seen.changes, *changes, *_changes(seen, invocation, in_backward=True)),
    )


def _changes(seen: Observation, invocation: Invocation, *, in_backward: bool) -> Iterator[Change]:
    known = [change.slot for change in seen.changes]
    rows = zip(seen.subject.slots, seen.subject.values, invocation.passed, invocation.versions, strict=True)
    for slot, before, passed, version in rows:
        if slot.kind not in ("argument", "parameter") or slot in known or not is_dense(before):
            continue
        after = plain(passed)
        if before.shape == after.shape and before.device == after.device and differing(before, after).any():
            write = seen.trace.ledger.writes.get(torch_private.storage_key(after))
            announced, returned = torch_private.version(passed) != version, any(passed is o for o in invocation.outputs)
            yield Change(slot.name, slot, before, after, write, in_backward, announced, returned)
