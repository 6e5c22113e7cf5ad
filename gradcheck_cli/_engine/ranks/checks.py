"""The one list of checks, made to run on all ranks together. Every rank runs the same runner on the same results.

Most checks need only one rank's results, and take turns. Derivatives are judged on the joint function of all ranks.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._model.exceptions import NOT_ON_RANKS
from ..._model.ranks import merged_findings, on_rank
from ..._model.records import CheckStatus, Finding
from ..._model.statuses import Among, merge
from ..call.assumptions import Assumption, Basis, assumptions_of, restricted
from ..call.edits import edited
from ..call.hold import Constant, ConstantOp, held
from ..call.isolating import Calls, Unrepeatable
from ..call.repeatable import Meter, OutOfTime, Raised, RepeatableCall
from ..call.targets import CallUsage, Target
from ..checks import CHECKS
from ..checks.assuming import Assumed, judge_assuming
from ..checks.gradient.alone import unless_excused
from ..checks.gradient.cancelling import MOSTLY, disturbed, kind_at
from ..checks.gradient.ordinary import FaultsAt, at_an_ordinary_point
from ..checks.protocol import (
    CheckResult,
    CheckSpec,
    Context,
    Fault,
    Found,
    Inconclusive,
    Passed,
    Skipped,
    Waive,
    WrongInput,
)
from ..checks.runner import guarded, status_of, with_trials
from ..checks.second_order import backward_of, refusal
from ..messages import ranks as wording
from ..messages.assumptions import UNREPEATABLE
from ..messages.gradient import no_gradient
from ..messages.graph import cancels
from ..messages.second_order import wrong_second_order
from ..messages.trials import Trial
from ..numeric.decision import Budget
from ..trace.recorder import Recorder
from .blame import Inquiry, Reached, as_on, undeclared_outputs
from .calls import finding_for, judge_call
from .followers import in_turn
from .link import Link, sendable
from .lockstep import IN_PAIRS, Collective, alone, in_step
from .measuring import JointVerdict, measure
from .view import RankView


class RankCalls(Calls):
    """The calls that backward reached on every rank, in one order."""

    def __init__(self, whole: Target, link: Link, reached: Sequence[Reached]) -> None:
        super().__init__(replace(whole, run=replace(whole.run, trace=Recorder())), 0)
        self._link, self._reached = link, reached
        self._names = {
            name for some in link.exchange([call.name for call in whole.run.calls]).values() for name in some
        }

    def chosen(self) -> list[Target]:
        return [one.target for one in self._reached]

    def finite(self) -> list[Target]:
        flags = self._link.exchange([target.run.is_finite for target in self.chosen()]).values()
        return [target for target, *finite in zip(self.chosen(), *flags, strict=True) if all(finite)]

    @property
    def names(self) -> set[str]:
        return self._names


@sendable
@dataclass(frozen=True)
class _RankResult:
    """One rank's result of a check, in a form that can be sent."""

    status: CheckStatus
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    holds_more: bool = False  # it has something more to hold constant, should its faults be waived
    is_late: bool = False
    wrong_input: tuple[int, str, float, bool, bool] | None = None


