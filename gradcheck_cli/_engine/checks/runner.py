"""The one runner: it visits the targets of a case, applies the waivers, and decides how each check stands."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..._model.records import CheckStatus, Comparison, Finding, LayerGap, Severity
from ..._model.statuses import Among, merge
from ..call.hold import Constant, ConstantOp
from ..call.repeatable import DeviceLost, Meter, OutOfTime, Raised
from ..call.targets import Target, whole_target
from ..call.traced_run import observe
from ..explain.protocol import Remedy
from ..explain.repairs import try_other_edits
from ..messages import standings as words
from ..messages.assumptions import calls_left_out, only_in_the_whole
from ..messages.repairs import unfinished
from ..messages.trials import Trial
from .protocol import CheckResult, CheckSpec, Context, Fault, Found, Inconclusive, Passed, Proviso, Skipped, Waive

MAX_TRIAL_ELEMENTS = 200_000  # in a larger case, a remedy for a Function is tried on its call alone
_WAIVED = Skipped(words.WAIVED)


@dataclass
class CheckReport:
    """What the checks have come to."""

    statuses: list[CheckStatus] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    gaps: tuple[LayerGap, ...] = ()
    notes: list[str] = field(default_factory=list)
    provisos: list[Proviso] = field(default_factory=list)
    has_assumed: bool = False
    fatal_check: str | None = None  # the one whose probe made the device fail
    failed: list[Target] = field(default_factory=list)  # the targets that drew an error which is not waived

    @property
    def is_sound(self) -> bool:
        return all(status.status in ("pass", "skipped") for status in self.statuses)


@dataclass(frozen=True)
class _Failed:
    """A target drew an error that is not waived."""


class _Reported(NamedTuple):
    target: Target
    fault: Fault
    severity: Severity  # once waivers apply


_Standing = Passed | Skipped | Inconclusive | _Failed


def run_checks(specs: Sequence[CheckSpec], context: Context, waive: Waive, *, explains: bool = True) -> CheckReport:
    """Apply the checks in order. Without `explains`, a finding says only what detection shows."""
    runner = _Runner(with_trials(specs, context, waive), waive, explains=explains)
    for spec in specs:
        if spec.applies(context):
            runner.run(spec)
    runner.report.notes += calls_left_out(context.calls)
    return runner.report


def with_trials(specs: Sequence[CheckSpec], context: Context, waive: Waive) -> Context:
    """Return the context with a `trial` that runs these checks."""
    return replace(context, trial=functools.partial(_trial, specs, context, waive))


def _trial(
    specs: Sequence[CheckSpec], context: Context, waive: Waive, target: Target, finding: Finding, remedy: Remedy
) -> Trial:
    """Check the whole case again with a remedy applied, and failing that the call that the finding is about."""
    whole, helps = context.whole, False
    size = sum(tensor.numel() for tensor in (*whole.run.subject.inputs, *whole.run.evaluation.outputs))
    for chosen in dict.fromkeys([whole, target] if size <= MAX_TRIAL_ELEMENTS else [target]):
        if (report := _with_remedy(specs, context, waive, chosen, remedy)) is None:
            continue
        left = [other for other in report.findings if other.severity != "waived"]
        if report.is_sound and all(other.code != finding.code for other in left):
            return Trial("the case" if chosen is whole and context.source == "case" else "the call", helps=True)
        remains = any((other.key.line, other.severity) == (finding.key.line, finding.severity) for other in left)
        helps = helps or (bool(left) and not remains)
    return Trial(None, helps)


def _with_remedy(
    specs: Sequence[CheckSpec], context: Context, waive: Waive, target: Target, remedy: Remedy
) -> CheckReport | None:
    """Run the checks on a target with the remedy applied. None if it then raises, or has lost its gradient."""
    run = observe(remedy(target.run.subject), context.rng("first run"))
    reference = context.reference if target is context.whole else None  # which can tell if zeros are right
    if run.raised or not (reference or any(one is not None and one.any() for one in run.evaluation.gradients)):
        return None
    # A remedy is a mode, which the compiler would trace too.
    again = replace(context.about(replace(whole_target(run), usage=target.usage), remedy), on_cpu=None, compile=None)
    again = replace(again, reference=reference, source="case")
    runner = _Runner(again, waive, explains=False)
    for spec in specs:
        if spec.applies(again):
            runner.run(spec)
    return runner.report


class _Runner:
    def __init__(self, context: Context, waive: Waive, *, explains: bool) -> None:
        self.report, self._explains = CheckReport(), explains
        self._context, self._waive = context, waive
        self._reported: list[_Reported] = []
        self._ruled_out: dict[Target, str] = {}  # the targets that later checks cannot measure, and why
        self._failed: dict[str, set[Hashable]] = {}  # for each check, the Functions that failed it
        self._stopped: Skipped | None = None

    def run(self, spec: CheckSpec) -> None:
        """Apply one check, and add its status to the report."""
        if self._stopped is not None:
            status = status_of(spec.name, self._stopped)
        elif failed := [name for name in self._failed if name in spec.needs]:
            status = status_of(spec.name, Skipped(words.check_failed(failed[0])))
        else:
            self._context.whole.run.subject.meter.monitor.stage(spec.name)
            try:
                status = self._visit(spec)
            except OutOfTime as stop:
                status = status_of(spec.name, self._stop(spec, is_lost=isinstance(stop, DeviceLost)))
        self.report.statuses.append(status)

    def _stop(self, spec: CheckSpec, *, is_lost: bool) -> _Standing:
        self.report.fatal_check = spec.name if is_lost else None
        self._stopped = Skipped(words.NO_DEVICE_LEFT if is_lost else words.NO_TIME_LEFT)
        if spec.name in self._failed:
            return _Failed()
        return Inconclusive(words.DEVICE_LOST if is_lost else words.OUT_OF_TIME)

    def _visit(self, spec: CheckSpec) -> CheckStatus:
        """Check the calls and then the whole, so that a fault is charged to the Function that has it."""
        whole = self._context.whole
        holds = {hold for one in self._reported if one.severity == "error" for hold in self._holds_of(one.target)}
        on_calls, standings = [], []
        for target in self._calls_for(spec):
            # Another call of a Function that has failed this check would say nothing new.
            if target not in self._ruled_out and target.identity not in self._failed.get(spec.name, ()):
                result, standing = self._check(spec, target, holds, ())
                on_calls.append((target, result))
                standings.append((target, standing))
        if whole in self._ruled_out:
            return self._combined(spec, Skipped(self._ruled_out[whole]), standings)
        return self._combined(spec, self._check(spec, whole, holds, tuple(on_calls))[1], standings)

    def _calls_for(self, spec: CheckSpec) -> list[Target]:
        whole, calls = self._context.whole, self._context.calls
        if spec.on == "whole":
            return []
        targets = calls.finite() if whole in self._ruled_out else calls.chosen()  # its NaNs may have reached them too
        return [target for target in targets if target is not whole]

    def _holds_of(self, target: Target) -> list[Constant]:
        return [ConstantOp.of_call(target.call)] if target.call and target is not self._context.whole else []

    def _check(
        self, spec: CheckSpec, target: Target, holds: set[Constant], on_calls: tuple[tuple[Target, CheckResult], ...]
    ) -> tuple[CheckResult, _Standing]:
        """Run a check again and again with more held constant, for as long as it finds only what is waived.

        Returns its first result, and how it stands in the end. `holds` grows.
        """
        errors = tuple((one.target, one.fault.finding.code) for one in self._reported if _is_error(one.fault))
        context = replace(self._context, earlier=errors, on_calls=on_calls, has_failed=spec.name in self._failed)
        first = result = guarded(spec, target, replace(context, holds=frozenset(holds)))
        is_waived = False
        while isinstance(result, Found):
            more = {hold for fault in result.faults for hold in fault.hold} - holds
            holds |= more
            if (ending := self._report_all(spec, target, result)) is not None:
                holds.update(self._holds_of(target) if isinstance(ending, _Failed) else ())
                return first, ending
            is_waived = is_waived or any(map(_is_error, result.faults))
            if more:
                result = guarded(spec, target, replace(context, holds=frozenset(holds)))
            else:
                result = _WAIVED if is_waived else replace(result.otherwise, comparisons=())
        return first, self._after_waiver(spec, target, result) if is_waived else result

    def _report_all(self, spec: CheckSpec, target: Target, found: Found) -> _Failed | Skipped | Inconclusive | None:
        """Report the faults. Returns how the check ends, unless they are all warnings or waived."""
        severities = [self._report(target, fault) for fault in found.faults]
        self.report.comparisons += found.otherwise.comparisons
        self.report.gaps = self.report.gaps or found.otherwise.gaps
        if "error" not in severities:
            for fault, severity in zip(found.faults, severities, strict=True):
                if fault.doubt and severity == "warning":
                    return Inconclusive(fault.doubt)
            return Skipped(words.FOLLOWS) if None in severities else None
        self._failed.setdefault(spec.name, set()).add(target.identity)
        self.report.failed.append(target)
        if spec.foundation:
            self._rule_out(target, words.check_failed(spec.name))
        return _Failed()

    def _after_waiver(self, spec: CheckSpec, target: Target, result: Passed | Skipped | Inconclusive) -> _Standing:
        if spec.foundation and not spec.survives_waiver:
            self._rule_out(target, reason := words.nothing_to_measure(spec.name))
            return Inconclusive(words.mend_or_skip(reason))
        if not isinstance(result, Passed):
            return result
        return _WAIVED if result.sensitivity is None else replace(result, notes=(*result.notes, words.HELD))

    def _rule_out(self, target: Target, reason: str) -> None:
        self._ruled_out |= {target: reason, self._context.whole: reason}

    def _report(self, target: Target, fault: Fault) -> Severity | None:
        """Add a fault that is new. Returns its severity once waivers apply, or None if it follows from another."""
        finding = self._waive(fault.finding)
        for earlier in self._reported:
            if self._is_repeat(_Reported(target, fault, finding.severity), earlier):
                return earlier.severity
            is_own = target.call is None and not set(finding.names) & self._context.calls.names
            if is_own and earlier.severity == "error" and finding.key.line == earlier.fault.finding.key.line:
                return None
        self._reported.append(_Reported(target, fault, finding.severity))
        self.report.findings.append(finding)
        if self._explains and finding.severity != "waived":
            self._explain_latest(target, fault)
        return finding.severity

    def _explain_latest(self, target: Target, fault: Fault) -> None:
        """Whatever stops this, the fault stands, with less to say about it."""
        findings = self.report.findings
        try:
            findings[-1] = fault.explain() if fault.explain else findings[-1]
            findings[-1] = try_other_edits(findings[-1], target, self._context)
        except OutOfTime as stop:
            findings[-1] = findings[-1] if isinstance(stop, DeviceLost) else unfinished(findings[-1])
        except Raised:
            pass

    def _is_repeat(self, new: _Reported, old: _Reported) -> bool:
        """Tell whether it is the same fault again, in another call or now in the whole."""
        if new.fault.finding.key != old.fault.finding.key:
            return False
        is_in_the_whole = new.target is self._context.whole and old.target is not new.target
        return is_in_the_whole or (new.fault.aspect, new.severity) == (old.fault.aspect, old.severity)

    def _combined(self, spec: CheckSpec, own: _Standing, calls: list[tuple[Target, _Standing]]) -> CheckStatus:
        """Return the status of a check, from how it stands on the whole and on each call."""
        standings = [own, *(standing for _, standing in calls)]
        for standing in standings:
            self._keep_details(standing)
        whole = status_of(spec.name, own, self._context.whole)
        statuses = [status_of(spec.name, standing, target) for target, standing in calls]
        doubts = [status for status in statuses if status.status == "inconclusive"]
        # A call in doubt has been looked at as a part of the whole, unless the gradient there is too small to measure.
        covers = isinstance(own, Passed) and (own.sensitivity is not None or own.dtype is None)
        if _Failed() in standings or isinstance(own, Inconclusive) or (doubts and not covers):
            return merge([whole, *statuses], Among.PLACES)
        self.report.notes += [only_in_the_whole(doubt.functions[0], doubt.reason or "") for doubt in doubts]
        if _WAIVED in standings:
            if whole.sensitivity is None:
                return status_of(spec.name, _WAIVED)
            self.report.notes.append(words.HELD)
        if whole.status == "pass" or self._context.whole in self._ruled_out:
            return whole
        return merge([whole, *statuses], Among.PLACES)

    def _keep_details(self, standing: _Standing) -> None:
        if isinstance(standing, Passed | Skipped):
            self.report.notes += standing.notes
        if isinstance(standing, Passed):
            self.report.comparisons += standing.comparisons
            self.report.has_assumed |= standing.has_assumed
            self.report.provisos += [standing.proviso] if standing.proviso else []


def _is_error(fault: Fault) -> bool:
    """Tell whether it is one before waivers apply."""
    return fault.finding.severity == "error"


def without_fatal_probes(specs: Sequence[CheckSpec], avoid: Sequence[tuple[str, int]], meter: Meter) -> list[CheckSpec]:
    """Leave out the probes that made the device fail in an earlier process.

    Finite differences can do without a point. Any other check would take the refusal for the code's fault.
    """
    meter.avoid = {call for check, call in avoid if check == "gradient"}
    dropped = {check for check, _ in avoid} - {"gradient"}
    return [replace(spec, run=lambda *_: Skipped(words.AVOIDED)) if spec.name in dropped else spec for spec in specs]


def guarded(spec: CheckSpec, target: Target, context: Context) -> CheckResult:
    """Run a check. Code that ran once and raises when it is repeated leaves it inconclusive."""
    try:
        return spec.run(target, context)
    except Raised as raised:
        return Inconclusive(words.raised_again(type(raised.error).__name__))


def status_of(name: str, standing: _Standing, target: Target | None = None) -> CheckStatus:
    if isinstance(standing, Passed):
        return CheckStatus(name, "pass", dtype=standing.dtype, sensitivity=standing.sensitivity)
    if isinstance(standing, _Failed):
        return CheckStatus(name, "fail")
    if isinstance(standing, Skipped):
        return CheckStatus(name, "skipped", standing.reason)
    functions = (target.name,) if target and target.call else standing.functions
    return CheckStatus(name, "inconclusive", standing.reason, functions=functions, assume=standing.assume)
