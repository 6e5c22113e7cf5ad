"""Checking a running program's hand-written derivatives on the values that they really receive."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...._model.functions import SECOND_BACKWARD, WAIVED
from ...._model.records import CheckStatus, Finding
from ...._model.settings import Monitor, Settings
from ...call.repeatable import Meter
from ...checks.protocol import Waive
from ...messages import functions as words
from ...repro.calls import save_case
from ...repro.scripts import Script
from ...trace.calls import take_sample
from ...trace.facts import Call, Sample
from ...trace.graph import BackwardPass
from ...trace.live import LiveTracer
from ...trace.schedule import CallKind, kind_of
from ...util.trees import tensors_in
from ..jobs import CheckedCall, Excuses, Job
from ..sampler import CallSampler, FunctionLog, has_other_ranks
from ..transformed import check_transformed
from .cancelling import Cancellations
from .delayed import DelayedGradients
from .peers import CallsOnRanks

MAX_SPARE_BYTES = 2**28  # between two backward passes, for the copies of calls that are not due


class CallsInProgram:
    """Inside `with calls:`, some calls of each Function and custom op are checked once a backward has reached them.

    It may be entered again, inside itself or later, and goes on from where it was.
    """

    def __init__(
        self,
        settings: Settings,
        tracer: LiveTracer,
        *,
        report: Callable[[Finding], None],
        waive: Waive,
        script: Script | None = None,
    ) -> None:
        """Calls are saved only if there is a `script` to import from."""
        self._tracer, tracer.listener = tracer, self
        self._settings, self._report, self._waive, self._script = settings, report, waive, script
        self._sampler = CallSampler(settings, monitor := _KeepingStage(tracer.monitor))
        self._meter = Meter(monitor)  # of the calls that follow errors and delayed gradients
        self._cancellations = Cancellations(self._meter, settings.seed)
        self.delayed = DelayedGradients(self._meter, self._found_at_step)
        self._on_ranks = CallsOnRanks(self._sampler, self._meter)
        self._kinds: dict[Hashable, CallKind] = {}  # of each Function's latest call
        self._saved: list[str] = []
        self._spare_bytes = self._depth = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "CallsInProgram":
        if not self._depth:
            self._undo.enter_context(self._tracer.active())
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._undo.close()

    @property
    def repeats(self) -> int:
        """The number of our own calls of the program's Functions."""
        return self._meter.calls + sum(log.record.repeats for log in self._sampler.logs.values())

    def take(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], tracked: Sequence[Tensor]
    ) -> Sample | None:
        log, identity = self._sampler.log_of(call.callee), call.callee.identity
        log.calls += 1
        if log.is_closed:
            return None
        kind = self._kinds[identity] = kind_of(call, args, kwargs)
        is_due = self._sampler.is_due(log, kind)
        if has_other_ranks():
            turn, is_wanted = self._on_ranks.turn(identity, is_due)
            return replace(take_sample(call, args, kwargs, tracked), turn=turn) if is_wanted else None
        if is_due and not self._sampler.has_room(log, tensors_in(args, kwargs)):
            return None
        if is_due:
            return replace(take_sample(call, args, kwargs, tracked), may_glance=log.schedule.is_glance)
        if self._wants_spare(log, identity, tensors_in(args, kwargs)):
            return replace(take_sample(call, args, kwargs, tracked), spare=True)
        return None

    def transformed(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        log = self._sampler.log_of(call.callee)
        log.calls += 1
        for report in check_transformed(self._sampler, call, args, kwargs, self._waive):
            self._sampler.record(log, report)
            self._report_all(report.findings)

    def _wants_spare(self, log: FunctionLog, identity: Hashable, tensors: Sequence[Tensor]) -> bool:
        """Tell whether a call that is not due may be needed: the error of one that is may cancel against its own."""
        owes = self.delayed.enabled and identity in self.delayed.deferred
        if log.record.checked and not self._cancellations.any_seen and not owes:
            return False
        self._spare_bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        return self._spare_bytes <= MAX_SPARE_BYTES

    def returned(self, call: Call, outputs: Sequence[Tensor]) -> None:
        if (kind := self._kinds.pop(call.callee.identity, None)) is not None:
            self._sampler.follow(self._sampler.log_of(call.callee), kind, outputs)

    def during(self, graph: BackwardPass) -> contextlib.AbstractContextManager[None]:
        has_called_a_function = bool(self._sampler.logs)
        return self._following(graph) if has_called_a_function else contextlib.nullcontext()

    @contextlib.contextmanager
    def _following(self, graph: BackwardPass) -> Iterator[None]:
        due = any(not note.sample.spare for note in graph.notes.values() if note and note.sample)
        is_alone = not has_other_ranks()  # both of these run other nodes again, and those may launch collectives
        with contextlib.ExitStack() as undo:
            if due and is_alone:
                undo.enter_context(self._cancellations.following(graph))
            if is_alone and self.delayed.enabled and graph.accumulates and (due or self.delayed.deferred):
                undo.enter_context(self.delayed.following(graph))
            yield

    def reached(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            log = self._sampler.log_of(sample.call.callee)
            if not sample.spare and not log.is_closed and (report := self._examine(log, sample)):
                self._sampler.record(log, report)
                self._found(sample, report.findings)
        self._cancellations.forget_samples()
        self._spare_bytes = 0
        for log in self._sampler.logs.values():
            self._withdraw_excuses(log)

    def _withdraw_excuses(self, log: FunctionLog) -> None:
        """Report each fault whose output the program has now sent a gradient."""
        if log.is_closed and not log.is_given_up:
            return
        for excused in log.record.excused:
            if (verdict := excused.verdict(log.uses.values())).status in ("fail", "skipped"):
                log.add(status=verdict)
                self._report(excused.finding)

    def _examine(self, log: FunctionLog, sample: Sample) -> CheckedCall | None:
        job = Job(sample, replace(self._settings, order=1 + sample.twice), "program", self._waive)
        if has_other_ranks():
            return self._on_ranks.check(log, job)
        delayed = {place: self.delayed.codes_left(sample, leaf) for place, (leaf, _) in enumerate(sample.leaves)}
        checked = self._sampler.check(
            log, replace(job, excuses=Excuses(self._cancellations.cancelled(sample), delayed))
        )
        for name in checked.cancelled:
            self._cancellations.trust(sample, name)
        for place, finding in checked.delayed:
            self.delayed.defer(sample, finding, sample.leaves[place][0])
        return checked

    def _found_at_step(self, sample: Sample, finding: Finding) -> None:
        finding, log = self._waive(finding), self._sampler.log_of(sample.call.callee)
        if log.record.status is not None and log.record.status.status == "fail":
            return
        log.add(status=CheckStatus("gradient", "fail") if finding.severity == "error" else WAIVED)
        if finding.code == "backward-missing":
            self._found(sample, [finding])
        else:  # a saved call would lack the code that writes the gradient
            self._report(finding)

    def _found(self, sample: Sample, findings: Sequence[Finding]) -> None:
        fails = any(finding.severity == "error" for finding in findings)
        can_save = sample.call.callee.identity not in self._on_ranks.communicating
        if fails and can_save and self._settings.save and self._script:
            self._saved.append(save_case(sample, self._script, self._settings.save, self._settings.assume))
        self._report_all(findings)

    def _report_all(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            if finding.cause != SECOND_BACKWARD:
                self._report(finding)

    def finish(self) -> None:
        """Report what had to wait for the end: the gradients left to a step, and whether backward ever ran twice."""
        self.delayed.finish()
        for log in self._sampler.logs.values():
            for finding in log.current().settled().findings:
                if finding.cause == SECOND_BACKWARD:
                    self._report(finding)

    def checks(self) -> list[CheckStatus]:
        """Return one for each Function and custom op that was called with gradients on."""
        return [self._status(identity, log) for identity, log in self._sampler.logs.items()]

    def _status(self, identity: Hashable, log: FunctionLog) -> CheckStatus:
        record, deferred = log.current().settled(), self.delayed.deferred.get(identity)
        status = record.status or CheckStatus("gradient", "skipped", words.UNREACHED)
        if status.status == "pass" and any(finding.severity == "waived" for finding in record.findings):
            status = WAIVED
        elif status.status == "pass" and deferred and deferred.findings and not deferred.matches:
            status = CheckStatus("gradient", "inconclusive", words.UNCOMPARED, functions=(record.name,))
        if status.status == "inconclusive":
            status = replace(status, reason=f"for {record.name}, {status.reason}")
        return replace(status, name=record.name)

    def notes(self) -> Iterator[str]:
        yield from self._saved
        for identity, log in self._sampler.logs.items():
            if self._status(identity, log).status != "pass":
                continue
            record, deferred = log.record, self.delayed.deferred.get(identity)
            yield from record.notes
            if deferred and deferred.matches:
                yield words.delayed_and_right(record.name)
            if record.unresolved:
                yield words.some_unresolved(record.name, record.unresolved, record.checked)


class _KeepingStage(Monitor):
    """Keeps the script's step as the stage that a crash is reported in."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def alive(self) -> None:
        self._monitor.alive()
