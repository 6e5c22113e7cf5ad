"""One case on one of several ranks, all of which go through these steps together."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._model.case import Case
from ..._model.ranks import seed_of_rank
from ..._model.records import CheckStatus, Finding, Outcome
from ..._model.settings import Monitor, Settings
from .. import devices
from ..base import aliases, source
from ..base.distributed import hearing_collectives, is_dtensor
from ..base.precision import loose_tolerance
from ..base.randomness import probe_generator
from ..base.source import Site
from ..checks import CHECKS
from ..checks.protocol import Context
from ..checks.runner import Tally, run_checks
from ..checks.second_order import backward_of
from ..findings import ranks as wording
from ..findings.comparisons import other_output, other_structure, reference_raises
from ..findings.errors import error_finding
from ..findings.second_order import not_twice_differentiable, wrong_second_order
from ..numeric.closeness import first_difference, same_shapes
from ..ranks.blame import Inquiry, Reached, as_on, undeclared_outputs
from ..ranks.calls import isolate_alone, isolate_together
from ..ranks.dtensors import Unwrapped, unwrapped
from ..ranks.escort import ON_CALLS, ON_WHOLE, check_call_in_turn, check_in_turn
from ..ranks.link import Link
from ..ranks.lockstep import Collective, Stretch, alone, in_step
from ..ranks.measuring import measure
from ..ranks.share import Share, is_named, own_upstream, with_first_values
from ..subject.hold import Held, HeldOp, held
from ..subject.observation import Observation, observe
from ..subject.parts import Calls, Part, call_subject
from ..subject.subject import Meter, Raised, Subject
from ..trace.recorder import Recorder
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


def _agree(link: Link, stretch: Stretch, *, failed: bool, seen: Observation | None = None) -> None:
    """Raises `_Over` on all ranks unless all have come through. A rank that has `failed` has its own finding."""
    reports = link.exchange((stretch.refused, failed and not stretch.refused))
    waiting: dict[int, Collective] = {rank: refused for rank, (refused, _) in reports.items() if refused}
    if any(own_fault for _, own_fault in reports.values()):
        raise _Over()
    if waiting:
        lines = link.exchange(seen and _last_line(seen, next(iter(waiting.values()))))
        expected = {rank for one in waiting.values() for rank in one.ranks} - waiting.keys()
        gone = {rank: Site(*lines[rank]) if lines[rank] else None for rank in sorted(expected)}
        raise _Over(wording.out_of_step({rank: one.mention for rank, one in waiting.items()}, gone))


def _last_line(seen: Observation, missed: Collective) -> Site | None:
    """Where this rank left the code in which the others launch that collective."""
    for call in (op.call for op in seen.trace.ops if op.call):
        for fn in (call.backward, call.fn):
            if (code := source.code_of(fn)) and (code.co_name, code.co_firstlineno) in missed.inside:
                return source.returns_at(fn)
    return source.returns_at(seen.subject.fn) or next((op.site for op in reversed(seen.trace.ops) if op.site), None)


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
        return Examined(case, outcome, run.seen)  # type: ignore[arg-type]


class _Run:
    def __init__(self, examiner: _OnRank, case: Case, trace: Recorder) -> None:
        self._examiner, self._case, self._trace = examiner, case, trace
        self._link, self._meter, self._seed = examiner.building.link, examiner.meter, examiner.seed
        self._tally = Tally([CheckStatus("runs", "pass")])
        self._launched: Sequence[Collective] = ()
        self.seen: Observation | None = None

    def outcome(self) -> Outcome | None:
        # Only the rank that leads may refuse a call for lack of time.
        subject = replace(self._examiner.subjects(self._case)[0], meter=Meter(self._meter.monitor))
        has_dtensors = any(is_dtensor(value) for value in subject.values)
        plain = unwrapped(subject)
        self._examiner.building.end(failed=False)
        self._meter.monitor.stage("runs")
        seen = self._observed(self._with_first_values(plain))
        if not any(self._link.exchange(bool(self._launched or self._case.replicated or has_dtensors)).values()):
            return None
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # the first run has shown the user's own
            if classes := {unseen.cls for unseen in seen.unseen_functions if unseen.cls}:
                scopes.enter_context(aliases.rebound(classes))
            scopes.enter_context(threads_for(seen))
            share = self._share(plain, seen)
            seen = self._observed(seen.subject, own_upstream(share, self._seed))
            self._check(replace(share, seen=seen, subject=seen.subject))
        tally = self._tally
        return Outcome(tuple(tally.statuses), tuple(tally.findings), tuple(summaries(seen)), notes=tuple(tally.notes))

    def _declares(self, name: str) -> bool:
        return any(is_named(name, pattern) for pattern in self._case.replicated)

    def _with_first_values(self, subject: Subject) -> Subject:
        same = with_first_values(
            self._link, subject, [slot.name for slot in subject.slots if self._declares(slot.name)]
        )
        if isinstance(same, str):
            raise Unusable(wording.cannot_replicate(same))
        return same

    def _observed(self, subject: Subject, upstream: Sequence[Any] | None = None) -> Observation:
        with in_step(self._link) as stretch:
            seen = observe(subject, probe_generator(self._seed, "first run"), self._trace, upstream)
        self.seen, self._launched = seen, stretch.launched
        try:
            _agree(self._link, stretch, failed=seen.raised is not None, seen=seen)
        except _Over:
            if seen.raised is None or stretch.refused:
                raise
            error, fallback = seen.raised.error, source.defined_at(subject.fn)
            if reason := devices.backend_of(self._examiner.device).refusal(error):
                raise _Over(doubt=reason) from None
            raise _Over(
                error_finding(error, seen.trace, in_backward=seen.raised.in_backward, fallback=fallback)
            ) from None
        return seen

    def _share(self, plain: Unwrapped, seen: Observation) -> Share:
        names = [*(slot.name for slot in plain.slots), *(output.name for output in seen.forward.outputs)]
        known = list(dict.fromkeys(name for some in self._link.exchange(names).values() for name in some))
        patterns = [one for some in self._link.exchange(list(self._case.replicated)).values() for one in some]
        for pattern in patterns:
            if not any(is_named(name, pattern) for name in known):
                raise Unusable(wording.unknown_name(pattern, known))
        holders = {name: plain.holders_of(name) or self._link.members * self._declares(name) for name in names}
        return Share(self._link, seen, seen.subject, {name: ranks for name, ranks in holders.items() if ranks})

    def _check(self, share: Share) -> None:
        whole = Part(share.seen)
        if not self._add(check_in_turn(self._link, whole, ON_WHOLE[:2], self._meter, self._seed, self._waive)):
            return
        calls = list(self._reached(share.seen))
        # The calls come first, so that a fault is charged to the Function that has it.
        if not all(self._add(self._by_itself(call)) for call in calls):
            return
        if not self._add(check_in_turn(self._link, whole, ON_WHOLE[2:], self._meter, self._seed, self._waive)):
            return
        if self._add(self._reference(whole)) and self._add(self._gradient(share, calls)):
            self._add(self._second_order(share))

    def _waive(self, finding: Finding) -> Finding:
        return self._examiner.waived(finding, self._case)

    def _add(self, tally: Tally) -> bool:
        """Whether the case goes on."""
        self._tally.statuses += tally.statuses
        self._tally.findings += tally.findings
        self._tally.notes += tally.notes
        return not any(self._link.exchange(any(status.status == "fail" for status in tally.statuses)).values())

    def _reached(self, seen: Observation) -> Iterator[Reached]:
        counts: Counter[str] = Counter()
        samples = {}
        for sample in seen.trace.samples:
            counts.update([name := sample.call.name])
            if counts[name] <= MAX_CALLS_ALIKE:
                samples[f"{name} {counts[name]}"] = sample
        first, *others = self._link.exchange(list(samples)).values()
        for key in [key for key in first if all(key in other for other in others)][:MAX_CALLS]:
            subject = call_subject(sample := samples[key], seen.subject.meter)
            part = isolate_alone(sample, subject, self._seed, lambda fact: _is_state(seen, fact.birth.name))
            if any(self._link.exchange(isinstance(part, tuple)).values()):
                call = isolate_together(
                    self._link, sample, subject, self._seed, lambda f: _is_state(seen, f.birth.name)
                )
                yield from () if isinstance(call, str) else [Reached(sample, None, call)]
            else:
                yield Reached(sample, part if isinstance(part, Part) else None, None)

    def _by_itself(self, call: Reached) -> Tally:
        if call.together:
            return check_call_in_turn(call.together, self._meter, self._seed, self._waive)
        if call.alone is None:
            return Tally()
        specs = [spec for spec in CHECKS if spec.name in (*ON_CALLS, "shared-state")]
        with alone():
            return run_checks(specs, Context(call.alone, Calls(call.alone, self._seed), self._seed), self._waive)

    def _reference(self, whole: Part) -> Tally:
        seen, finding = whole.seen, None
        with in_step(self._link):
            if self._case.reference is None:
                return Tally()
            try:
                theirs = seen.subject.calling(self._case.reference).evaluate()
            except Raised as raised:
                finding = reference_raises(raised.error)
        if finding is None and not same_shapes(seen.evaluation, theirs):
            finding = other_structure(whole, seen.evaluation.outputs, theirs.outputs)
        elif finding is None and (
            gap := first_difference(seen, seen.evaluation, theirs, loose_tolerance(seen.coarsest))
        ):
            finding = other_output(whole, gap, reordered=False)
        return self._tallied("reference", finding) if finding else Tally([CheckStatus("reference", "pass")])

    def _tallied(self, check: str, finding: Finding) -> Tally:
        finding = self._waive(finding)
        waived = CheckStatus(check, "skipped", "its finding is waived")
        return Tally([waived if finding.severity == "waived" else CheckStatus(check, "fail")], [finding])

    def _gradient(self, share: Share, calls: Sequence[Reached]) -> Tally:
        """It runs again with more held constant, for as long as it finds only what is waived."""
        self._meter.monitor.stage("gradient")
        inquiry = Inquiry(share, self._launched, self._meter, self._seed)
        waived: list[Finding] = []
        meant: set[Held] = {HeldOp.of_cut(cut) for cut in share.seen.trace.cuts if cut.manner.by_design}
        holds: set[Held] = set()
        for _ in range(MAX_WAIVED):
            ruling = measure(replace(share, subject=held(share.subject, meant | holds)), self._meter, self._seed)
            if ruling.fails:
                blame = inquiry.blame(ruling, calls, meant | holds)
            elif ruling.status.status != "inconclusive" or not (blame := inquiry.wrong_call(calls, holds)):  # type: ignore[assignment]
                notes = [wording.counted_on_each_rank(names)] if (names := undeclared_outputs(share)) else []
                notes += ["the waived values were held constant, and the rest was checked"] * bool(waived)
                return Tally([ruling.status], waived, notes=[*ruling.notes, *notes])
            tally = self._tallied("gradient", blame.finding)
            waived += tally.findings
            if any(self._link.exchange(tally.statuses[0].status == "fail" or blame.holds is None).values()):
                break
            holds.update(blame.holds or ())
        return replace(tally, findings=waived)

    def _second_order(self, share: Share) -> Tally:
        if max(self._link.exchange(max(self._examiner.settings.order, self._case.order)).values()) < 2:
            return Tally()
        self._meter.monitor.stage(_SECOND_ORDER)
        whole, finding = Part(share.seen), None
        with in_step(self._link) as stretch:
            try:
                second = backward_of(whole, Context(whole, Calls(whole, self._seed), self._seed)).seen
            except Raised as raised:
                finding = None if stretch.refused else not_twice_differentiable(whole, raised.error)
        if any(self._link.exchange(bool(finding or stretch.refused)).values()):
            uneven = Tally([CheckStatus(_SECOND_ORDER, "inconclusive", wording.UNEVEN)])
            return self._tallied(_SECOND_ORDER, finding) if finding else uneven
        # Its inputs are the case's and the upstream gradients, and its outputs have the names of the case's inputs.
        tracked = [
            o.name for i, o in enumerate(share.seen.forward.outputs) if o.tracked and i not in share.subject.left_out
        ]
        upstream = dict(zip(second.subject.names[len(share.subject.names) :], map(share.holders, tracked), strict=True))
        ruling = measure(
            Share(self._link, second, second.subject, {**share.shared, **upstream}), self._meter, self._seed
        )
        if not ruling.fails:
            return Tally([replace(ruling.status, name=_SECOND_ORDER)])
        finding = wording.on_rank(wrong_second_order(whole, ruling.name), ruling.rank)
        return self._tallied(_SECOND_ORDER, as_on(self._link, ruling.rank, finding))


def _is_state(seen: Observation, name: str | None) -> bool:
    return any(slot.name == name and slot.kind not in ("argument", "parameter") for slot in seen.subject.slots)