class RankChecks:
    def __init__(
        self, view: RankView, launched: Sequence[Collective], reached: Sequence[Reached], meter: Meter, waive: Waive
    ) -> None:
        """`view` is this rank's share of the whole, and `launched` the collectives that it launched there."""
        self._link, self._view, self._launched, self._meter, self._waive = view.link, view, launched, meter, waive
        self._reached = reached
        self._lacks_a_declaration = False  # with which the case would pass; other calls then fail for the same reason
        self._together = {one.target: one.together for one in reached if one.together}

    def specs(self) -> list[CheckSpec]:
        return [
            replace(spec, run=functools.partial(self._run, spec), applies=functools.partial(self._applies, spec))
            for spec in CHECKS
        ]

    def _applies(self, spec: CheckSpec, context: Context) -> bool:
        return self._any(spec.applies(context))

    def _any(self, flag: bool) -> bool:
        return any(self._link.exchange(flag).values())

    def _run(self, spec: CheckSpec, target: Target, context: Context) -> CheckResult:
        if reason := NOT_ON_RANKS.get(spec.name):
            return Skipped(reason, (wording.not_checked(spec.name, reason),))
        if spec.name == "gradient" and target.call:
            return unless_excused(functools.partial(self._run_once, spec), target, context)
        return self._run_once(spec, target, context)

    def _run_once(self, spec: CheckSpec, target: Target, context: Context) -> CheckResult:
        if target is not context.whole and target not in self._together:
            with alone():
                own = self._attempt(spec, target, self._by_itself(target, context))
        elif spec.name == "gradient":
            own = self._call_gradient(target, context) if target.call else self._whole_gradient(target, context)
        elif spec.name == "second-order":
            own = self._second_order(target, context)
        elif spec.name == "layout" and self._sends_in_pairs(target):
            own = Skipped(wording.IN_PAIRS)
        else:
            own = in_turn(self._link, target, context.reference, functools.partial(self._lead, spec, target, context))
        return self._agreed(spec.name, own, context)

    def _by_itself(self, target: Target, context: Context) -> Context:
        """Return the context for a call that needs no other rank, in which remedies can be tried on that call."""
        earlier = Context(target, Calls(target, context.seed), context.seed, assume=context.assume, source="program")
        return replace(with_trials(CHECKS, earlier, self._waive), holds=context.holds, earlier=context.earlier)

    def _lead(self, spec: CheckSpec, target: Target, context: Context, led: Target) -> CheckResult | None:
        """Run a check in this rank's turn. A remedy that one rank applied alone would prove nothing."""
        earlier = tuple((led if other is target else other, code) for other, code in context.earlier)
        whole = led if target is context.whole else context.whole
        own = replace(context, whole=whole, earlier=earlier, trial=lambda *_: Trial(None, helps=True))
        return self._attempt(spec, led, own) if spec.applies(context) else Skipped(wording.NOTHING_HERE)

    def _attempt(self, spec: CheckSpec, target: Target, context: Context) -> CheckResult | None:
        """Run a check on this rank, and explain its faults while the others still follow. None if time runs out."""
        try:
            result = guarded(spec, target, context)
        except OutOfTime:
            return None
        return replace(result, faults=tuple(map(_explained, result.faults))) if isinstance(result, Found) else result

    def _sends_in_pairs(self, target: Target) -> bool:
        """Tell whether it uses `send`. gloo refuses another layout there, and nothing could call off the receiver."""
        launched = self._together[target].launched if target in self._together else self._launched
        return self._any(any(one.name in IN_PAIRS for one in launched))

    def _agreed(self, name: str, own: CheckResult | None, context: Context) -> CheckResult:
        """Return one result for those of all ranks. Only what a fault holds constant stays each rank's own."""
        results: dict[int, _RankResult] = self._link.exchange(_to_send(name, own, context))
        if any(result.is_late for result in results.values()):
            raise OutOfTime
        status = merge((result.status for result in results.values()), Among.PLACES)
        notes = tuple(dict.fromkeys(note for result in results.values() for note in result.notes))
        passed = Passed(
            status.dtype, status.sensitivity, notes, proviso=own.proviso if isinstance(own, Passed) else None
        )
        found = [(rank, finding) for rank, result in results.items() for finding in result.findings]
        if findings := merged_findings(found, len(results)):
            holds = _holds_of(own)
            if any(result.holds_more for result in results.values()):  # so every rank runs the check again
                holds += (ConstantOp(("round", len(context.holds)), None),)
            return Found(tuple(Fault(one, hold=holds, wrong_input=_wrong_input(results)) for one in findings), passed)
        if status.status == "inconclusive":
            return Inconclusive(status.reason or "", status.functions, status.assume)
        return passed if status.status == "pass" else Skipped(status.reason or "", notes)

    def _judged(
        self, target: Target, context: Context, measure_view: Callable[[RepeatableCall], JointVerdict]
    ) -> Assumed[JointVerdict]:
        """Judge a joint derivative within the assumptions that need no further call of the function."""

        def common_guesses(*_: object) -> list[Assumption]:
            own = _own_assumptions(target, context)
            guesses = {one.name: one for one in own if (one.kind, one.basis) == ("symmetric", Basis.VALUES)}
            everyones = self._link.exchange(list(guesses)).values()
            return [one for name, one in guesses.items() if all(name in names for names in everyones)]

        # What is declared or shown differs from rank to rank, and so cannot be a step that all of them take.
        shown = _shown(target, context)
        within = replace(restricted(target, shown, context.rng("assumptions")) or target, usage=CallUsage())
        return judge_assuming(within, context, lambda one: measure_view(one.run.subject), common_guesses)

    def _call_gradient(self, target: Target, context: Context) -> CheckResult:
        if context.has_failed and self._lacks_a_declaration:
            return Skipped(wording.A_CALL_IS_WRONG)
        call = self._together[target]

        def measure_view(subject: RepeatableCall) -> JointVerdict:
            view = replace(call.share, subject=held(subject, context.holds, target.identity))
            return judge_call(replace(call, share=view), self._meter, context.seed, any_reading=True)

        assumed = self._judged(target, context, measure_view)
        if doubt := assumed.doubt():
            return doubt
        if (ruling := assumed.judged).fails:
            return Found((self._fault_of_call(target, context, ruling),))
        if target is not context.whole:
            return _as_result(ruling, ())

        def faults_at(subject: RepeatableCall) -> list[Fault]:
            nearby = measure_view(subject)
            return [self._fault_of_call(target, context, nearby)] if nearby.fails else []

        return self._nearby(assumed, context, faults_at) or _as_result(ruling, ruling.notes)

    def _nearby(self, assumed: Assumed[JointVerdict], context: Context, faults_at: FaultsAt) -> CheckResult | None:
        """Judge an ordinary point too, once the given one has passed."""
        if assumed.judged.verdict != "pass":
            return None
        target = replace(assumed.target, usage=context.whole.usage)
        return at_an_ordinary_point(target, context, faults_at, _shown(context.whole, context), self._any)

    def _fault_of_call(self, target: Target, context: Context, ruling: JointVerdict) -> Fault:
        assert target.call is not None
        call = self._together[target]
        names, wrong = target.run.subject.names, None
        is_missing = ruling.name in names and target.run.evaluation.gradients[names.index(ruling.name)] is None
        own = on_rank(no_gradient(target, ruling.name), ruling.rank) if is_missing else finding_for(call, ruling)
        finding = as_on(self._link, ruling.rank, own)
        if ruling.name in names:
            wrong = WrongInput(names.index(ruling.name), ruling.name, ruling.share, False, lambda: ruling.could_cancel)
        if target is not context.whole and not context.holds:
            undeclared, finding = finding, self._inquiry(context).with_declaration(finding)
            self._lacks_a_declaration = finding is not undeclared
        return Fault(finding, hold=(ConstantOp.of_call(target.call),), wrong_input=wrong)

    def _inquiry(self, context: Context) -> Inquiry:
        return Inquiry(self._view, self._launched, self._meter, context.seed)

    def _holds(self, context: Context) -> set[Constant]:
        by_design = {ConstantOp.of_cut(cut) for cut in self._view.run.trace.cuts if cut.cause.by_design}
        return {*context.holds, *by_design}

    def _measure_whole(self, context: Context, subject: RepeatableCall, **options: Any) -> JointVerdict:
        view = replace(self._view, subject=held(subject, self._holds(context)))
        return measure(view, self._meter, context.seed, **options)

    def _whole_gradient(self, target: Target, context: Context) -> CheckResult:
        if context.has_failed:
            return Skipped(wording.A_CALL_IS_WRONG)
        assumed = self._judged(target, context, functools.partial(self._measure_whole, context))
        if doubt := assumed.doubt():
            return doubt
        if (ruling := assumed.judged).fails:
            return Found((self._fault_of_whole(context, assumed.target.run.subject, ruling),))

        def faults_at(subject: RepeatableCall) -> list[Fault]:
            if self._measure_whole(context, subject, budget=Budget.QUICK).verdict == "pass":
                return []
            nearby = self._measure_whole(context, subject)
            return [self._fault_of_whole(context, subject, nearby)] if nearby.fails else []

        undeclared = undeclared_outputs(self._view)
        notes = [wording.counted_on_each_rank(undeclared)] if undeclared else []
        return self._nearby(assumed, context, faults_at) or _as_result(ruling, (*ruling.notes, *notes))

    def _fault_of_whole(self, context: Context, subject: RepeatableCall, ruling: JointVerdict) -> Fault:
        inquiry = Inquiry(replace(self._view, subject=subject), self._launched, self._meter, context.seed)
        blame = inquiry.blame(ruling, self._reached, self._holds(context))
        return Fault(blame.finding, hold=blame.holds)

    def cancels(self, target: Target, fault: Fault, context: Context) -> str | None:
        """Excuse a call of a case, if the whole passes, and would not with a far smaller error in that gradient."""
        wrong = fault.wrong_input
        if target is context.whole or wrong is None or wrong.only_here or not wrong.could_cancel():
            return None

        def verdict_of(whole: Target) -> str:
            measure_view = functools.partial(self._measure_whole, context, explains=False)
            return self._judged(whole, context, measure_view).judged.verdict

        noise = functools.partial(disturbed, replace(wrong, share=wrong.share / MOSTLY), {kind_at(target)})
        noisy = context.whole.with_subject(edited(context.whole.run.subject, target.identity, noise))
        return cancels(target.name) if verdict_of(context.whole) == "pass" and verdict_of(noisy) == "fail" else None

    def _second_order(self, target: Target, context: Context) -> CheckResult:
        if context.order < 2 or target in self._together:
            return Skipped("not asked for")
        refused = None
        with in_step(self._link) as region:
            try:
                second = backward_of(target, context).run
            except Raised as raised:
                refused = None if region.refused else refusal(target, context, raised.error)
        if self._any(bool(refused or region.refused)):
            return refused or Inconclusive(UNREPEATABLE[Unrepeatable.UNEVEN])
        # Its inputs are the case's and the upstream gradients, and its outputs have the names of the case's inputs.
        view, outputs = self._view, enumerate(target.run.forward.outputs)
        tracked = [output.name for i, output in outputs if output.tracked and i not in view.subject.left_out]
        upstream = dict(zip(second.subject.names[len(view.subject.names) :], map(view.holders, tracked), strict=True))
        ruling = measure(
            RankView(self._link, second, second.subject, {**view.shared, **upstream}), self._meter, context.seed
        )
        if not ruling.fails:
            return _as_result(ruling, ())
        return Found.of(as_on(self._link, ruling.rank, on_rank(wrong_second_order(target, ruling.name), ruling.rank)))


