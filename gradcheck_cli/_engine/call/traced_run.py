"""The first run of a subject: as the user made it, under the trace."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat import op_names, torch_messages, torch_modes, torch_private
from ..devices.kernels import KernelLog
from ..hooks import intercept
from ..trace.facts import UPSTREAM_BIT, Call, Lineage, NonFiniteOrigin, Op, Provenance, TensorInfo
from ..trace.finite import is_bad
from ..trace.graph import BackwardPass, UnseenFunction, node_of, op_of
from ..trace.recorder import Recorder
from ..util.precision import narrowest, signs
from ..util.tensors import differ, duplicate, from_array, is_dense, plain, real_size
from ..util.trees import tensors_in
from .constraints import constrained, input_bit
from .inventory import Slot
from .reach import reaches_others
from .repeatable import Evaluation, Invocation, Raised, RepeatableCall, floating_outputs


@dataclass(frozen=True)
class Output:
    name: str
    fact: TensorInfo
    tracked: bool  # it requires grad
    origin: NonFiniteOrigin | None  # of its non-finite values
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Modification:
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
    origins: Mapping[int, NonFiniteOrigin] = field(default_factory=dict)  # of the NaNs in each input's gradient
    draws: bool = False
    reaches_others: bool = False  # leaves that are no inputs


@dataclass(frozen=True)
class TracedRun:
    subject: RepeatableCall
    trace: Recorder
    evaluation: Evaluation = field(default_factory=lambda: Evaluation([], []))
    forward: Forward = Forward()
    backward: Backward = field(default_factory=Backward)
    changes: tuple[Modification, ...] = ()
    raised: Raised | None = None
    kernel_log: KernelLog = field(default_factory=KernelLog)  # of its Triton kernels

    @property
    def upstream(self) -> Sequence[Tensor]:
        return self.backward.upstream

    @property
    def is_differentiable(self) -> bool:
        return any(output.tracked for output in self.forward.outputs)

    @property
    def is_finite(self) -> bool:
        return not any(map(is_bad, (*self.subject.inputs, *self.evaluation.outputs, *self.evaluation.gradients)))

    @property
    def draws_by_dtype(self) -> bool:
        """Whether forward draws random numbers, also from a generator of its own. Another dtype gets other ones."""
        return self.forward.draws or any(op.name in op_names.RANDOM and not op.in_backward for op in self.trace.ops)

    @functools.cached_property
    def unseen_functions(self) -> list[UnseenFunction]:
        return self.backward.graph.unseen_functions() if self.backward.graph else []

    @property
    def calls(self) -> list[Call]:
        """The hand-written calls that backward reached, in that order."""
        return [sample.call for sample in self.trace.samples]

    @functools.cached_property
    def lowest_precision(self) -> torch.dtype:
        """The narrowest dtype that a value from the inputs passed through."""
        dtypes = {
            fact.dtype for op in self.trace.ops for fact in op.results if fact.lineage.sources
        } | self.kernel_log.dtypes()
        return narrowest({torch.float64, *dtypes, *(t.dtype for t in (*self.subject.inputs, *self.evaluation.outputs))})

    def working_dtype(self, *, backward: bool) -> torch.dtype:
        """The narrowest dtype that was computed from, in forward or in both passes. The cast of a result is not one."""
        ops = (op for op in self.trace.ops if backward or not op.in_backward)
        facts = (fact for op in ops if op.name != "grad" for fact in op.operands if fact.provenance.name != "upstream")
        dtypes = {fact.dtype for fact in facts if fact.lineage.sources} | self.kernel_log.dtypes(backward=backward)
        return narrowest({self.subject.dtype, *dtypes})


def random_upstream(outputs: Sequence[Tensor], rng: np.random.Generator) -> list[Tensor]:
    """Signed, away from 0 and from 1, and zero for a non-finite output."""
    upstream = []
    for output in outputs:
        size = real_size(output)
        values = rng.uniform(0.25, 0.75, size)
        values *= signs(rng, size)
        drawn = from_array(values, output).to(output.dtype)
        upstream.append((drawn * output.detach().isfinite().cpu() if is_bad(output) else drawn).to(output.device))
    return upstream


def observe(
    subject: RepeatableCall,
    rng: np.random.Generator,
    trace: Recorder | None = None,
    upstream: Sequence[Tensor | None] | None = None,
) -> TracedRun:
    """The subject that comes back knows what the trace showed: how to pass its arguments, and what to leave out."""
    trace = trace or Recorder()
    trace.begin()
    with subject.within(trace.active).entered() as invocation:
        invocation.kernel_log.watches = True
        run = _forward(TracedRun(subject, trace, kernel_log=invocation.kernel_log), invocation)
        if run.raised is None:
            run = _backward(run, invocation, _upstream(run.evaluation.outputs, rng, upstream))
    if run.raised is None:
        return replace(run, subject=constrained(run.subject, trace, run.forward.written))
    if not subject.clones_arguments and torch_messages.says(run.raised.error, torch_messages.LEAF_WRITTEN):
        return observe(replace(subject, clones_arguments=True), rng, trace, upstream)
    return run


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


def _forward(run: TracedRun, invocation: Invocation) -> TracedRun:
    subject, ledger = run.subject, run.trace.ledger
    bits = map(input_bit, range(len(subject.slots)))
    for slot, tensor in zip(subject.slots, invocation.passed, strict=True):
        born = ledger.fact(slot.tensor).provenance
        provenance = Provenance(born.site, born.root, slot.name, inference=born.inference, attribute=born.attribute)
        ledger.learn(tensor, provenance, Lineage(next(bits) if slot.differentiable else 0))
    generators = subject.random.fingerprint()
    try:
        tensors = invocation.forward()
    except Raised as raised:
        return replace(run, raised=raised)
    names = [name for name, _ in floating_outputs(invocation.returned)]
    outputs = tuple(
        Output(name, ledger.fact(t), t.requires_grad, ledger.taints.of(t) if is_bad(plain(t)) else None, t.stride())
        for name, t in zip(names, tensors, strict=True)
    )
    changes = tuple(_changes(run, invocation, in_backward=False))
    written = _written_parameters(run, invocation, changes)
    draws = subject.random.fingerprint() != generators
    forward = Forward(invocation.returned, outputs, draws, written, tuple(_graph_keepers(run, invocation)))
    left_out = subject.left_out | _without_gradient(outputs)
    invocation.subject = replace(invocation.subject, left_out=left_out)
    evaluation = Evaluation([plain(tensor).clone() for tensor in tensors], [])
    return replace(
        run, subject=replace(subject, left_out=left_out), evaluation=evaluation, forward=forward, changes=changes
    )


def _without_gradient(outputs: Sequence[Output]) -> frozenset[int]:
    """Those that an op declares non-differentiable, and detached aliases of other outputs, as for logging."""
    attached = {(output.fact.key, output.fact.shape) for output in outputs if output.tracked}
    facts = {i: output.fact for i, output in enumerate(outputs) if not output.tracked}
    return frozenset(
        i for i, f in facts.items() if (f.lineage.declared and not f.lineage.cuts) or (f.key, f.shape) in attached
    )


def _written_parameters(run: TracedRun, invocation: Invocation, changes: Sequence[Modification]) -> tuple[int, ...]:
    slots = [slot for slot in run.subject.slots if slot.differentiable]
    changed, writes = [change.slot for change in changes], run.trace.ledger.writes
    return tuple(
        i
        for i, (slot, leaf) in enumerate(zip(slots, invocation.leaves, strict=True))
        if slot.kind == "parameter" and (slot in changed or torch_private.storage_key(leaf) in writes)
    )


def _graph_keepers(run: TracedRun, invocation: Invocation) -> Iterator[str]:
    live = set(map(id, invocation.live))
    for holder in (holder for holder in run.subject.inventory.containers if isinstance(holder, dict)):
        for name, value in holder.items():
            ops = (op_of(node_of(tensor)) for tensor in tensors_in([value]) if id(tensor) not in live)
            if any(op and op.serial > run.trace.first_serial for op in ops):
                yield name


def _backward(run: TracedRun, invocation: Invocation, upstream: list[Tensor]) -> TracedRun:
    trace, sent, generators = run.trace, list(map(duplicate, upstream)), run.subject.random.fingerprint()
    for tensor in sent:
        trace.ledger.learn(tensor, Provenance(name="upstream"), Lineage(UPSTREAM_BIT))
    try:
        with trace.backward(invocation.outputs, frees=False) as graph, trace.hearing_backward():
            gradients = invocation.backward(invocation.outputs, sent)
    except Raised as raised:
        return replace(run, backward=Backward(upstream, graph), raised=raised)
    places = {id(leaf): i for i, leaf in enumerate(invocation.leaves)}
    origins = {places[id(leaf)]: origin for leaf, origin in reversed(graph.nonfinite_leaves) if id(leaf) in places}
    changes = [
        Modification(
            output.name,
            None,
            before,
            after,
            trace.ledger.writes.get(torch_private.storage_key(after)),
            True,
            False,
            False,
        )
        for output, before, after in zip(run.forward.outputs, upstream, sent, strict=True)
        if differ(before, after)
    ]
    draws = run.subject.random.fingerprint() != generators
    return replace(
        run,
        evaluation=Evaluation(run.evaluation.outputs, gradients),
        backward=Backward(upstream, graph, origins, draws, reaches_others(invocation, graph.leaves)),
        changes=(*run.changes, *changes, *_changes(run, invocation, in_backward=True)),
    )


def _changes(run: TracedRun, invocation: Invocation, *, in_backward: bool) -> Iterator[Modification]:
    known = [change.slot for change in run.changes]
    rows = zip(run.subject.slots, run.subject.values, invocation.passed, invocation.versions, strict=True)
    for slot, before, passed, version in rows:
        if slot.kind not in ("argument", "parameter") or slot in known or not is_dense(before):
            continue
        after = plain(passed)
        if before.shape == after.shape and before.device == after.device and differ(before, after):
            write = run.trace.ledger.writes.get(torch_private.storage_key(after))
            announced, returned = torch_private.version(passed) != version, any(passed is o for o in invocation.outputs)
            yield Modification(slot.name, slot, before, after, write, in_backward, announced, returned)


@contextlib.contextmanager
def as_if_outermost() -> Iterator[None]:
    """Let a Function of ours repeat a call of the user's, with no trace of the pass that it is itself a part of."""
    with intercept.suspended(), torch_modes.modes_set_aside(Recorder), torch_private.outside_the_running_pass():
        yield
