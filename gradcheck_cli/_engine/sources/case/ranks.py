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
from ...._model.waivers import waive
from ... import devices
from ...call.isolating import Unrepeatable, call_subject, choose, is_state
from ...call.repeatable import Meter, RepeatableCall
from ...call.targets import Target
from ...call.traced_run import TracedRun, observe
from ...checks.protocol import Context
from ...checks.runner import CheckReport, run_checks
from ...hooks import aliases
from ...hooks.distributed import hearing_collectives, is_dtensor
from ...messages import ranks as wording
from ...messages.assumptions import only_in_the_whole
from ...messages.cases import NO_INPUT
from ...messages.errors import error_finding
from ...ranks.blame import Reached
from ...ranks.calls import isolate_alone, isolate_together
from ...ranks.checks import RankCalls, RankChecks
from ...ranks.dtensors import Unwrapped, unwrapped
from ...ranks.link import Link
from ...ranks.lockstep import Collective, SyncRegion, alone, in_step
from ...ranks.view import RankView, own_upstream, with_first_values
from ...trace.facts import Sample
from ...trace.recorder import Recorder
from ...util import source
from ...util.randomness import probe_generator
from ...util.source import Site
from . import build_and_check
from .examiner import Examined, Examiner, threads_for
from .loading import Unusable
from .summaries import summaries

MAX_CALLS = 24  # that are checked by themselves, each by every rank in turn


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
    """Raise `_Over` on all ranks unless all have come through. A rank that has `failed` has its own finding."""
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
    """Return where this rank left the code in which the others launch that collective."""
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
        run = _CaseOnRank(self, case, trace or Recorder())
        try:
            outcome = run.outcome()
        except _Over as over:
            outcome = replace(over.outcome, findings=tuple(self.waived(one, case) for one in over.outcome.findings))
        if outcome is None:  # no rank needs another
            with alone():
                return super().check(case, trace)
        return Examined(case, outcome, run.run)  # type: ignore[arg-type]


class _CaseOnRank:
    def __init__(self, examiner: _OnRank, case: Case, trace: Recorder) -> None:
        self._examiner, self._case, self._trace = examiner, case, trace
        self._link, self._meter, self._seed = examiner.building.link, examiner.meter, examiner.seed
        self._launched: Sequence[Collective] = ()
        self.run: TracedRun | None = None

    def outcome(self) -> Outcome | None:
        subject = self._subject()
        has_dtensors = any(is_dtensor(value) for value in subject.values)
        plain = unwrapped(subject)
        self._examiner.building.end(failed=False)
        self._meter.monitor.stage("runs")
        run = self._observed(self._with_first_values(plain))
        if any(self._link.exchange(run.backward.reaches_others).values()):
            with in_step(self._link):
                self._examiner.adopt(subject)
            plain = unwrapped(self._subject())
            run = self._observed(self._with_first_values(plain))
        if not all(self._link.exchange(bool(plain.inputs)).values()):
            raise Unusable(NO_INPUT)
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
            report = self._check(replace(share, run=run, subject=run.subject))
        notes = tuple(dict.fromkeys(report.notes))
        return Outcome(tuple(report.statuses), tuple(report.findings), tuple(summaries(run)), notes=notes)

    def _subject(self) -> RepeatableCall:
        """Return the case with a meter of its own: only the rank that leads may refuse a call for lack of time."""
        return replace(self._examiner.subjects(self._case)[0], meter=Meter(self._meter.monitor))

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

    def _check(self, view: RankView) -> CheckReport:
        """Run the checks on all ranks together. They need the same waivers and order, or they would part ways."""
        case, settings, whole = self._case, self._examiner.settings, Target(view.run)
        declared = self._link.exchange((case.ignore, case.order)).values()
        waivers = (*settings.ignore, *(waiver for ignore, _ in declared for waiver in ignore))
        waive_finding = functools.partial(waive, waivers=waivers, case_name=self._examiner.name)
        reached = list(self._reached(view.run))
        checks = RankChecks(view, self._launched, reached, self._meter, waive_finding)
        context = Context(
            whole,
            RankCalls(whole, self._link, reached),
            self._seed,
            order=max(settings.order, *(order for _, order in declared)),
            assume=(*settings.assume, *case.assume),
            reference=case.reference,
            excuse=checks.cancels,
        )
        report = run_checks(checks.specs(), context, waive_finding)
        left_out = {call.name for call in view.run.calls} - {one.target.name for one in reached}
        report.notes += [only_in_the_whole(name, wording.NOT_ISOLATED) for name in sorted(left_out)]
        return report

    def _reached(self, run: TracedRun) -> Iterator[Reached]:
        """Yield the calls that some rank's schedule picks, and that every rank has made and can repeat."""
        counts: Counter[str] = Counter()
        samples = {}
        for sample in run.trace.samples:
            counts.update([name := sample.call.name])
            samples[f"{name} {counts[name]}"] = sample
        chosen, _ = choose(run.trace.samples)
        everyones = self._link.exchange({key: sample in chosen for key, sample in samples.items()}).values()
        common = [key for key in next(iter(everyones)) if all(key in own for own in everyones)]
        for key in [key for key in common if any(own[key] for own in everyones)][:MAX_CALLS]:
            if reached := self._isolated(samples[key], run):
                yield reached

    def _isolated(self, sample: Sample, run: TracedRun) -> Reached | None:
        subject, is_buffer = call_subject(sample, run.subject.meter), functools.partial(is_state, run)
        target = isolate_alone(sample, subject, self._seed, is_buffer)
        answers = self._link.exchange((isinstance(target, tuple), isinstance(target, Target))).values()
        if any(communicates for communicates, _ in answers):
            call = isolate_together(self._link, sample, subject, self._seed, is_buffer)
            return None if isinstance(call, Unrepeatable) else Reached(call.target, call)
        return Reached(target, None) if isinstance(target, Target) and all(runs for _, runs in answers) else None
