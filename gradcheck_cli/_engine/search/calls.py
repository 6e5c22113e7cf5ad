"""Searching around one call of each Function that a project's tests make."""

from dataclasses import replace

from ..._model.case import Case
from ..._model.records import Outcome
from ..._model.settings import Monitor
from ..call.repeatable import Meter
from ..sources.case import build_and_check
from ..sources.isolation import repeating, unobserved
from ..sources.tests.sampler import CallSampler
from ..trace.facts import Sample
from ..util.trees import named_leaves, tensors_in
from .outcome import searched


class SearchingSampler(CallSampler):
    def _search(self, sample: Sample) -> Outcome | None:
        # A function among the arguments may hold the test's own tensors, which a variant would leave behind.
        has_callback = any(callable(leaf) for _, leaf in named_leaves((sample.args, sample.kwargs)))
        if not self._settings.search or has_callback or sample.call.autocast:
            return None
        case = Case(sample.call.fn, sample.args, kwargs=sample.kwargs)
        device = next((str(t.device) for t in tensors_in(sample.args, sample.kwargs) if not t.is_cpu), "cpu")
        with unobserved(), repeating(sample, Meter()):
            outcome = build_and_check(lambda: case, None, replace(self._settings, device=device), Monitor(), searched)
        if not any(check.name == "search" for check in outcome.checks):
            return None
        findings = tuple(finding for finding in outcome.findings if "needs" in finding.evidence)
        return Outcome(findings=findings, notes=tuple(note for note in outcome.notes if note.startswith("the search")))
