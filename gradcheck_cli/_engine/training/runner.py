"""The one place that dates a run's findings, waives them, removes repeats, halts, and decides how each check stands."""

import contextlib
import functools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

from ..._model.functions import WAIVED
from ..._model.records import CheckStatus, Finding, Outcome, Severity
from ..._model.settings import Monitor, Settings
from ..._model.statuses import Among, merge_by_name
from ..._model.waivers import waive
from ..._model.wording import count
from ..checks.protocol import CheckResult, Fault, Found, Inconclusive, Passed, Skipped
from ..compat import torch_modes
from ..messages.training import dated
from ..repro.scripts import Script
from ..sources.program.calls import CallsInProgram
from .delayed_writes import DelayedWrites
from .events import EACH_ROUND, BeforeBackward, Event, OpRan
from .observers import NewObserver
from .rules import BREAKDOWNS, RULES, Rule
from .watcher import Watcher

MAX_FINDINGS = 50  # of each severity, so that waived ones cannot crowd out an error
FINISHED = CheckStatus("runs", "pass")


class Halt(BaseException):
    """Ends the watched code. Its own `except Exception` does not catch this."""

    def __init__(self, ending: CheckStatus) -> None:
        self.ending = ending


class RuleRunner:
    def __init__(
        self,
        settings: Settings,
        monitor: Monitor,
        script: Script | None,
        on_halt: Callable[[CheckStatus], None],
        observer: NewObserver | None = None,
    ) -> None:
        """Waivers may name the script, and saved calls import from it. `on_halt` need not return.

        With an observer, only the rules about errors and NaNs apply, and no Function is checked.
        """
        self._on_halt = on_halt
        name = os.path.basename(script.path) if script else None
        self._waive = functools.partial(waive, waivers=settings.ignore, case_name=name)
        self.watcher = Watcher(monitor, self._on_event, self._on_step)
        self._calls = CallsInProgram(settings, self.watcher, waive=self._waive, report=self._on_finding, script=script)
        self._script, self._observer = script, observer and observer(self.watcher, lambda: self.halt(FINISHED))
        self._rules = [rule(self.watcher) for rule in (BREAKDOWNS if observer else RULES)]
        if observer:
            self.watcher.listener, self.watcher.pace.may_skim = None, False
        self._delayed = DelayedWrites(self.watcher, self._calls.delayed)
        self._skimming: dict[type[Event], list[Rule]] = {}  # who hears each event, until the trace is whole again
        self.watcher.heard_ops = frozenset(name for rule in self._rules for name in rule.ops)
        self._settings, self._monitor = settings, monitor
        self._deadline = settings.timeout and time.monotonic() + settings.timeout
        self._findings: dict[object, Finding] = {}
        self._counts: Counter[Severity] = Counter()
        self._severities: dict[str, set[Severity]] = defaultdict(set)  # of the findings of each check
        self._stop: Halt | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Raises `Halt` if the run was halted, even if the code inside swallowed it."""
        with self._calls, self._observer.installed() if self._observer else contextlib.nullcontext():
            yield
        if self._stop is not None:
            raise self._stop

    def _on_event(self, event: Event) -> None:
        if self._stop is not None and isinstance(event, BeforeBackward):
            raise self._stop
        if self.watcher.pace.is_whole or self._calls.delayed.enabled:
            self._delayed.on(event)
        op = event.op.name if isinstance(event, OpRan) else None
        for rule in self._hearing(type(event)):
            if op is not None and op not in rule.ops:
                continue
            for fault in rule.hear(event):
                severity = self._report(fault, event.step)
                self._severities[rule.name].add(severity)
                if severity == "error" and rule.halts:
                    self.halt(CheckStatus("runs", "skipped", f"it was stopped when the {rule.name} check failed"))
        if self._observer:
            self._observer.on(event)

    def _hearing(self, kind: type[Event]) -> list[Rule]:
        if self.watcher.pace.is_whole or kind not in EACH_ROUND:
            self._skimming.clear()
            return self._rules
        if kind not in self._skimming:
            self._skimming[kind] = [rule for rule in self._rules if kind in rule.each_round and rule.applies]
        return self._skimming[kind]

    def _on_finding(self, finding: Finding) -> None:
        self._report(Fault(finding), self.watcher.steps)

    def _on_step(self) -> None:
        steps = self.watcher.steps
        self._monitor.stage(f"step {steps}")
        if self._settings.steps is not None and steps >= self._settings.steps:
            self.halt(FINISHED)
        if self._deadline and time.monotonic() > self._deadline:
            reason = f"the time limit was reached after {steps} steps; raise --timeout, or use --steps"
            self.halt(CheckStatus("runs", "inconclusive", reason))

    def halt(self, ending: CheckStatus) -> NoReturn:
        self._on_halt(ending)
        self._stop = Halt(ending)
        raise self._stop

    def _report(self, fault: Fault, step: int | None) -> Severity:
        """Report a fault once, at the step where it first shows. Returns its severity once waivers apply."""
        finding = self._waive(fault.finding)
        # Names are left out: one line is one fault, whichever parameters it reaches from step to step.
        key = finding.key._replace(owner=None), finding.severity
        is_known = key in self._findings or (finding.severity == "warning" and (key[0], "error") in self._findings)
        if not is_known and self._counts[finding.severity] < MAX_FINDINGS:
            if fault.explain is not None and finding.severity != "waived":
                finding = fault.explain()
            step = finding.evidence.get("step", step)  # another rank's part of it may have come later
            self._findings[key] = finding if step is None else dated(finding, step)
            self._counts[finding.severity] += 1
            self._monitor.found(self._findings[key])
        return finding.severity

    def raised(self, finding: Finding, step: int | None) -> CheckStatus:
        """Report the error that ended the watched code, and return that ending."""
        severity = self._report(Fault(finding), step)
        for rule in self._rules:
            if finding.code in rule.codes:
                self._severities[rule.name].add(severity)
        if severity == "error":
            return CheckStatus("runs", "fail")
        return CheckStatus("runs", "inconclusive", "the script raised an error that is waived, and did not finish")

    def conclude(self, ending: CheckStatus) -> Outcome:
        statuses = [ending]
        if ending.name != "runs":
            statuses.append(CheckStatus("runs", "skipped", "it did not finish"))
        self._calls.finish()
        if self._observer and self._script:
            with self.watcher.own_errors, torch_modes.untraced():
                self._observer.finish(self._script.path)
        notes = [] if self._observer else [f"{count(self.watcher.steps, 'step')} watched"]
        results = [(rule, self._finish(rule, ending)) for rule in self._rules if rule.applies]
        for rule, result in results:
            statuses.append(self._status(rule.name, result))
            notes += result.notes if isinstance(result, Passed) else ()
        return Outcome(
            (*merge_by_name(statuses, Among.PARTS), *self._calls.checks(), *self.watcher.own_errors.checks()),
            tuple(self._findings.values()),
            notes=(*notes, *self._calls.notes(), *self.watcher.own_errors.notes),
            calls=self._calls.repeats,
            flow=self.watcher.flow.record(),
        )

    def _finish(self, rule: Rule, ending: CheckStatus) -> CheckResult:
        """Ask a rule how it stands. A run that broke off proves nothing by what it lacks, and its ending says why."""
        with torch_modes.untraced():
            result = rule.result()
        if isinstance(result, Inconclusive) and ending.status != "pass":
            return Skipped("the script did not finish")
        if isinstance(result, Passed) and rule.needs_end and ending.status == "fail":
            return replace(result, notes=())
        if not isinstance(result, Found):
            return result
        if ending.status in ("fail", "skipped") or (rule.needs_end and ending.status != "pass"):
            return Skipped("the script did not finish")
        if any(one.code in rule.follows_from and one.severity == "error" for one in self._findings.values()):
            return Skipped("what it shows follows from another finding")
        self._severities[rule.name].update(self._report(fault, None) for fault in result.faults)
        return result.otherwise

    def _status(self, name: str, result: CheckResult) -> CheckStatus:
        if "error" in self._severities[name]:
            return CheckStatus(name, "fail")
        if isinstance(result, Inconclusive):
            return CheckStatus(name, "inconclusive", result.reason)
        if "waived" in self._severities[name]:
            return replace(WAIVED, name=name)
        return CheckStatus(name, "skipped", result.reason) if isinstance(result, Skipped) else CheckStatus(name, "pass")
