"""From the sample of a hand-written call to a target: the call repeated by itself."""

import contextlib
import enum
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from ..compat import torch_functions
from ..trace.facts import Call, Sample, TensorInfo
from ..trace.finite import is_bad
from ..trace.recorder import Recorder
from ..trace.schedule import CallKind, Schedule, kind_of
from ..util.randomness import probe_generator
from ..util.tensors import differing, is_dense
from ..util.trees import tensors_in
from .repeatable import Meter, Raised, RepeatableCall
from .targets import CallUsage, Target
from .traced_run import Modification, TracedRun, observe

MAX_FURTHER_CALLS = 48  # to look through when the whole case is wrong or cannot be measured

IsBuffer = Callable[[TensorInfo], bool]


class Unrepeatable(enum.Enum):
    """Why a call cannot be checked by itself."""

    RAISES = enum.auto()  # or it has no input that can be differenced
    IN_STAGES = enum.auto()  # it fills a piece of a buffer, and only the whole sequence of such calls has a slope
    UNEVEN = enum.auto()  # its ranks do not launch the same collectives when it is repeated


def call_subject(sample: Sample, meter: Meter, *, live: bool = False) -> RepeatableCall:
    """Make the sample repeatable. `live` says that a program is running, whose variables the calls must not change."""
    call = sample.call
    helpers = (call.backward, torch_functions.operator_body(call.fn)) if live else ()
    options = {"arguments_only": True, "helpers": helpers, "pin_variables": live, "copied": sample.leaves}
    subject = RepeatableCall.of(call.fn, sample.args, sample.kwargs, meter, **options)
    return subject.within(functools.partial(torch.autocast, *call.autocast)) if call.autocast else subject


def isolate(
    sample: Sample,
    subject: RepeatableCall,
    rng: np.random.Generator,
    is_buffer: IsBuffer,
    *,
    for_a_glance: bool = False,
) -> Target | Unrepeatable:
    """Repeat the call by itself. Its backward may raise only if the program has not yet shown that it can run."""
    trace = functools.partial(Recorder, copies=False, in_backward=not for_a_glance)
    if not subject.inputs or not all(is_dense(value) and value.element_size() > 1 for value in subject.inputs):
        return Unrepeatable.RAISES
    unused = frozenset(i for i, given in enumerate(sample.upstream) if given is None)
    is_usable, zeroed = _look_at_upstream(sample)
    run = observe(replace(subject, left_out=unused), rng, trace(), sample.upstream if is_usable else None)
    if run.raised and (sample.upstream or not run.raised.in_backward):
        return Unrepeatable.RAISES
    if not sample.upstream and (unused := _needless_outputs(run)):
        run = observe(replace(subject, left_out=unused), rng, trace())
    if (changes := _unexpected_changes(sample, run, is_buffer)) is None:
        return Unrepeatable.IN_STAGES
    usage = replace(usage_of(sample, run.subject), unused=unused, zeroed=zeroed)
    return Target(replace(run, changes=changes), sample.call, usage)


def _look_at_upstream(sample: Sample) -> tuple[bool, frozenset[int]]:
    """Tell whether the program's upstream gradients can lead a check, and if so which of them are all zeros."""
    real = {i: given for i, given in enumerate(sample.upstream) if given is not None and is_dense(given)}
    zeroed = frozenset(i for i, given in real.items() if not given.any())
    is_usable = len(zeroed) < len(real) and not any(map(is_bad, real.values()))
    return is_usable, zeroed if is_usable else frozenset()


def usage_of(sample: Sample, subject: RepeatableCall) -> CallUsage:
    """Return what the sample shows of the call's inputs, in the order that the subject has them."""
    inputs = {id(slot.tensor): i for i, slot in enumerate(slot for slot in subject.slots if slot.differentiable)}
    tensors = tensors_in(sample.args, sample.kwargs)
    symmetry = {inputs[id(tensors[n])]: kept for n, kept in sample.symmetry.items() if id(tensors[n]) in inputs}
    arguments = zip(sample.args, sample.call.arguments, strict=False)
    sources = {inputs[id(arg)]: info.provenance.name for arg, info in arguments if info and id(arg) in inputs}
    computed = frozenset(inputs[id(tensors[n])] for n in sample.computed if id(tensors[n]) in inputs)
    named = {index: name for index, name in sources.items() if name}
    return CallUsage(symmetry=symmetry, computed=computed, sources=named)


