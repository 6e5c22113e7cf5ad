"""Adding to a finding the statement to edit and its patch, from a search in a process apart."""

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from ..._model.paths import shown
from ..._model.records import Finding
from ..._model.settings import Monitor
from ..call.repeatable import Meter, Raised, RepeatableCall
from ..call.targets import Target
from ..devices import backend_of
from ..hooks.distributed import world_size
from ..isolation import Lost, can_fork, fork
from ..messages.labels import labels_of
from ..messages.repairs import Mend, unfinished, with_patch, with_suspects, with_usual_patch
from ..repair.attempts import Candidate, Question, Repair
from ..repair.containment import Stopped, contained
from ..repair.forward import mend_forward
from ..repair.search import mend_gradient
from ..repair.usual import EditsOf, usual_candidates, usual_edits
from ..util.callbacks import in_this_thread
from ..util.source import Site
from .advice import LEAST_OPERAND, keeps_outputs
from .protocol import Trials

MAX_ELEMENTS = 200_000  # of a call's inputs. On more, an edit that broadcasts the wrong way could take all memory
MAX_CRASHES = 3
_IN_FORWARD = {"wrong-output", "shape-mismatch", "mask-shape"}
MAX_USUAL = 8  # edits of a fault that is not in the arithmetic. Each takes a whole check

# All the searches of a case share its budget, or one fault that reaches many gradients would take many budgets.
CASE_BUDGET, LEAST_SHARE = 1.2, 0.1

T = TypeVar("T")
MayTry = Callable[[int], bool]  # hears the number of each candidate before it runs
Mender = Callable[[Question], Repair]


def try_edits(
    finding: Finding, target: Target, context: Trials, subject: RepeatableCall, lines: Sequence[Site] = ()
) -> Finding:
    """Return the finding with what a search for one edit of the arithmetic adds to it.

    `subject` is the target's call, in the dtype to measure in. `lines` are the only ones to edit.
    """
    return _search_apart(mend_gradient, finding, target, context, subject, lines)


def try_other_edits(finding: Finding, target: Target, context: Trials) -> Finding:
    """Return a finding that is not about a gradient with a patch, if a usual edit mends it or a reference shows one."""
    subject, reference = target.run.subject, context.reference if target is context.whole else None
    if not finding.diff and (edits_of := usual_edits(finding, has_reference=reference is not None)):
        finding = _apart(functools.partial(_try_usual, edits_of, finding, target, context), subject) or finding
    if finding.diff or reference is None or finding.code not in _IN_FORWARD:
        return finding
    mend, lines = functools.partial(mend_forward, reference=reference), [site for site, _ in labels_of(finding) if site]
    return _search_apart(mend, finding, target, context, subject, lines)


def _search_apart(
    mend: Mender, finding: Finding, target: Target, context: Trials, subject: RepeatableCall, lines: Sequence[Site]
) -> Finding:
    if not context.whole.run.subject.meter.seeks_patches:
        return finding
    search = functools.partial(_search, mend, finding, target, context, subject, lines)
    finding, spent = _apart(search, subject) or (finding, 0.0)
    context.whole.run.subject.meter.patch_work += spent
    return finding


def _apart(search: Callable[[MayTry, Monitor], T], subject: RepeatableCall) -> T | None:
    """Run the search in a fork, and after a crash again without that candidate. None if it cannot run safely."""
    if os.environ.get("GRADCHECK_CLI_PATCHES") == "0" or sum(value.numel() for value in subject.inputs) > MAX_ELEMENTS:
        return None
    if world_size() > 1:  # a collective in a fork would wait for ever
        return None
    devices, monitor = {value.device for value in subject.values}, subject.meter.monitor
    if not can_fork(devices):
        is_safe = monitor.is_apart and all(backend_of(device).survives_bad_kernels for device in devices)
        with in_this_thread():
            return search(lambda number: True, monitor) if is_safe else None
    current, crashed = ctypes.c_int.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_int))), set[int]()

    def may_try(number: int) -> bool:
        current.value = number  # in memory that the fork shares with us
        return number not in crashed

    with contextlib.suppress(fork.Unusable):
        while len(crashed) <= MAX_CRASHES:
            try:
                return fork.run(functools.partial(search, may_try), monitor)
            except Lost:
                if current.value in crashed:
                    break
                crashed.add(current.value)
    return None


def _search(
    mend: Mender,
    finding: Finding,
    target: Target,
    context: Trials,
    subject: RepeatableCall,
    lines: Sequence[Site],
    may_try: MayTry,
    monitor: Monitor,
) -> tuple[Finding, float]:
    """Return the finding with what the search found, and the share of a budget that it spent."""
    share = min(max(CASE_BUDGET - context.whole.run.subject.meter.patch_work, LEAST_SHARE), 1.0)
    subject.meter.monitor = monitor  # which the trials use
    subject = replace(subject, meter=Meter(monitor, subject.meter.deadline))
    question = Question(subject, target.run.lowest_precision, context.rng("repair"), lines, may_try, share)
    with torch.no_grad():
        repair = mend(question)
    return _with_repair(finding, target, context, repair), repair.spent


def _with_repair(finding: Finding, target: Target, context: Trials, repair: Repair) -> Finding:
    for candidate, held in repair.mends:
        if passes := _passes_with(candidate, finding, target, context):
            others = [other.site for other, its in repair.mends if other is not candidate and its >= held]
            is_certain = repair.is_complete and held == repair.variations and not (others or candidate.adds_code)
            return with_patch(finding, _mend(candidate, passes), held, repair, others, is_certain=is_certain)
    return with_suspects(unfinished(finding) if repair.is_late else finding, repair.suspects)


def _try_usual(
    edits_of: EditsOf, finding: Finding, target: Target, context: Trials, may_try: MayTry, monitor: Monitor
) -> Finding:
    run, sites = target.run, [site for site, _ in labels_of(finding) if site]
    run.subject.meter.monitor = monitor
    for number, candidate in enumerate(usual_candidates(edits_of, sites, run.subject, run.upstream)[:MAX_USUAL], 1):
        is_promising = False
        with contextlib.suppress(SyntaxError, Raised, Stopped), candidate.applied():
            is_promising = may_try(number) and _keeps_the_outputs(target)
        if is_promising and (passes := _passes_with(candidate, finding, target, context)):
            return with_usual_patch(finding, _mend(candidate, passes))
    return finding


def _passes_with(candidate: Candidate, finding: Finding, target: Target, context: Trials) -> str | None:
    """Run all the checks with an edit that has already run contained, and return what passes."""
    with contextlib.suppress(Raised), candidate.applied():
        return context.trial(target, finding, lambda subject: subject).passes
    return None


def _keeps_the_outputs(target: Target) -> bool:
    """Tell whether forward still computes the same where it was finite. Any other function might pass the checks."""
    run = target.run
    with contained():
        now = run.subject.evaluate()
    return (run.raised is not None and not run.raised.in_backward) or keeps_outputs(
        run, now, 0.0 if run.is_finite else LEAST_OPERAND
    )


def _mend(candidate: Candidate, passes: str) -> Mend:
    file = candidate.statement.function.file
    return Mend(candidate.site, file.diff(file.tidied(candidate.edit), shown(file.path)), passes)
