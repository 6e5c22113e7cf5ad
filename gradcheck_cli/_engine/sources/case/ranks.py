"""One case on one of several ranks, all of which go through these steps together."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...._model.case import Case
from ...._model.declarations import is_named
from ...._model.ranks import seed_of_rank
from ...._model.records import CheckStatus, Finding, Outcome
from ...._model.settings import Monitor, Settings
from ... import devices
from ...call.hold import Constant, ConstantOp, held
from ...call.repeatable import Meter, Raised, RepeatableCall
from ...call.targets import Calls, Target, call_subject
from ...call.traced_run import TracedRun, observe
from ...checks import CHECKS
from ...checks.protocol import Context
from ...checks.runner import CheckReport, run_checks
from ...checks.second_order import backward_of
from ...hooks import aliases
from ...hooks.distributed import hearing_collectives, is_dtensor
from ...messages import ranks as wording
from ...messages.comparisons import other_output, other_structure, reference_raises
from ...messages.errors import error_finding
from ...messages.second_order import not_twice_differentiable, wrong_second_order
from ...numeric.closeness import compare, same_shapes
from ...ranks.blame import Inquiry, Reached, as_on, undeclared_outputs
from ...ranks.calls import isolate_alone, isolate_together
from ...ranks.dtensors import Unwrapped, unwrapped
from ...ranks.followers import ON_CALLS, ON_WHOLE, check_call_in_turn, check_in_turn
from ...ranks.link import Link
from ...ranks.lockstep import Collective, SyncRegion, alone, in_step
from ...ranks.measuring import measure
from ...ranks.view import RankView, own_upstream, with_first_values
from ...trace.recorder import Recorder
from ...util import source
from ...util.precision import loose_tolerance
from ...util.randomness import probe_generator
from ...util.source import Site
from . import build_and_check
from .examiner import Examined, Examiner, threads_for
from .loading import Unusable
from .summaries import summaries

MAX_CALLS = 24  # that are isolated
MAX_CALLS_ALIKE = 4  # of one Function
MAX_WAIVED = 8
_SECOND_ORDER = "second-order"


class _Over(Exception):
    """The case ends here on every rank."""

    def __init__(self, *findings: Finding, check: str = "runs", doubt: str | None = None) -> None:
        status = CheckStatus(check, "inconclusive", doubt) if doubt else CheckStatus(check, "fail")
        self.outcome = Outcome((status,) if findings or doubt else (), findings)


def examine_on_rank(build: Callable[[], Any], name: str, settings: Settings, monitor: Monitor, link: Link) -> Outcome:
    own = replace(settings, seed=seed_of_rank(settings.seed, link.rank), compile=None)
    with hearing_collectives(lambda launch: None):  # to begin hearing takes longer than a small call
        building = _Building(link)
        examiner = functools.partial(_OnRank, building=building, seed=settings.seed)
        outcome = build_and_check(build, name, own, monitor, lambda _, examined: examined.outcome, examiner)
        try:
            building.end(failed=True)
        except _Over as over:
            outcome = over.outcome if over.outcome.findings or building.stretch.refused else outcome
    asked = {"--search": settings.search, "--compile": settings.compile}
    notes = [f"{flag} does not apply to a case on several ranks" for flag, value in asked.items() if value]
    return replace(outcome, notes=(*outcome.notes, *notes))


class _Building:
    """A case function may launch collectives too, and may fail on only some ranks."""

    def __init__(self, link: Link) -> None:
        self.link, self._undo, self._is_open = link, contextlib.ExitStack(), True
        self.stretch = self._undo.enter_context(in_step(link))

    def end(self, *, failed: bool) -> None:
        if self._is_open:
            self._is_open = False
            self._undo.close()
            _agree(self.link, self.stretch, failed=failed)


def _agree(link: Link, stretch: SyncRegion, *, failed: bool, run: TracedRun | None = None) -> None:
    """Raises `_Over` on all ranks unless all have come through. A rank that has `failed` has its own finding."""
    reports = link.exchange((stretch.refused, failed and not stretch.refused))
    waiting: dict[int, Collective] = {rank: refused for rank, (refused, _) in reports.items() if refused}
    if any(own_fault for _, own_fault in reports.values()):
        raise _Over()
    if waiting:
        lines = link.exchange(run and _last_line(run, next(iter(waiting.values()))))
        expected = {rank for one in waiting.values() for rank in one.ranks} - waiting.keys()
        gone = {rank: Site(*lines[rank]) if lines[rank] else None for rank in sorted(expected)}
        raise _Over(wording.out_of_step({rank: one.mention for rank, one in waiting.items()}, gone))


def _last_line(run: TracedRun, missed: Collective) -> Site | None:
    """Where this rank left the code in which the others launch that collective."""
    for call in (op.call for op in run.trace.ops if op.call):
        for fn in (call.backward, call.fn):
            if (code := source.code_of(fn)) and (code.co_name, code.co_firstlineno) in missed.inside:
                return source.returns_at(fn)
    return source.returns_at(run.subject.fn) or next((op.site for op in reversed(run.trace.ops) if op.site), None)


@dataclass(frozen=True)
class _OnRank(Examiner):
    building: _Building
    seed: int  # the one that all ranks have

    def check(self, case: Case, trace: Recorder | None = None, **options: Any) -> Examined:
        run = _Run(self, case, trace or Recorder())
        try:
            outcome = run.outcome()
        except _Over as over:
            outcome = replace(over.outcome, findings=tuple(self.waived(one, case) for one in over.outcome.findings))
        if outcome is None:  # no rank needs another
            with alone():
                return super().check(case, trace)
        return Examined(case, outcome, run.run)  # type: ignore[arg-type]


class _Run:
    def __init__(self, examiner: _OnRank, case: Case, trace: Recorder) -> None:
        self._examiner, self._case, self._trace = examiner, case, trace
        self._link, self._meter, self._seed = examiner.building.link, examiner.meter, examiner.seed
        self._tally = CheckReport([CheckStatus("runs", "pass")])
        self._launched: Sequence[Collective] = ()
        self.run: TracedRun | None = None

    def outcome(self) -> Outcome | None:
        # Only the rank that leads may refuse a call for lack of time.
        subject = replace(self._examiner.subjects(self._case)[0], meter=Meter(self._meter.monitor))
        has_dtensors = any(is_dtensor(value) for value in subject.values)
        plain = unwrapped(subject)
        self._examiner.building.end(failed=False)
        self._meter.monitor.stage("runs")
        run = self._observed(self._with_first_values(plain))
        if not any(self._link.exchange(bool(self._launched or self._case.replicated or has_dtensors)).values()):
            return None
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # the first run has shown the user's own
            if classes := {unseen.cls for unseen in run.unseen_functions if unseen.cls}:
                scopes.enter_context(aliases.rebound(classes))
            scopes.enter_context(threads_for(run))
            share = self._share(plain, run)
            run = self._observed(run.subject, own_upstream(share, self._seed))
            self._check(replace(share, run=run, subject=run.subject))
        tally = self._tally
        return Outcome(tuple(tally.statuses), tuple(tally.findings), tuple(summaries(run)), notes=tuple(tally.notes))

    def _declares(self, name: str) -> bool:
        return any(is_named(name, pattern) for pattern in self._case.replicated)

    def _with_first_values(self, subject: RepeatableCall) -> RepeatableCall:
        same = with_first_values(
            self._link, subject, [slot.name for slot in subject.slots if self._declares(slot.name)]
        )
        if isinstance(same, str):
            raise Unusable(wording.cannot_replicate(same))
        return same

    def _observed(self, subject: RepeatableCall, upstream: Sequence[Any] | None = None) -> TracedRun:
        with in_step(self._link) as stretch:
            run = observe(subject, probe_generator(self._seed, "first run"), self._trace, upstream)
        self.run, self._launched = run, stretch.launched
        try:
            _agree(self._link, stretch, failed=run.raised is not None, run=run)
        except _Over:
            if run.raised is None or stretch.refused:
                raise
            error, fallback = run.raised.error, source.defined_at(subject.fn)
            if reason := devices.backend_of(self._examiner.device).refusal(error):
                raise _Over(doubt=reason) from None
            raise _Over(
                error_finding(error, run.trace, in_backward=run.raised.in_backward, fallback=fallback)
            ) from None
        return run

    def _share(self, plain: Unwrapped, run: TracedRun) -> RankView:
        names = [*(slot.name for slot in plain.slots), *(output.name for output in run.forward.outputs)]
        known = list(dict.fromkeys(name for some in self._link.exchange(names).values() for name in some))
        patterns = [one for some in self._link.exchange(list(self._case.replicated)).values() for one in some]
        for pattern in patterns:
            if not any(is_named(name, pattern) for name in known):
                raise Unusable(wording.unknown_name(pattern, known))
        holders = {name: plain.holders_of(name) or self._link.members * self._declares(name) for name in names}
        return RankView(self._link, run, run.subject, {name: ranks for name, ranks in holders.items() if ranks})

    def _check(self, share: RankView) -> None:
        whole = Target(share.run)
        if not self._add(check_in_turn(self._link, whole, ON_WHOLE[:2], self._meter, self._seed, self._waive)):
            return
        calls = list(self._reached(share.run))
        # The calls come first, so that a fault is charged to the Function that has it.
        if not all(self._add(self._by_itself(call)) for call in calls):
            return
        if not self._add(check_in_turn(self._link, whole, ON_WHOLE[2:], self._meter, self._seed, self._waive)):
            return
        if self._add(self._reference(whole)) and self._add(self._gradient(share, calls)):
            self._add(self._second_order(share))

    def _waive(self, finding: Finding) -> Finding:
        return self._examiner.waived(finding, self._case)

    def _add(self, tally: CheckReport) -> bool:
        """Whether the case goes on."""
        self._tally.statuses += tally.statuses
        self._tally.findings += tally.findings
        self._tally.notes += tally.notes
        return not any(self._link.exchange(any(status.status == "fail" for status in tally.statuses)).values())

    def _reached(self, run: TracedRun) -> Iterator[Reached]:
        counts: Counter[str] = Counter()
        samples = {}
        for sample in run.trace.samples:
            counts.update([name := sample.call.name])
            if counts[name] <= MAX_CALLS_ALIKE:
                samples[f"{name} {counts[name]}"] = sample
        first, *others = self._link.exchange(list(samples)).values()
        for key in [key for key in first if all(key in other for other in others)][:MAX_CALLS]:
            subject = call_subject(sample := samples[key], run.subject.meter)
            target = isolate_alone(sample, subject, self._seed, lambda fact: _is_state(run, fact.provenance.name))
            if any(self._link.exchange(isinstance(target, tuple)).values()):
                call = isolate_together(
                    self._link, sample, subject, self._seed, lambda f: _is_state(run, f.provenance.name)
                )
                yield from () if isinstance(call, str) else [Reached(sample, None, call)]
            else:
                yield Reached(sample, target if isinstance(target, Target) else None, None)

    def _by_itself(self, call: Reached) -> CheckReport:
        if call.together:
            return check_call_in_turn(call.together, self._meter, self._seed, self._waive)
        if call.alone is None:
            return CheckReport()
        specs = [spec for spec in CHECKS if spec.name in (*ON_CALLS, "shared-state")]
        with alone():
            return run_checks(specs, Context(call.alone, Calls(call.alone, self._seed), self._seed), self._waive)

    def _reference(self, whole: Target) -> CheckReport:
        run, finding = whole.run, None
        with in_step(self._link):
            if self._case.reference is None:
                return CheckReport()
            try:
                theirs = run.subject.calling(self._case.reference).evaluate()
            except Raised as raised:
                finding = reference_raises(raised.error)
        if finding is None and not same_shapes(run.evaluation, theirs):
            finding = other_structure(whole, run.evaluation.outputs, theirs.outputs)
        elif finding is None and (gap := compare(run, run.evaluation, theirs, loose_tolerance(run.lowest_precision))):
            finding = other_output(whole, gap, reordered=False)
        return self._tallied("reference", finding) if finding else CheckReport([CheckStatus("reference", "pass")])

    def _tallied(self, check: str, finding: Finding) -> CheckReport:
        finding = self._waive(finding)
        waived = CheckStatus(check, "skipped", "its finding is waived")
        return CheckReport([waived if finding.severity == "waived" else CheckStatus(check, "fail")], [finding])

    def _gradient(self, share: RankView, calls: Sequence[Reached]) -> CheckReport:
        """It runs again with more held constant, for as long as it finds only what is waived."""
        self._meter.monitor.stage("gradient")
        inquiry = Inquiry(share, self._launched, self._meter, self._seed)
        waived: list[Finding] = []
        meant: set[Constant] = {ConstantOp.of_cut(cut) for cut in share.run.trace.cuts if cut.cause.by_design}
        holds: set[Constant] = set()
        for _ in range(MAX_WAIVED):
            ruling = measure(replace(share, subject=held(share.subject, meant | holds)), self._meter, self._seed)
            if ruling.fails:
                blame = inquiry.blame(ruling, calls, meant | holds)
            elif ruling.status.status != "inconclusive" or not (blame := inquiry.wrong_call(calls, holds)):  # type: ignore[assignment]
                notes = [wording.counted_on_each_rank(names)] if (names := undeclared_outputs(share)) else []
                notes += ["the waived values were held constant, and the rest was checked"] * bool(waived)
                return CheckReport([ruling.status], waived, notes=[*ruling.notes, *notes])
            tally = self._tallied("gradient", blame.finding)
            waived += tally.findings
            if any(self._link.exchange(tally.statuses[0].status == "fail" or blame.holds is None).values()):
                break
            holds.update(blame.holds or ())
        return replace(tally, findings=waived)

    def _second_order(self, share: RankView) -> CheckReport:
        if max(self._link.exchange(max(self._examiner.settings.order, self._case.order)).values()) < 2:
            return CheckReport()
        self._meter.monitor.stage(_SECOND_ORDER)
        whole, finding = Target(share.run), None
        with in_step(self._link) as stretch:
            try:
                second = backward_of(whole, Context(whole, Calls(whole, self._seed), self._seed)).run
            except Raised as raised:
                finding = None if stretch.refused else not_twice_differentiable(whole, raised.error)
        if any(self._link.exchange(bool(finding or stretch.refused)).values()):
            uneven = CheckReport([CheckStatus(_SECOND_ORDER, "inconclusive", wording.UNEVEN)])
            return self._tallied(_SECOND_ORDER, finding) if finding else uneven
        # Its inputs are the case's and the upstream gradients, and its outputs have the names of the case's inputs.
        tracked = [
            o.name for i, o in enumerate(share.run.forward.outputs) if o.tracked and i not in share.subject.left_out
        ]
        upstream = dict(zip(second.subject.names[len(share.subject.names) :], map(share.holders, tracked), strict=True))
        ruling = measure(
            RankView(self._link, second, second.subject, {**share.shared, **upstream}), self._meter, self._seed
        )
        if not ruling.fails:
            return CheckReport([replace(ruling.status, name=_SECOND_ORDER)])
        finding = wording.on_rank(wrong_second_order(whole, ruling.name), ruling.rank)
        return self._tallied(_SECOND_ORDER, as_on(self._link, ruling.rank, finding))


def _is_state(run: TracedRun, name: str | None) -> bool:
    return any(slot.name == name and slot.kind not in ("argument", "parameter") for slot in run.subject.slots)