def _needless_outputs(run: TracedRun) -> frozenset[int]:
    """Return the outputs whose gradient backward ignores or refuses, if it does take another's.

    Until the program has run backward, these are the ones that it may never send a gradient.
    """
    tracked = frozenset(i for i, output in enumerate(run.forward.outputs) if output.tracked)

    def is_taken(index: int) -> bool:
        for sends_zeros in (False, True):
            with contextlib.suppress(Raised):
                alone = replace(run.subject, left_out=tracked - {index}, sends_zeros=sends_zeros)
                upstream = [given if i == index else torch.zeros_like(given) for i, given in enumerate(run.upstream)]
                return any(gradient is not None and gradient.any() for gradient in alone.evaluate(upstream).gradients)
        return False

    taken = frozenset(filter(is_taken, tracked)) if len(tracked) > 1 else tracked
    return tracked - taken if taken else frozenset()


def _unexpected_changes(sample: Sample, run: TracedRun, is_buffer: IsBuffer) -> tuple[Modification, ...] | None:
    """Leave out the writes to a plain tensor from `empty` and to a module's buffer. None if it works in stages."""
    infos = {id(copy): info for copy, info in zip(sample.args, sample.call.arguments, strict=True) if info}
    changes = []
    for change in run.changes:
        if change.slot and (info := infos.get(id(change.slot.tensor))):
            if info.provenance.blank and change.slot.differentiable and _fills_a_piece(change):
                return None
            if (info.provenance.blank and not change.slot.differentiable) or is_buffer(info):
                continue
        changes.append(change)
    return tuple(changes)


def _fills_a_piece(change: Modification) -> bool:
    """Tell whether forward wrote to at most half of the tensor, unseen by autograd."""
    hidden = not change.announced and not change.in_backward
    return hidden and int(differing(change.before, change.after).sum()) <= change.before.numel() / 2


def is_state(run: TracedRun, info: TensorInfo) -> bool:
    """Tell whether the tensor is state of the case, such as a module's buffer, and none of its inputs."""
    names = {slot.name for slot in run.subject.slots if slot.kind not in ("argument", "parameter")}
    return info.provenance.name in names


def choose(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Divide the samples into those that every check looks at, and the rest with the other kinds first."""
    schedules: dict[Hashable, Schedule] = defaultdict(lambda: Schedule(repeats=False))
    chosen: list[Sample] = []
    rest: list[Sample] = []
    for sample in samples:
        is_due = schedules[sample.call.callee.identity].is_due(_kind(sample))
        (chosen if is_due else rest).append(sample)
    known = {(sample.call.callee.identity, _kind(sample)) for sample in chosen}
    return chosen, sorted(rest, key=lambda sample: (sample.call.callee.identity, _kind(sample)) in known)


def _kind(sample: Sample) -> CallKind:
    """Return the sample's kind. A call whose output gets no gradient is of another than one whose output does."""
    kind = kind_of(sample.call, sample.args, sample.kwargs)
    return kind._replace(switches=(*kind.switches, *(given is None for given in sample.upstream)))


class Calls:
    """The hand-written calls of a case, each isolated when it is first needed."""

    def __init__(
        self, whole: Target, seed: int, change: Callable[[RepeatableCall], RepeatableCall] = lambda subject: subject
    ) -> None:
        """`change` is what has been done to the whole, and must be done to each call too."""
        self._whole, self._seed, self._change = whole, seed, change
        self._isolated: dict[Sample, Target | Unrepeatable] = {}
        self._chosen, self._rest = choose([] if whole.call else whole.run.trace.samples)

    def _isolate(self, sample: Sample) -> Target | Unrepeatable:
        if sample not in self._isolated:
            run, rng = self._whole.run, probe_generator(self._seed, "isolate")
            subject = self._change(call_subject(sample, run.subject.meter))
            self._isolated[sample] = isolate(sample, subject, rng, functools.partial(is_state, run))
        return self._isolated[sample]

    def chosen(self) -> list[Target]:
        """Return the calls that every check looks at: one for each line, shape and option, as far as they are due."""
        if self._whole.call:
            return [self._whole]
        return [target for target in map(self._isolate, self._chosen) if isinstance(target, Target)]

    def finite(self) -> list[Target]:
        """Return those of the chosen calls that no NaN or Inf has reached."""
        return [target for target in self.chosen() if target.run.is_finite]

    def further(self) -> Iterator[Target]:
        targets = map(self._isolate, self._rest[:MAX_FURTHER_CALLS])
        return (target for target in targets if isinstance(target, Target))

    @property
    def names(self) -> set[str]:
        """The names of the Functions and custom ops that backward reached."""
        return {call.name for call in self._whole.run.calls}

    @property
    def unrepeatable(self) -> dict[Call, Unrepeatable]:
        return {sample.call: why for sample, why in self._isolated.items() if isinstance(why, Unrepeatable)}

    @property
    def left_out(self) -> Counter[str]:
        """For each Function, the number of kinds of call that were checked only as a part of the whole."""
        checked = {(sample.call.callee.identity, _kind(sample)) for sample in self._isolated}
        kinds = {(sample.call.callee.identity, _kind(sample)): sample.call.name for sample in self._rest}
        return Counter(name for kind, name in kinds.items() if kind not in checked)
