"""Checking hand-written calls at the moment that they are made, while their settings, mocks and closures still hold.

No backward pass has to reach a call, since it gets upstream gradients of ours.
"""

import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...._model import waivers
from ...._model.frames import Owner, owner_of
from ...._model.functions import FunctionRecord
from ...._model.records import CheckStatus, Finding
from ...._model.settings import Monitor, Settings
from ...compat import torch_functions, torch_modes, torch_private, torch_transforms
from ...compat.versions import TORCH
from ...messages import functions as words
from ...trace.calls import autocast_on, callee_of, kept_on_context, take_sample
from ...trace.facts import Call, Callee, Sample
from ...trace.graph import node_of
from ...trace.interceptor import CallInterceptor, PendingCall
from ...trace.ledger import Ledger
from ...trace.schedule import CallKind, kind_of
from ...util import source
from ...util.tensors import is_inexact
from ...util.trees import tensors_in
from ..jobs import Job, Search
from ..sampler import CallSampler, FunctionLog, has_other_ranks
from ..transformed import check_transformed


class CallsInTests:
    """Inside `with calls:`, some calls of each Function and custom op are checked as soon as they have returned.

    It may be entered again, inside itself or later, and goes on from where it was. The `timeout` of its settings is
    the work for each Function, in nominal seconds.
    """

    def __init__(self, settings: Settings, search: Search) -> None:
        self.test = ""  # what the program is running now, for the report
        self.device = "cpu"  # or the last other one that a checked call ran on
        self.bug: str | None = None  # the traceback of our first error, which must not reach the program
        self._settings, self._search = replace(settings, timeout=None), search
        self._sampler = CallSampler(settings, Monitor(), settings.timeout or math.inf)
        self._waive = functools.partial(waivers.waive, waivers=settings.ignore, case_name=None)
        self._latest: dict[Hashable, Job] = {}  # of each Function whose backward no test has differentiated yet
        self._done_twice: set[Hashable] = set()
        self._searched: set[Hashable] = set()
        self._depth = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "CallsInTests":
        if not self._depth:
            self._undo.enter_context(CallInterceptor(self._around).active())
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._undo.close()

    def _around(self, pending: PendingCall, proceed: Callable[[], Any]) -> Any:
        """Make the program's own call first, so that it is the one to raise, to warn and to fill caches."""
        taken = self._guarded(self._take, pending)
        returned = proceed()
        if taken is not None:
            self._guarded(self._after, pending, *taken, returned)
        return returned

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception:
            self.bug = self.bug or traceback.format_exc()
            return None

    def _take(self, pending: PendingCall) -> tuple[CallKind, Sample | None] | None:
        """Count the call, and copy what it receives if it is due. None if it is not one to look at."""
        log = self._sampler.log_of(pending.callee)
        with torch_modes.untraced():
            if not pending.is_differentiated or source.is_entered():  # there, `check` is at work on it
                return None
            log.calls += 1
            if log.calls == 1:
                log.add(test=self.test, obstacle=words.ONLY_RAISED)
            if obstacle := _obstacle(pending):
                log.add(obstacle=obstacle)
                return None
            unknown = (None,) * len(pending.args)
            call = Call(pending.callee, source.here(), unknown, autocast=autocast_on(pending.tracked[0].device))
            if any(map(torch_transforms.is_transformed, tensors_in(pending.args, pending.kwargs))):
                self._check_transformed(log, call, pending)
                return None
            if not self._sampler.is_due(log, kind := kind_of(call, pending.args, pending.kwargs), self.test):
                return kind, None
            if not self._sampler.has_room(log, tensors_in(pending.args, pending.kwargs)):
                return kind, None
            self.device = next((str(t.device) for t in pending.tracked if t.is_cuda or t.is_mps), self.device)
            ledger = Ledger(lambda leaf: 0)
            infos = tuple(ledger.fact(arg) if isinstance(arg, Tensor) else None for arg in pending.args)
            return kind, take_sample(replace(call, arguments=infos), pending.args, pending.kwargs, pending.tracked)

    def _check_transformed(self, log: FunctionLog, call: Call, pending: PendingCall) -> None:
        call = replace(call, backward=pending.backward)
        for report in check_transformed(self._sampler, call, pending.args, pending.kwargs, self._waive):
            self._sampler.record(log, replace(report, findings=self._dated(log, report.findings)))

    def _after(self, pending: PendingCall, kind: CallKind, sample: Sample | None, returned: Any) -> None:
        log = self._sampler.log_of(pending.callee)
        with torch_modes.untraced():
            outputs = [tensor for tensor in tensors_in([returned]) if is_inexact(tensor)]
            self._sampler.follow(log, kind, outputs)
            if pending.callee.identity not in self._done_twice and (
                node := next(filter(None, map(node_of, outputs)), None)
            ):
                node.register_prehook(functools.partial(self._on_backward, pending.callee))
            if sample is None:
                return
            numbers = tuple(tensor.output_nr if tensor.requires_grad else None for tensor in outputs)
            call = replace(
                sample.call, backward=pending.backward, output_numbers=numbers, kept=kept_on_context(outputs)
            )
            if not any(map(node_of, outputs)):
                log.add(status=CheckStatus("gradient", "pass"), notes=(words.NOT_DIFFERENTIABLE,))
                return
        self._check(log, replace(sample, call=call), pending)

    def _check(self, log: FunctionLog, sample: Sample, pending: PendingCall) -> None:
        identity, given = sample.call.callee.identity, (pending.args, pending.kwargs)
        search = self._search if self._settings.search and identity not in self._searched else None
        job = Job(sample, self._settings, "tests", self._waive, given)
        if identity not in self._done_twice:
            self._latest[identity] = job
        self._do(log, replace(job, search=search))

    def _on_backward(self, callee: Callee, upstream: object) -> None:
        """Check the second derivative too, the first time that a test records this backward to differentiate it."""
        if torch.is_grad_enabled() and self._depth and not source.is_entered() and callee.identity in self._latest:
            job, log = self._latest.pop(callee.identity), self._sampler.log_of(callee)
            self._done_twice.add(callee.identity)
            if not log.is_closed and job.settings.order < 2:
                self._guarded(self._do, log, replace(job, settings=replace(job.settings, order=2)))

    def _do(self, log: FunctionLog, job: Job) -> None:
        identity = job.sample.call.callee.identity
        with torch_transforms.outside_transforms():
            checked = self._sampler.check(log, job)
        self._sampler.record(log, replace(checked, findings=self._dated(log, checked.findings)))
        if outcome := checked.searched:
            self._searched.add(identity)
            has_failed = any(check.name == "search" and check.status == "fail" for check in outcome.checks)
            status = CheckStatus("gradient", "fail") if has_failed else None
            log.add(status=status, findings=tuple(self._dated(log, outcome.findings)), notes=outcome.searched)

    def _dated(self, log: FunctionLog, findings: Sequence[Finding]) -> list[Finding]:
        """Add the test that is running, and how many calls passed before this one."""
        passed = log.record.checked - log.record.unresolved
        evidence = {"test": self.test, "calls that passed": passed} if passed else {"test": self.test}
        return [replace(finding, evidence={**evidence, **finding.evidence}) for finding in findings]

    def records(self) -> list[FunctionRecord]:
        """Return one for each Function and custom op that was called, and for any other in the user's files."""
        operators = (Callee(name, fn, name) for name, fn in torch_functions.differentiable_operators().items())
        for callee in (*map(callee_of, torch_functions.hand_written_functions()), *operators):
            if (site := source.defined_at(callee.fn)) and owner_of(site.file) is Owner.USER:
                self._sampler.log_of(callee)
        records = (log.current() for log in self._sampler.logs.values())
        return [replace(record, notes=(*record.notes, *TORCH.notes())) for record in records]


def _obstacle(pending: PendingCall) -> str | None:
    if has_other_ranks():
        return words.ON_RANKS
    if torch_private.is_compiled_region() or torch_private.is_being_recorded() or torch_private.is_profiling():
        return words.WHILE_RECORDED
    return None
