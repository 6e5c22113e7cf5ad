"""The one sampler of running code: which calls of each Function are checked, and what the checks have come to."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic  # bound now, since a test may mock the clock
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._model.functions import SECOND_BACKWARD, FunctionRecord, OutputUse, combined
from ..._model.records import CheckStatus
from ..._model.settings import Monitor, Settings
from ..._model.statuses import Among, merge
from ..compat import torch_modes, torch_private
from ..compat.bugs import OWN_CODE
from ..devices import fits_in_memory, is_foreign
from ..hooks.distributed import world_size
from ..isolation import Lost, Uncopyable, can_fork, run_isolated
from ..messages import functions as words
from ..trace.facts import Callee
from ..trace.graph import node_of
from ..trace.schedule import CallKind, Schedule
from ..util import source
from ..util.tensors import is_readable
from .jobs import CheckedCall, Job, check_call, mode_of, results_of
from .modules import is_buffer

T = TypeVar("T")

LATE_WIDENING = 2.0  # once its work is used up, a Function is still checked at a size this far from all so far...
OVERDRAFT = 2.0  # ...until it has had this many times its share
COSTLY = 0.5  # nominal seconds for one check
CHECK_BYTES = 48  # that a check takes for each element of a call's arguments, where those are
QUIET_SECONDS = 1.5  # after which a terminal is told what is being checked
MAX_MODES = 256  # of one Function, whose outputs are followed


@dataclass
class FunctionLog:
    """One Function or custom op that the program has called."""

    record: FunctionRecord
    schedule: Schedule = field(default_factory=Schedule)
    work: float = 0.0  # that its checks have taken, in nominal seconds
    uses: dict[str, OutputUse] = field(default_factory=dict)  # by mode
    calls: int = 0
    is_given_up: bool = False  # its checks hang, or cannot be isolated
    keeps_state: bool = False  # that only a fresh copy of its code puts back

    @property
    def is_closed(self) -> bool:
        """Whether it has failed, cannot be checked, or has nothing left to check but what is waived."""
        if self.is_given_up:
            return True
        return self.record.status is not None and self.record.status.status in ("fail", "skipped")

    def add(self, **shown: Any) -> None:
        """Add some fields of a record to what is known."""
        self.record = combined(self.record, FunctionRecord(self.record.name, "", 0, **shown))

    def current(self) -> FunctionRecord:
        return replace(self.record, uses=tuple(self.uses.values()), calls=self.calls)


class CallSampler:
    def __init__(self, settings: Settings, monitor: Monitor, allowance: float | None = None) -> None:
        """`allowance` is the work for each Function, in nominal seconds. With none, the schedule alone decides."""
        self.logs: dict[Hashable, FunctionLog] = {}
        self.settings, self._monitor, self._allowance = settings, monitor, allowance

    def log_of(self, callee: Callee) -> FunctionLog:
        if callee.identity not in self.logs:
            site = source.defined_at(callee.fn)
            record = FunctionRecord(callee.name, site.file if site else "", site.line if site else 0)
            self.logs[callee.identity] = FunctionLog(record)
        return self.logs[callee.identity]

    def is_due(self, log: FunctionLog, kind: CallKind, occasion: Hashable = None) -> bool:
        """Tell whether to check this call. The first half of an allowance goes to every new kind, in every test."""
        allowance = self._allowance
        if log.is_closed:
            return False
        if allowance is None:
            return log.schedule.is_due(kind)
        if log.work > allowance and not (
            log.work <= OVERDRAFT * allowance and log.schedule.widens(kind, LATE_WIDENING)
        ):
            return False
        occasion = occasion if log.work < allowance / 4 else None
        return log.schedule.is_due(kind, generous=log.work < allowance / 2, occasion=occasion)

    def has_room(self, log: FunctionLog, tensors: Sequence[Tensor]) -> bool:
        """Tell whether a call with these arguments can be copied and checked. If not, its Function is in doubt."""
        for device in {tensor.device for tensor in tensors}:
            needed = CHECK_BYTES * sum(tensor.numel() for tensor in tensors if tensor.device == device)
            if not fits_in_memory(needed, device):
                self.record(log, CheckedCall.in_doubt(words.no_room(needed)))
                return False
        return True

    def follow(self, log: FunctionLog, kind: CallKind, outputs: Sequence[Tensor]) -> None:
        """Note how the program uses a call that has just returned these floating outputs, while that may matter."""
        node = next(filter(None, map(node_of, outputs)), None)
        if node is None or log.is_closed:
            return
        if not log.record.checked or any(finding.cause == SECOND_BACKWARD for finding in log.record.findings):
            node.register_prehook(functools.partial(_note_pass, log, itertools.count()))
        numbers = {i: output.output_nr for i, output in enumerate(outputs) if output.requires_grad}
        if len(numbers) < 2 or len(log.uses) > MAX_MODES:
            return
        mode = mode_of(kind)
        if mode not in log.uses or not numbers.keys() <= set(log.uses[mode].nonzero):
            node.register_prehook(functools.partial(_note_use, log, mode, numbers))

    def seed(self, log: FunctionLog) -> int:
        return self.settings.seed + log.record.checked

    def check(self, log: FunctionLog, job: Job) -> CheckedCall:
        """Do a job in an isolated process, with a seed of its own, and count its work."""
        job = replace(
            job,
            sample=job.sample.without_history(),
            settings=replace(job.settings, seed=self.seed(log), timeout=None),
            known_provisos=frozenset((excused.mode, excused.outputs) for excused in log.record.excused),
            resets_its_code=log.keeps_state,
        )
        try:
            checked = self._with_its_state_reset(log, job, self._with_buffers(job))
        except Lost as lost:
            log.is_given_up = True
            return CheckedCall.in_doubt(words.HUNG if lost.has_hung else words.CRASHED)
        except Uncopyable as error:
            log.is_given_up = True
            return CheckedCall.in_doubt(words.not_isolated(str(error)))
        log.work += checked.work
        if checked.work > COSTLY or checked.is_glance:
            log.schedule.put_off_repeats(was_glance=checked.is_glance)
        log.add(excused=checked.excused, seconds=checked.seconds, repeats=checked.calls)
        return checked

    def _isolated(self, work: Callable[..., T], job: Job, **options: Any) -> T:
        devices = {tensor.device for tensor in job.tensors}
        monitor = _Announcing(self._monitor, job.sample.call.name)
        if job.has_other_ranks and not can_fork(devices):  # a helper has no process group to tell what communicates
            return work(job, self._monitor, **options)
        return run_isolated(functools.partial(work, job, **options), devices, monitor)

    def _with_buffers(self, job: Job) -> CheckedCall:
        """Do the job, and again if what it writes to is a module's buffer. Finding those takes a search of the heap."""
        checked = self._isolated(check_call, job)
        if not any(finding.code == "mutates-input" for finding in checked.findings):
            return checked
        buffers = frozenset(info.key for info in job.sample.call.arguments if info and is_buffer(info))
        return self._isolated(check_call, replace(job, buffers=buffers)) if buffers else checked

    def _with_its_state_reset(self, log: FunctionLog, job: Job, checked: CheckedCall) -> CheckedCall:
        """Tell a Function that is not repeatable from one that keeps state, such as a counter, and check that anew."""
        if not checked.has_failed("determinism"):
            return checked
        if not job.resets_its_code and not job.has_other_ranks:
            with contextlib.suppress(Uncopyable):
                if not (again := self._with_buffers(replace(job, resets_its_code=True))).has_failed("determinism"):
                    log.keeps_state = True
                    return again
        if not can_fork(tensor.device for tensor in job.tensors):
            return checked
        first, second = (self._isolated(results_of, job, poisons=poisons) for poisons in (False, True))
        return CheckedCall.in_doubt(words.KEEPS_STATE) if _are_equal(first, second) else checked

    def record(self, log: FunctionLog, report: CheckedCall) -> None:
        """Add one checked call to what is known of its Function."""
        if report.is_glance:
            return
        if not report.statuses:
            log.add(obstacle=words.NOT_FINITE)
            return
        status = overall(report.statuses)
        unresolved = int(status.status == "inconclusive")
        log.add(
            status=status, findings=tuple(report.findings), notes=tuple(report.notes), checked=1, unresolved=unresolved
        )


