"""Applying the checks to a case that has been built."""

import contextlib
import math
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch

from ..._model.case import Case
from ..._model.records import CheckStatus, Finding, Outcome
from ..._model.settings import Settings
from ..._model.waivers import waive
from .. import devices
from ..base import aliases, torch_messages
from ..base.randomness import probe_generator
from ..checks import CHECKS
from ..checks.protocol import Context
from ..checks.runner import run_checks, without_fatal_probes
from ..findings.errors import error_finding
from ..subject.observation import Observation, observe
from ..subject.parts import Calls, Part, whole_part
from ..subject.subject import Meter, Subject
from ..trace.recorder import Recorder
from .loading import make_subject
from .placement import domains_guarded, with_integers_on_cpu
from .summaries import summaries

SMALL_ELEMENTS = 2**15  # torch's own grain size
_WENT_ON = "a kernel failed on a probe, though not on the case's own inputs; the case went on without that probe"


@dataclass(frozen=True)
class Examined:
    case: Case
    outcome: Outcome
    seen: Observation
    failed: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Examiner:
    """Checks one case, and any variants of it."""

    name: str | None
    settings: Settings
    meter: Meter
    device: torch.device

    def subjects(self, case: Case) -> tuple[Subject, Subject | None]:
        return make_subject(case, self.settings, self.meter, self.device)

    def waived(self, finding: Finding, case: Case) -> Finding:
        return waive(finding, (*self.settings.ignore, *case.ignore), self.name)

    def check(
        self, case: Case, trace: Recorder | None = None, *, only: Collection[str] | None = None, explains: bool = True
    ) -> Examined:
        """`trace` is the one that the case was built under, and `only` names the checks to run."""
        settings, trace = self.settings, trace or Recorder()
        subject, on_cpu, seen = self._first_run(case, trace)
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # the first run has shown the user's own
            if classes := {unseen.cls for unseen in seen.unseen_functions if unseen.cls}:
                scopes.enter_context(aliases.rebound(classes))
                seen = observe(subject, probe_generator(settings.seed, "first run"), trace)
            if seen.raised and (reason := devices.backend_of(self.device).refusal(seen.raised.error)):
                return Examined(case, Outcome(checks=(CheckStatus("runs", "inconclusive", reason),)), seen)
            if seen.raised and devices.any_is_broken():
                finding = error_finding(seen.raised.error, seen.trace, in_backward=seen.raised.in_backward)
                return Examined(case, Outcome((CheckStatus("runs", "fail"),), (finding,)), seen)
            scopes.enter_context(threads_for(seen))
            if on_cpu:
                scopes.enter_context(domains_guarded())
            self.meter.is_probing = True
            whole, order = whole_part(seen), max(settings.order, case.order)
            context = Context(
                whole, Calls(whole, settings.seed), settings.seed, order, case.reference, on_cpu, settings.device
            )
            context = replace(context, compile=settings.compile)
            chosen = [spec for spec in CHECKS if only is None or spec.name in only]
            specs = without_fatal_probes(chosen, settings.avoid, self.meter)
            tally = run_checks(specs, context, lambda finding: self.waived(finding, case), explains=explains)
        findings = sorted(tally.findings, key=lambda finding: finding.severity != "error")
        tensors = tuple(summaries(seen)) if explains and not devices.any_is_broken() else ()
        notes = tuple(dict.fromkeys([*tally.notes, *[_WENT_ON] * bool(settings.avoid)]))
        outcome = Outcome(tuple(tally.statuses), tuple(findings), tensors, tuple(tally.comparisons), notes)
        return Examined(case, replace(outcome, fatal_check=tally.fatal_check), seen, tuple(tally.failed))

    def _first_run(self, case: Case, trace: Recorder) -> tuple[Subject, Subject | None, Observation]:
        subject, on_cpu = self.subjects(case)
        self.meter.monitor.stage("runs")
        self.meter.is_probing, seed = False, self.settings.seed
        seen = observe(subject, probe_generator(seed, "first run"), trace)
        if on_cpu and _wants_cpu(seen):
            runs = (observe(s, probe_generator(seed, "first run")) for s in with_integers_on_cpu(subject, on_cpu))
            seen = max((seen, *runs), key=lambda run: (not run.raised, len(run.trace.ops), not _wants_cpu(run)))
            subject = seen.subject
        return subject, on_cpu, seen


def _wants_cpu(seen: Observation) -> bool:
    return bool(seen.raised and torch_messages.says(seen.raised.error, torch_messages.WANTS_CPU))


@contextlib.contextmanager
def threads_for(seen: Observation) -> Iterator[None]:
    """Small ops gain nothing from threads, and on a busy machine wait for them a hundred times as long as they work."""
    sizes = (math.prod(fact.shape) for op in seen.trace.ops for fact in (*op.operands, *op.results))
    threads = torch.get_num_threads()
    if threads > 1 and max(sizes, default=0) <= SMALL_ELEMENTS:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
