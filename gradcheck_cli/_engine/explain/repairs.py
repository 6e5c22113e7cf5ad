"""Adding to a finding the statement to edit and its patch, from a search in a process apart."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Collection
from dataclasses import replace

import torch

from ..._model.paths import shown
from ..._model.records import Finding
from ..._model.settings import Monitor
from ..call.repeatable import Meter, RepeatableCall
from ..call.targets import Target
from ..devices import backend_of
from ..isolation import Lost, can_fork, fork
from ..messages.repairs import Mend, with_inputs_named, with_patch, with_suspects
from ..repair.search import Question, find_repair
from ..util.source import Site
from .protocol import Trials

MAX_ELEMENTS = 200_000  # of a call's inputs. On more, an edit that broadcasts the wrong way could take all memory
MAX_CRASHES = 3
# The search's work is counted and never timed. A candidate costs this much, in calls of a tiny Function...
CALLS_PER_OP, CALLS_PER_ELEMENT, CALLS_PER_LAUNCH = 0.01, 5e-5, 5.0
BUDGET = 8000  # ...and all of them together this much


def try_edits(
    finding: Finding, target: Target, context: Trials, subject: RepeatableCall, lines: Collection[Site] = ()
) -> Finding | None:
    """Return the finding with what a search for one edit adds to it. None if there can be no search.

    `subject` is the target's call, in the dtype to measure in. `lines` are the only ones to edit.
    """
    devices = {value.device for value in subject.values}
    if not context.repairs or sum(value.numel() for value in subject.inputs) > MAX_ELEMENTS:
        return None
    work = functools.partial(_search, finding, target, context, subject, lines)
    monitor = subject.meter.monitor
    if not can_fork(devices):
        is_safe = monitor.is_apart and all(backend_of(device).survives_bad_kernels for device in devices)
        return work(frozenset(), ctypes.c_int(), monitor) if is_safe else None
    current, crashed = ctypes.c_int.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_int))), set[int]()
    with contextlib.suppress(fork.Unusable):
        while len(crashed) <= MAX_CRASHES:
            try:
                return fork.run(functools.partial(work, crashed, current), monitor)
            except Lost:
                if current.value in crashed:
                    break
                crashed.add(current.value)
    return None


def _search(
    finding: Finding,
    target: Target,
    context: Trials,
    subject: RepeatableCall,
    lines: Collection[Site],
    crashed: Collection[int],
    current: ctypes.c_int,
    monitor: Monitor,
) -> Finding:
    """`current` is shared with the parent, which learns from it which candidate has crashed."""

    def may_try(number: int) -> bool:
        current.value = number
        return number not in crashed

    run = target.run
    elements = sum(tensor.numel() for tensor in (*subject.inputs, *run.evaluation.outputs))
    cost = 1 + CALLS_PER_OP * len(run.trace.ops) + CALLS_PER_ELEMENT * elements
    cost += CALLS_PER_LAUNCH * len(run.kernel_log.launches)
    subject = replace(subject, meter=Meter(monitor, subject.meter.deadline))
    question = Question(subject, run.lowest_precision, context.rng("repair"), int(BUDGET / cost), lines, may_try)
    with torch.no_grad():
        repair = find_repair(question)
    finding = with_inputs_named(finding, repair.right, repair.wrong)
    for candidate, held in repair.mends:
        with candidate.applied():
            passes = context.trial(target, finding, lambda subject: subject).passes
        if passes:
            file = candidate.statement.function.file
            diff = file.diff(file.tidied(candidate.edit), shown(file.path))
            others = [other.site for other, _ in repair.mends if other is not candidate]
            is_certain = repair.is_complete and not others and not candidate.adds_code
            return with_patch(finding, Mend(candidate.site, diff, passes, held, repair.shapes, others, is_certain))
    return with_suspects(finding, repair.suspects)
