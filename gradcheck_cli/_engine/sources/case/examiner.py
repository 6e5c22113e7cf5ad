"""Applying the checks to a case that has been built."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...._model.case import Case
from ...._model.records import CheckStatus, Finding, Outcome
from ...._model.settings import Settings
from ...._model.waivers import waive
from ... import devices
from ...call.isolating import Calls
from ...call.reach import other_leaves
from ...call.repeatable import Meter, RepeatableCall
from ...call.targets import Target, whole_target
from ...call.traced_run import TracedRun, observe
from ...checks import CHECKS
from ...checks.gradient.cancelling import cancels_in_the_whole
from ...checks.protocol import Context
from ...checks.runner import run_checks, without_fatal_probes
from ...compat import torch_messages
from ...hooks import aliases
from ...messages.cases import NO_INPUT
from ...messages.errors import error_finding
from ...numeric.decision import Budget
from ...trace.recorder import Recorder
from ...util.randomness import probe_generator
from ..modules import parameter_name, parameter_names
from .loading import Unusable, make_subject, warm_up
from .placement import domains_guarded, with_integers_on_cpu
from .summaries import summaries

SMALL_ELEMENTS = 2**15  # torch's own grain size
_WENT_ON = "a kernel failed on a probe, though not on the case's own inputs; the case went on without that probe"


@dataclass(frozen=True)
class Examined:
    case: Case
    outcome: Outcome
    run: TracedRun
    failed: tuple[Target, ...] = ()

    @property
    def is_conclusive(self) -> bool:
        return all(check.status != "inconclusive" for check in self.outcome.checks)


@dataclass(frozen=True)
class Examiner:
    """Checks one case, and any variants of it."""

    name: str | None
    settings: Settings
    meter: Meter
    device: torch.device
    adopted: list[tuple[str, Tensor]] = field(default_factory=list, kw_only=True)  # what the case was not handed

    def subjects(self, case: Case) -> tuple[RepeatableCall, RepeatableCall | None]:
        """Return the call to check, and its twin on the CPU if it runs elsewhere."""
        subject, on_cpu = make_subject(case, self.settings, self.meter, self.device)
        return subject.adopting(self.adopted), on_cpu and on_cpu.adopting(self.adopted)

    def adopt(self, subject: RepeatableCall) -> bool:
        """Make an input of every other leaf that the outputs' graph reaches. Returns whether there was one."""
        leaves, known = (
            other_leaves(subject),
            {*(id(slot.tensor) for slot in subject.slots), *subject.inventory.results},
        )
        names = parameter_names() if any(id(leaf) not in known for leaf in leaves) else {}
        taken = {slot.name for slot in subject.slots}
        for leaf in leaves:
            name = parameter_name(leaf, names)
            spellings = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
            taken.add(name := next(spelling for spelling in spellings if spelling not in taken))
            self.adopted.append((name, leaf))
        return bool(leaves)

    def waived(self, finding: Finding, case: Case) -> Finding:
        return waive(finding, (*self.settings.ignore, *case.ignore), self.name)

    def check(
        self,
        case: Case,
        trace: Recorder | None = None,
        *,
        only: Collection[str] | None = None,
        explains: bool = True,
        budget: Budget = Budget.FULL,
    ) -> Examined:
        """Apply the checks to a case, or `only` those named. `trace` is the one that it was built under."""
        settings, trace = self.settings, trace or Recorder()
        on_cpu, run = self._first_run(case, trace)
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # the first run has shown the user's own
            if classes := {unseen.cls for unseen in run.unseen_functions if unseen.cls}:
                scopes.enter_context(aliases.rebound(classes))
                run = observe(run.subject, probe_generator(settings.seed, "first run"), trace)
            if run.raised and (reason := devices.backend_of(self.device).refusal(run.raised.error)):
                return Examined(case, Outcome(checks=(CheckStatus("runs", "inconclusive", reason),)), run)
            if run.raised and devices.any_is_broken():
                finding = error_finding(run.raised.error, run.trace, in_backward=run.raised.in_backward)
                return Examined(case, Outcome((CheckStatus("runs", "fail"),), (finding,)), run)
            scopes.enter_context(threads_for(run))
            if on_cpu:
                scopes.enter_context(domains_guarded())
            self.meter.is_probing = True
            whole = whole_target(run)
            context = Context(
                whole,
                Calls(whole, settings.seed),
                settings.seed,
                order=max(settings.order, case.order),
                assume=(*settings.assume, *case.assume, *(f"constrained:{name}" for name in case.keep)),
                budget=budget,
                reference=case.reference,
                on_cpu=on_cpu,
                device=settings.device,
                compile=settings.compile,
                excuse=cancels_in_the_whole,
            )
            chosen = [spec for spec in CHECKS if only is None or spec.name in only]
            specs = without_fatal_probes(chosen, settings.avoid, self.meter)
            report = run_checks(specs, context, lambda finding: self.waived(finding, case), explains=explains)
        findings = sorted(report.findings, key=lambda finding: finding.severity != "error")
        tensors = tuple(summaries(run)) if explains and not devices.any_is_broken() else ()
        notes = tuple(dict.fromkeys([*report.notes, _WENT_ON] if settings.avoid else report.notes))
        outcome = Outcome(tuple(report.statuses), tuple(findings), tensors, tuple(report.comparisons), notes)
        outcome = replace(outcome, gaps=report.gaps, fatal_check=report.fatal_check)
        return Examined(case, outcome, run, tuple(report.failed))

    def _first_run(
        self, case: Case, trace: Recorder, *, is_warm: bool = False
    ) -> tuple[RepeatableCall | None, TracedRun]:
        """Run the case as it is given. Returns its twin on the CPU, if it has one, and the run."""
        subject, on_cpu = self.subjects(case)
        self.meter.monitor.stage("runs")
        self.meter.is_probing, seed = False, self.settings.seed
        run = observe(subject, probe_generator(seed, "first run"), trace)
        if on_cpu and _wants_cpu(run):
            runs = (observe(s, probe_generator(seed, "first run")) for s in with_integers_on_cpu(subject, on_cpu))
            run = max((run, *runs), key=lambda one: (not one.raised, len(one.trace.ops), not _wants_cpu(one)))
        if run.backward.reaches_others and not self.adopted and self.adopt(run.subject):
            return self._first_run(case, trace, is_warm=is_warm)
        if not is_warm and _builds_parameters(run):
            warm_up(case, self.meter)
            return self._first_run(case, trace, is_warm=True)
        if not subject.inputs:
            raise Unusable(NO_INPUT)
        return on_cpu, run


def _builds_parameters(run: TracedRun) -> bool:
    """Tell whether forward has made parameters of its own, as a module does that builds a layer on its first call."""
    return any(
        op.name == "Parameter" and op.is_recorded and not op.operands[0].lineage.sources
        for op in run.trace.ops
        if op.operands
    )


def _wants_cpu(run: TracedRun) -> bool:
    return bool(run.raised and torch_messages.says(run.raised.error, torch_messages.WANTS_CPU))


@contextlib.contextmanager
def threads_for(run: TracedRun) -> Iterator[None]:
    """Use one thread for small ops, which on a busy machine wait for more a hundred times as long as they work."""
    sizes = (math.prod(fact.shape) for op in run.trace.ops for fact in (*op.operands, *op.results))
    threads = torch.get_num_threads()
    if threads > 1 and max(sizes, default=0) <= SMALL_ELEMENTS:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