def _own_assumptions(target: Target, context: Context) -> list[Assumption]:
    """Return the assumptions for this rank's share that need no further call of the function."""
    with alone():
        found = assumptions_of(target, context.assume)
    return [one for one in found if one.kind in ("symmetric", "unused", "constrained") and one.index is not None]


def _shown(target: Target, context: Context) -> list[Assumption]:
    return [one for one in _own_assumptions(target, context) if one.basis is not Basis.VALUES]


def _as_result(ruling: JointVerdict, notes: tuple[str, ...]) -> Passed | Skipped | Inconclusive:
    status = ruling.status
    if status.status == "pass":
        return Passed(status.dtype, status.sensitivity, notes)
    return Skipped(status.reason or "") if status.status == "skipped" else Inconclusive(status.reason or "")


def _explained(fault: Fault) -> Fault:
    finding, wrong = fault.finding, fault.wrong_input
    with contextlib.suppress(Raised, OutOfTime):  # the fault stands, with less to say about it
        finding = fault.explain() if fault.explain else finding
    if wrong is not None:
        could_cancel = False
        with contextlib.suppress(Raised, OutOfTime):
            could_cancel = wrong.could_cancel()
        wrong = replace(wrong, could_cancel=lambda: could_cancel)
    return replace(fault, finding=finding, explain=None, wrong_input=wrong)


def _holds_of(result: CheckResult | None) -> tuple[Constant, ...]:
    return tuple(hold for fault in result.faults for hold in fault.hold) if isinstance(result, Found) else ()


def _to_send(name: str, result: CheckResult | None, context: Context) -> _RankResult:
    if result is None:
        return _RankResult(CheckStatus(name, "skipped"), is_late=True)
    if not isinstance(result, Found):
        return _RankResult(status_of(name, result), () if isinstance(result, Inconclusive) else result.notes)
    wrong = result.faults[0].wrong_input
    return _RankResult(
        status_of(name, result.otherwise),
        result.otherwise.notes,
        tuple(fault.finding for fault in result.faults),
        holds_more=not context.holds.issuperset(_holds_of(result)),
        wrong_input=(wrong.index, wrong.name, wrong.share, wrong.only_here, wrong.could_cancel()) if wrong else None,
    )


def _wrong_input(results: dict[int, _RankResult]) -> WrongInput | None:
    """Return the wrong input of the first rank that has one."""
    for index, name, share, only_here, could_cancel in filter(None, (one.wrong_input for one in results.values())):
        return WrongInput(index, name, share, only_here, functools.partial(bool, could_cancel))
    return None
