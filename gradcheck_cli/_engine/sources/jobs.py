"""Checking one call of a running program or test. All of it happens in an isolated process."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter  # bound now, since a test may mock the clock
from typing import Any, Literal

import torch
from torch import Tensor

from ..._model.functions import Excused
from ..._model.records import CheckStatus, Finding, Outcome
from ..._model.settings import Monitor, Settings
from ..call.isolating import Calls, Unrepeatable, isolate
from ..call.repeatable import Meter, Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import observe
from ..checks import CHECKS
from ..checks.protocol import Context, Fault, Proviso, Waive
from ..checks.runner import CheckReport, run_checks
from ..compat import torch_private
from ..compat.bugs import surfacing
from ..isolation import shipping
from ..messages import functions as words
from ..messages.assumptions import UNREPEATABLE
from ..numeric.decision import Budget
from ..ranks.calls import isolate_alone
from ..ranks.dtensors import Holders
from ..ranks.lockstep import alone
from ..trace.facts import Sample, TensorInfo
from ..trace.finite import is_bad
from ..trace.schedule import CallKind, kind_of
from ..util.randomness import probe_generator
from ..util.trees import tensors_in
from .repeating import lending, repeating

# Work is counted and never timed. These give a second of it, roughly, on one core of a usual machine.
CALLS_PER_SECOND = 1500
OPS_PER_SECOND = 100_000
ELEMENTS_PER_SECOND = 50_000_000

Search = Callable[[Sample, Settings, Monitor], Outcome | None]  # gives what a search around the call adds


@dataclass(frozen=True)
class Excuses:
    """What the program's own backward pass has shown of a call, should it be wrong by itself."""

    cancelled: frozenset[str] = frozenset()  # the inputs whose error vanishes further down the graph
    # By the place of a parameter among the sample's leaves: the codes of the faults that are left to the step.
    delayed: Mapping[int, frozenset[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    sample: Sample
    settings: Settings  # with the seed and the order of this check
    source: Literal["program", "tests"]
    waive: Waive
    given: tuple[Sequence[Any], Mapping[str, Any]] | None = None  # the caller's own arguments, which a closure may hold
    excuses: Excuses = Excuses()
    search: Search | None = None
    has_other_ranks: bool = False
    known_provisos: frozenset[Hashable] = frozenset()  # which need no explaining again
    buffers: frozenset[int] = frozenset()  # the storages of the arguments that are a module's buffers
    resets_its_code: bool = False  # each call starts from a fresh copy of the Function and all that it reaches

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in(self.sample.args, self.sample.kwargs)


@dataclass
class CheckedCall:
    """What a job has come to, as plain data."""

    statuses: Sequence[CheckStatus] = ()  # none, if it was no call to hold the Function to
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    excused: tuple[Excused, ...] = ()
    cancelled: list[str] = field(default_factory=list)  # the excuses that it used...
    delayed: list[tuple[int, Finding]] = field(default_factory=list)  # ...of either kind
    searched: Outcome | None = None
    needs_ranks: Holders = ()  # it communicates with these, and cannot be checked here
    is_glance: bool = False  # its gradient agreed along one direction, and it was not checked further
    calls: int = 0
    work: float = 0.0  # in nominal seconds
    seconds: float = 0.0

    @classmethod
    def in_doubt(cls, reason: str) -> "CheckedCall":
        return cls([CheckStatus("gradient", "inconclusive", reason)])

    @classmethod
    def of(cls, report: CheckReport) -> "CheckedCall":
        return cls(report.statuses, report.findings, report.notes)

    def has_failed(self, check: str) -> bool:
        return any((status.name, status.status) == (check, "fail") for status in self.statuses)


def _reset(copied: bytes) -> None:
    """Loading a copy of a class gives the class itself that copy's attributes."""
    shipping.loads(copied)


def check_call(job: Job, monitor: Monitor) -> CheckedCall:
    """Repeat the call by itself, and apply the checks to it."""
    meter, started = Meter(monitor), perf_counter()
    if torch_private.in_forward_mode() and not job.has_other_ranks:  # the check of a jvp needs the only level there is
        torch.autograd.forward_ad.exit_dual_level()
    with surfacing(), _as_called(job) as sample, repeating(sample, meter) as subject:
        if job.resets_its_code:
            subject.inventory.bindings.append(reset := functools.partial(_reset, shipping.dumps(subject.fn)))
            reset()
        checked, may_search = _check_subject(job, sample, subject)
    if job.search and may_search:
        checked.searched = job.search(job.sample, job.settings, monitor)
    return replace(checked, calls=meter.calls, seconds=perf_counter() - started)


def results_of(job: Job, monitor: Monitor, *, poisons: bool) -> list[Tensor | None] | None:
    """Make the call once, and return its outputs and gradients. `poisons` fills uninitialised memory with NaN."""
    with surfacing(), _as_called(job) as sample, repeating(sample, Meter(monitor)) as subject:
        with torch_private.poisoned_memory() if poisons else contextlib.nullcontext():
            run = observe(subject, probe_generator(job.settings.seed, "isolate"))
        return None if run.raised else [*run.evaluation.outputs, *run.evaluation.gradients]


def _as_called(job: Job) -> contextlib.AbstractContextManager[Sample]:
    return lending(job.sample, *job.given) if job.given else contextlib.nullcontext(job.sample)


def _check_subject(job: Job, sample: Sample, subject: RepeatableCall) -> tuple[CheckedCall, bool]:
    """Return the result, and whether the call is plain enough to search around."""

    def is_buffer(info: TensorInfo) -> bool:
        return info.key in job.buffers

    seed = job.settings.seed
    if sample.may_glance:
        glanced = isolate(sample, subject, probe_generator(seed, "isolate"), is_buffer, for_a_glance=True)
        if isinstance(glanced, Target) and _agrees_at_a_glance(job, sample, glanced):
            return CheckedCall(is_glance=True), False
        del glanced  # and its gradients
    if job.has_other_ranks:
        target = isolate_alone(sample, subject, seed, is_buffer)
    else:
        target = isolate(sample, subject, probe_generator(seed, "isolate"), is_buffer)
    if isinstance(target, tuple):
        return CheckedCall(needs_ranks=target), False
    if isinstance(target, Unrepeatable):
        return CheckedCall.in_doubt(UNREPEATABLE[target]), False
    if job.source == "tests" and any(map(_is_beyond_a_mask, (*subject.inputs, *target.run.evaluation.outputs))):
        return CheckedCall(), False
    if job.has_other_ranks and leaves_a_gradient_to_others(target, sample):
        return CheckedCall.in_doubt(words.DEFERS), False
    with alone() if job.has_other_ranks else contextlib.nullcontext():
        return _check_target(job, sample, target)


def _check_target(job: Job, sample: Sample, target: Target) -> tuple[CheckedCall, bool]:
    run, checked = target.run, CheckedCall()
    context = _context_of(job, sample, target, checked)
    before = run.subject.meter.calls
    report = run_checks(CHECKS, context, job.waive)
    elements = sum(tensor.numel() for tensor in (*run.subject.inputs, *run.evaluation.outputs))
    each = 1 / CALLS_PER_SECOND + len(run.trace.ops) / OPS_PER_SECOND + elements / ELEMENTS_PER_SECOND
    checked.work = each * (run.subject.meter.calls - before)
    mode = mode_of(kind_of(sample.call, sample.args, sample.kwargs))
    new = (one for one in report.provisos if (mode, one.outputs) not in job.known_provisos)
    checked.excused = tuple(_excused(mode, one, job.waive) for one in new)
    checked.statuses, checked.findings, checked.notes = report.statuses, report.findings, report.notes
    # A call that needed an assumption has preconditions that a variant would break.
    return checked, report.is_sound and not report.findings and not report.has_assumed


def _context_of(job: Job, sample: Sample, target: Target, checked: CheckedCall) -> Context:
    """`checked` is told of the excuses that are used."""
    settings = job.settings
    return Context(
        target,
        Calls(target, settings.seed),
        settings.seed,
        order=settings.order,
        assume=settings.assume,
        excuse=functools.partial(_excuse, job.excuses, sample, checked),
        source=job.source,
    )


def _agrees_at_a_glance(job: Job, sample: Sample, target: Target) -> bool:
    specs = [spec for spec in CHECKS if spec.name in ("mutation", "gradient")]
    context = replace(_context_of(job, sample, target, CheckedCall()), budget=Budget.QUICK)
    report = run_checks(specs, context, job.waive, explains=False)
    return report.is_sound and not report.findings


def mode_of(kind: CallKind) -> str:
    return repr(kind.switches)


def _excuse(
    excuses: Excuses, sample: Sample, checked: CheckedCall, target: Target, fault: Fault, context: Context
) -> str | None:
    """Excuse an error that the backward pass showed to cancel, or leave a parameter's gradient to the step."""
    assert fault.wrong_input is not None
    name = fault.wrong_input.name
    if name in excuses.cancelled:
        checked.cancelled.append(name)
        return words.cancels_in_the_program(target.name)
    slot = next(slot for slot in target.run.subject.slots if slot.name == name)
    for place, (_, copy) in enumerate(sample.leaves):
        if copy is slot.tensor and fault.finding.code in excuses.delayed.get(place, ()):
            checked.delayed.append((place, fault.finding))
            return ""
    return None


def _excused(mode: str, proviso: Proviso, waive: Waive) -> Excused:
    """Explain the fault now, while the call can still be repeated."""
    finding = proviso.fault.finding
    with contextlib.suppress(Raised):
        finding = proviso.fault.explain() if proviso.fault.explain else finding
    return Excused(mode, proviso.outputs, proviso.declarations, proviso.is_declared, waive(finding))


def leaves_a_gradient_to_others(target: Target, sample: Sample) -> bool:
    """Tell whether it returns None for a parameter, as a fused layer does that writes the gradient by other means."""
    parameters = {id(copy) for leaf, copy in sample.leaves if isinstance(leaf, torch.nn.Parameter)}
    slots = (slot for slot in target.run.subject.slots if slot.differentiable)
    pairs = zip(slots, target.run.evaluation.gradients, strict=True)
    return any(gradient is None and id(slot.tensor) in parameters for slot, gradient in pairs)


def _is_beyond_a_mask(tensor: Tensor) -> bool:
    """Tell whether it holds a NaN or an Inf, other than the -inf that masks some of its elements."""
    if not is_bad(tensor):
        return False
    masked = torch.zeros_like(tensor, dtype=torch.bool) if tensor.is_complex() else tensor.isneginf()
    return bool(masked.all() or not (masked | tensor.isfinite()).all())
