"""The one place that visits the parts of a case, applies the waivers, and decides how each check stands."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ..._model.records import CheckStatus, Comparison, Finding, Severity
from ..call.hold import Constant, ConstantOp
from ..call.repeatable import DeviceLost, Meter, OutOfTime, Raised
from ..call.targets import Calls, Target, whole_target
from ..call.traced_run import observe
from ..explain.protocol import Remedy
from ..messages.trials import Trial
from ..trace.finite import is_bad
from .protocol import CheckResult, CheckSpec, Context, Fault, Found, Inconclusive, Passed, Skipped

MAX_TRIAL_ELEMENTS = 200_000  # in a larger case, a remedy for a Function is tried on its call alone

_OUT_OF_TIME = Inconclusive(
    "the time limit was reached although every call returned; raise --timeout, or use smaller inputs"
)
_DEVICE_LOST = Inconclusive(
    "a kernel failed on the values of a probe, though not on the case's own; "
    "keep the inputs further inside the code's domain"
)
_AVOIDED = Skipped("a kernel failed on the values or the layout of its probe")
_WAIVED = Skipped("its finding is waived")
_HELD = "the waived values were held constant, and the rest was checked"


@dataclass
class CheckReport:
    """What the checks have come to."""

    statuses: list[CheckStatus] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fatal_check: str | None = None  # the one whose probe made the device fail
    failed: list[Target] = field(default_factory=list)  # the parts that drew an error which is not waived


@dataclass(frozen=True)
class _Failed:
    """A part drew an error that is not waived."""


_Standing = Passed | Skipped | Inconclusive | _Failed


def run_checks(
    specs: Sequence[CheckSpec], context: Context, waive: Callable[[Finding], Finding], *, explains: bool = True
) -> CheckReport:
    runner = _Runner(replace(context, trial=functools.partial(_trial, specs, context, waive)), waive, explains=explains)
    for spec in specs:
        if spec.applies(context):
            runner.run(spec)
    runner.tally.notes += context.calls.notes()
    return runner.tally


def _trial(
    specs: Sequence[CheckSpec],
    context: Context,
    waive: Callable[[Finding], Finding],
    target: Target,
    finding: Finding,
    remedy: Remedy,
) -> Trial:
    """Check the whole case again with a remedy applied, and failing that the call that the finding is about."""
    whole, helps = context.whole, False
    size = sum(tensor.numel() for tensor in (*whole.run.subject.inputs, *whole.run.evaluation.outputs))
    for chosen in dict.fromkeys([*[whole] * (size <= MAX_TRIAL_ELEMENTS), target]):
        run = observe(remedy(chosen.run.subject), context.rng("first run"))
        gradients = [gradient for gradient in run.evaluation.gradients if gradient is not None]
        if run.raised or not any(gradient.any() for gradient in gradients):  # to lose the gradient is no remedy
            continue
        changed = whole_target(run)
        again = replace(context, whole=changed, calls=Calls(changed, context.seed, remedy), cache={}, on_cpu=None)
        again = replace(again, compile=None)  # a remedy is a mode, which the compiler would trace too
        runner = _Runner(again if chosen is whole else replace(again, reference=None), waive, explains=False)
        for spec in (spec for spec in specs if spec.applies(again) and (chosen is whole or spec.live)):
            runner.run(spec)
        left = [other for other in runner.tally.findings if other.severity != "waived"]
        sound = all(status.status in ("pass", "skipped") for status in runner.tally.statuses)
        if sound and not any(map(is_bad, gradients)) and all(other.code != finding.code for other in left):
            return Trial("the case" if chosen is whole and any(not spec.live for spec in specs) else "this call", True)
        remains = any((f.locations[:1], f.severity) == (finding.locations[:1], finding.severity) for f in left)
        helps = helps or (bool(left) and not remains)
    return Trial(None, helps)


class _Runner:
    def __init__(self, context: Context, waive: Callable[[Finding], Finding], *, explains: bool = True) -> None:
        self.tally, self._explains = CheckReport(), explains
        self._context, self._waive = context, waive
        self._reported: list[tuple[Target, Fault, Severity]] = []
        self._ruled_out: dict[Target, str] = {}  # the parts that later checks cannot measure, and why
        self._failed: list[tuple[str, object]] = []  # each check, and the Function that failed it
        self._stopped: Skipped | None = None

    def run(self, spec: CheckSpec) -> None:
        if self._stopped is not None:
            standing: _Standing = self._stopped
        elif failed := [name for name, _ in self._failed if name in spec.needs]:
            standing = Skipped(f"the {failed[0]} check failed")
        else:
            self._context.whole.run.subject.meter.monitor.stage(spec.name)
            try:
                standing = self._visit(spec)
            except OutOfTime as stop:
                lost = isinstance(stop, DeviceLost)
                self.tally.fatal_check = spec.name if lost else None
                self._stopped = Skipped("the device has failed" if lost else "the time limit was reached")
                standing = _Failed() if spec.name in dict(self._failed) else _DEVICE_LOST if lost else _OUT_OF_TIME
        self.tally.statuses.append(_status(spec.name, standing))

    def _visit(self, spec: CheckSpec) -> _Standing:
        """The calls come first, so that a fault is charged to the Function that has it."""
        whole, results = self._context.whole, []
        calls = [] if spec.on == "whole" else [target for target in self._context.calls.chosen() if target is not whole]
        if whole in self._ruled_out:  # its NaNs may have reached them too
            calls = [target for target in calls if target.run.is_finite]
        holds = {
            hold for target, _, severity in self._reported if severity == "error" for hold in self._holds_of(target)
        }
        for target in calls:
            if target not in self._ruled_out and not self._has_failed(target, spec):
                results.append((target, *self._check(spec, target, holds, ())))
        on_calls = tuple((target, result) for target, result, _ in results)
        if whole in self._ruled_out:
            own: _Standing = Skipped(self._ruled_out[whole])
        elif spec.on == "calls" and not whole.call:
            own = Skipped("there is no hand-written backward")
        else:
            own = self._check(spec, whole, holds, on_calls)[1]
        return self._combined(spec, own, [(target, standing) for target, _, standing in results])

    def _holds_of(self, target: Target) -> list[Constant]:
        return [ConstantOp.of_call(target.call)] if target.call and target is not self._context.whole else []

    def _has_failed(self, target: Target, spec: CheckSpec) -> bool:
        """Whether another call of the same Function has failed this check, so that this one would say nothing new."""
        return (spec.name, target.identity) in self._failed

    def _check(
        self, spec: CheckSpec, target: Target, holds: set[Constant], on_calls: tuple[tuple[Target, CheckResult], ...]
    ) -> tuple[CheckResult, _Standing]:
        """Runs again with more held constant, for as long as it finds only what is waived. `holds` grows."""
        errors = tuple((p, f.finding.code) for p, f, _ in self._reported if f.finding.severity == "error")
        context = replace(self._context, earlier=errors, on_calls=on_calls, has_failed=spec.name in dict(self._failed))
        first, waived = None, False
        while True:
            result = _guarded(spec, target, replace(context, holds=frozenset(holds)))
            first = first or result
            if not isinstance(result, Found):
                break
            severities = [self._report(target, fault) for fault in result.faults]
            more = {hold for fault in result.faults for hold in fault.hold} - holds
            holds |= more
            self.tally.comparisons += result.otherwise.comparisons
            if "error" in severities:
                holds.update(self._holds_of(target))
                return first, self._fail(spec, target)
            if None in severities:
                return first, Skipped("what it found follows from an earlier finding")
            waived = waived or any(fault.finding.severity == "error" for fault in result.faults)
            if not more:
                result = _WAIVED if waived else replace(result.otherwise, comparisons=())
                break
        if waived and spec.foundation and not spec.survives_waiver:
            return first, self._rule_out(target, f"a waived finding of the {spec.name} check leaves nothing to measure")
        if waived and isinstance(result, Passed):
            result = _WAIVED if result.sensitivity is None else replace(result, notes=(*result.notes, _HELD))
        return first, result

    def _fail(self, spec: CheckSpec, target: Target) -> _Failed:
        self._failed.append((spec.name, target.identity))
        self.tally.failed.append(target)
        if spec.foundation:
            self._rule_out(target, f"the {spec.name} check failed")
        return _Failed()

    def _rule_out(self, target: Target, reason: str) -> Inconclusive:
        self._ruled_out |= {target: reason, self._context.whole: reason}
        return Inconclusive(f"{reason}; mend it, or skip the case")

    def _report(self, target: Target, fault: Fault) -> Severity | None:
        """The fault's severity once waivers apply. None if it merely follows from an earlier error."""
        finding = self._waive(fault.finding)
        for other_part, other, severity in self._reported:
            seen_again = target is self._context.whole and other_part is not target and fault.site == other.site
            if (fault.key == other.key and severity == finding.severity) or (
                seen_again and finding.code == other.finding.code and other.finding.names[:1] == finding.names[:1]
            ):
                return severity
            if (
                severity == "error"
                and target.call is None
                and fault.site == other.site
                and not set(finding.names) & self._functions()
            ):
                return None
        self._reported.append((target, fault, finding.severity))
        self.tally.findings.append(finding)
        if self._explains and fault.explain is not None and finding.severity != "waived":
            with contextlib.suppress(Raised, OutOfTime):  # the fault stands, with less to say about it
                self.tally.findings[-1] = fault.explain()
        return finding.severity

    def _functions(self) -> set[str]:
        return {call.name for call in self._context.whole.run.calls}

    def _combined(self, spec: CheckSpec, own: _Standing, calls: list[tuple[Target, _Standing]]) -> _Standing:
        standings = [own, *(standing for _, standing in calls)]
        for standing in standings:
            if isinstance(standing, Passed | Skipped):
                self.tally.notes += standing.notes
            if isinstance(standing, Passed):
                self.tally.comparisons += standing.comparisons
        if any(isinstance(standing, _Failed) for standing in standings):
            return _Failed()
        doubts = [(target, standing) for target, standing in calls if isinstance(standing, Inconclusive)]
        if isinstance(own, Inconclusive) or (doubts and not isinstance(own, Passed)):
            return own if isinstance(own, Inconclusive) else doubts[0][1]
        self.tally.notes += [
            f"{target.name} was checked only as a part of the whole: {doubt.reason}" for target, doubt in doubts
        ]
        if _WAIVED in standings:
            measured = isinstance(own, Passed) and own.sensitivity is not None
            self.tally.notes += [_HELD] * measured
            return own if measured else _WAIVED
        if self._context.whole in self._ruled_out:
            return own
        return next((standing for standing in standings if isinstance(standing, Passed)), own)


def without_fatal_probes(specs: Sequence[CheckSpec], avoid: Sequence[tuple[str, int]], meter: Meter) -> list[CheckSpec]:
    """Finite differences can do without a point. Any other check would take the refusal for the code's fault."""
    meter.avoid = {call for check, call in avoid if check == "gradient"}
    dropped = {check for check, _ in avoid} - {"gradient"}
    return [replace(spec, run=lambda *_: _AVOIDED) if spec.name in dropped else spec for spec in specs]


def _guarded(spec: CheckSpec, target: Target, context: Context) -> CheckResult:
    try:
        return spec.run(target, context)
    except Raised as raised:
        return Inconclusive(
            f"the code raised {type(raised.error).__name__} in a repeated call; make it safe to call again"
        )


def _status(name: str, standing: _Standing) -> CheckStatus:
    if isinstance(standing, Passed):
        return CheckStatus(name, "pass", dtype=standing.dtype, sensitivity=standing.sensitivity)
    if isinstance(standing, _Failed):
        return CheckStatus(name, "fail")
    return CheckStatus(name, "skipped" if isinstance(standing, Skipped) else "inconclusive", standing.reason)
