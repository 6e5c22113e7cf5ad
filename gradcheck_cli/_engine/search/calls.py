"""Searching around one call of each Function that a project's tests make."""

from dataclasses import replace

from ..._model.case import Case
from ..._model.records import Outcome
from ..._model.settings import Monitor, Settings
from ..call.repeatable import Meter
from ..messages.search import VARIANT
from ..sources.case import build_and_check
from ..sources.repeating import repeating
from ..trace.facts import Sample
from ..util.trees import named_leaves, tensors_in
from .outcome import searched


def search_around(sample: Sample, settings: Settings, monitor: Monitor) -> Outcome | None:
    """Return what a search around the call adds to its own check. None if there was no search."""
    # A function among the arguments may hold the test's own tensors, which a variant would leave behind.
    has_callback = any(callable(leaf) for _, leaf in named_leaves((sample.args, sample.kwargs)))
    if not settings.search or has_callback or sample.call.autocast:
        return None
    case = Case(sample.call.fn, sample.args, kwargs=sample.kwargs)
    device = next((str(t.device) for t in tensors_in(sample.args, sample.kwargs) if not t.is_cpu), "cpu")
    with repeating(sample, Meter(monitor)):
        outcome = build_and_check(lambda: case, None, replace(settings, device=device), monitor, searched)
    if not any(check.name == "search" for check in outcome.checks):
        return None
    return replace(outcome, findings=tuple(finding for finding in outcome.findings if VARIANT in finding.evidence))
