"""What a check looks at: the whole case, or one hand-written call on the inputs that it really received."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..compat import torch_private
from ..trace.calls import signature
from ..trace.facts import Call, Sample, TensorInfo
from ..trace.finite import is_bad
from ..trace.flow import sources_of
from ..util.precision import is_floating
from ..util.randomness import probe_generator
from ..util.tensors import differing, is_dense
from .constraints import input_bit, is_symmetric
from .repeatable import Meter, RepeatableCall
from .traced_run import Modification, TracedRun, observe

MAX_CALLS_ALIKE = 4  # of one Function, in every check
MAX_FURTHER_CALLS = 48  # to look through when the whole case is wrong or cannot be measured

_UNREPEATABLE = "a call cannot be repeated by itself; write a case for it"
_IN_STAGES = "each call fills only a piece of a buffer; write a case for the code that makes the calls"


@dataclass(frozen=True, eq=False)
class Target:
    run: TracedRun
    call: Call | None = None

    @property
    def name(self) -> str:
        return self.call.name if self.call else "the function"

    @property
    def names(self) -> tuple[str, ...]:
        return self.call.names if self.call else ()

    @property
    def identity(self) -> object:
        return self.call.callee.identity if self.call else None


def whole_target(run: TracedRun) -> Target:
    """A case that is nothing but one hand-written call is that call, and is checked once."""
    ops = [op for op in run.trace.ops if op.is_recorded]
    if len(ops) != 1 or len(run.calls) != 1 or ops[0].call is not run.calls[0] or run.trace.cuts:
        return Target(run)
    given = sum(map(input_bit, range(len(run.subject.inputs))))
    direct = sources_of(fact for fact in ops[0].operands if fact.provenance.name) == given
    returned = [output.fact for output in run.forward.outputs]
    floating = [fact for fact in ops[0].results if is_floating(fact.dtype)]
    return (
        Target(run, ops[0].call) if direct and returned == floating[: len(ops[0].call.output_numbers)] else Target(run)
    )


def call_subject(sample: Sample, meter: Meter, *, live: bool = False) -> RepeatableCall:
    """`live` says that a script is running, whose variables the extra calls must not change."""
    call = sample.call
    helpers = (call.backward, torch_private.operator_body(call.fn)) if live else ()
    options = {"arguments_only": True, "helpers": helpers, "pin_variables": live, "copied": sample.leaves}
    subject = RepeatableCall.of(call.fn, sample.args, sample.kwargs, meter, **options)
    # An output that the program does not use needs no gradient, as with the statistics that attention returns.
    subject = replace(subject, left_out=frozenset(i for i, given in enumerate(sample.upstream) if given is None))
    return subject.within(functools.partial(torch.autocast, *sample.call.autocast)) if sample.call.autocast else subject


def isolate(
    sample: Sample, subject: RepeatableCall, rng: np.random.Generator, is_buffer: Callable[[TensorInfo], bool]
) -> Target | str:
    """The call repeated by itself, or the reason that it cannot be checked so."""
    if not subject.inputs or not all(is_dense(value) and value.element_size() > 1 for value in subject.inputs):
        return _UNREPEATABLE
    real = [upstream for upstream in sample.upstream if upstream is not None]
    usable = any(upstream.any() for upstream in real if is_dense(upstream)) and not any(map(is_bad, real))
    run = observe(subject, rng, upstream=sample.upstream if usable else None)
    if run.raised:
        return _UNREPEATABLE
    facts = {id(copy): fact for copy, fact in zip(sample.args, sample.call.arguments, strict=True) if fact}
    changes = []
    for change in run.changes:
        if change.slot and (fact := facts.get(id(change.slot.tensor))):
            if fact.provenance.blank and change.slot.differentiable and _fills_a_piece(change):
                return _IN_STAGES
            # A call may fill a plain tensor from `empty`, or update a module's buffer that it is given.
            if (fact.provenance.blank and not change.slot.differentiable) or is_buffer(fact):
                continue
        changes.append(change)
    return Target(replace(run, subject=_keeping_symmetry(run.subject, sample), changes=tuple(changes)), sample.call)


def _keeping_symmetry(subject: RepeatableCall, sample: Sample) -> RepeatableCall:
    """A matrix that the program computed and that came out symmetric will always be so. A leaf may be so by chance."""
    leaves = {id(copy) for _, copy in sample.leaves}
    slots = enumerate(zip((slot for slot in subject.slots if slot.differentiable), subject.inputs, strict=True))
    computed = {i for i, (slot, value) in slots if id(slot.tensor) not in leaves and is_full_symmetric(value)}
    return replace(subject, symmetric=subject.symmetric | computed)


def is_full_symmetric(value: torch.Tensor) -> bool:
    """Zeros and ones are symmetric too, and say nothing of what the program will make next."""
    return is_symmetric(value) and bool((value != value.flatten()[0]).any())


def _fills_a_piece(change: Modification) -> bool:
    """Only the whole sequence of calls that fill a buffer in this way has a slope."""
    hidden = not change.announced and not change.in_backward
    return hidden and int(differing(change.before, change.after).sum()) <= change.before.numel() / 2


class Calls:
    """The hand-written calls of a case, each isolated when it is first needed."""

    def __init__(
        self, whole: Target, seed: int, change: Callable[[RepeatableCall], RepeatableCall] = lambda subject: subject
    ) -> None:
        """`change` is what has been done to the whole, and must be done to each call too."""
        self._whole, self._seed, self._change = whole, seed, change
        self._isolated: dict[Sample, Target | str] = {}
        samples = [] if whole.call else whole.run.trace.samples
        kinds = {(signature(sample.call, sample.args), sample.call.site): sample for sample in reversed(samples)}
        counts: Counter[object] = Counter()
        self._chosen, self._capped = [], set()
        for sample in (sample for sample in samples if sample in kinds.values()):
            counts[sample.call.callee.identity] += 1
            if counts[sample.call.callee.identity] <= MAX_CALLS_ALIKE:
                self._chosen.append(sample)
            else:
                self._capped.add(sample.call.name)
        rest = [sample for sample in samples if sample not in self._chosen]
        self._further = sorted(rest, key=lambda sample: sample not in kinds.values())[:MAX_FURTHER_CALLS]

    def _isolate(self, sample: Sample) -> Target | str:
        if sample not in self._isolated:
            subject = self._change(call_subject(sample, self._whole.run.subject.meter))
            self._isolated[sample] = isolate(sample, subject, probe_generator(self._seed, "isolate"), self._is_state)
        return self._isolated[sample]

    def _is_state(self, fact: TensorInfo) -> bool:
        slots = self._whole.run.subject.slots
        return any(slot.name == fact.provenance.name and slot.kind not in ("argument", "parameter") for slot in slots)

    def chosen(self) -> list[Target]:
        """One for each line, shape and option that a Function is called with."""
        if self._whole.call:
            return [self._whole]
        return [target for target in map(self._isolate, self._chosen) if isinstance(target, Target)]

    def further(self) -> Iterator[Target]:
        return (target for target in map(self._isolate, self._further) if isinstance(target, Target))

    @property
    def unrepeatable(self) -> list[Call]:
        return [sample.call for sample, target in self._isolated.items() if not isinstance(target, Target)]

    def notes(self) -> Iterator[str]:
        """What was left out."""
        for sample in self._chosen:
            if isinstance(reason := self._isolated.get(sample), str):
                yield f"{sample.call.name} was checked only as a part of the whole: {reason}"
        for name in sorted(self._capped):
            yield f"of the different calls of {name}, {MAX_CALLS_ALIKE} were checked alone, and the rest in the whole"