class _Announcing(Monitor):
    """Tells a terminal why the program stands still, once it has for a while."""

    def __init__(self, monitor: Monitor, name: str) -> None:
        self._monitor, self._name, self._due = monitor, name, monotonic() + QUIET_SECONDS

    def alive(self) -> None:
        self._monitor.alive()
        if monotonic() > self._due and os.isatty(2):
            self._due = math.inf
            os.write(2, f"gradcheck-cli: checking the gradient of {self._name} ...\n".encode(errors="replace"))


def _are_equal(first: Sequence[Tensor | None] | None, second: Sequence[Tensor | None] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    with torch_modes.untraced():
        return all(
            a is b or (a is not None and b is not None and a.equal(b)) for a, b in zip(first, second, strict=True)
        )


def overall(statuses: Sequence[CheckStatus]) -> CheckStatus:
    """Return the status of a call: that of its gradient, unless some check has failed or is in doubt."""
    telling = (one for one in statuses if one.name == "gradient" or one.status in ("fail", "inconclusive"))
    return replace(merge(telling, Among.PARTS), name="gradient")


def has_other_ranks() -> bool:
    """Tell whether there are other ranks, which a collective that one rank repeats alone would leave waiting."""
    return world_size() > 1


def _note_pass(log: FunctionLog, passes: Iterator[int], upstream: Sequence[Tensor | None]) -> None:
    if next(passes):
        log.add(is_run_twice=True)


def _note_use(log: FunctionLog, mode: str, numbers: Mapping[int, int], upstream: Sequence[Tensor | None]) -> None:
    use = log.uses.get(mode, OutputUse(mode))
    with OWN_CODE, torch_modes.untraced(), torch.no_grad():
        given = {i: gradient for i, number in numbers.items() if (gradient := upstream[number]) is not None}
        nonzero = {i for i, gradient in given.items() if i in use.nonzero or not _is_known_zero(gradient)}
    log.uses[mode] = OutputUse(mode, tuple({*use.sent, *given}), tuple({*use.nonzero, *nonzero}))


def _is_known_zero(gradient: Tensor) -> bool:
    """Look at its values only where that neither waits for another rank nor ends up in somebody's graph."""
    can_look = is_readable(gradient) and not is_foreign(gradient) and not torch_private.is_being_recorded()
    return can_look and not gradient.any()
