"""Adding what a search found, and what it covered, to the outcome of the example."""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace

from ..._model.records import CheckStatus, Outcome
from ..._model.wording import count
from ..messages import search as words
from ..messages.search import SearchEnding
from ..sources.case.examiner import Examined, Examiner, threads_for
from ..sources.case.loading import Unusable
from .ladder import SearchPlan
from .mutations import Example
from .places import covers, find_places
from .saving import save_calls, save_variant
from .searcher import Find, SearchReport, search
from .variants import VariantRunner


def searched(examiner: Examiner, first: Examined) -> Outcome:
    """Search around an example that passed, and return its outcome with what the search adds."""
    settings, outcome = examiner.settings, first.outcome
    if any(finding.severity == "error" for finding in outcome.findings):
        return replace(outcome, notes=(*outcome.notes, *save_calls(first, settings)))
    if not settings.search or any(check.status == "inconclusive" for check in outcome.checks):
        return outcome
    places = find_places(first.case, first.run.subject)
    for name in first.case.keep:
        if not any(covers(name, place) for place in places):
            raise Unusable(words.unknown_keep(name, [place.name for place in places]))
    examiner = replace(examiner, settings=replace(settings, avoid=()))
    examiner.meter.avoid = ()
    runner = VariantRunner(examiner, first, Example(places, settings.seed))
    with warnings.catch_warnings(), threads_for(first.run):
        warnings.simplefilter("ignore")
        report = search(runner)
    return replace(_merged(runner, report), fatal_check="search" if report.ending is SearchEnding.NO_DEVICE else None)


def _merged(runner: VariantRunner, report: SearchReport) -> Outcome:
    outcome, settings = runner.first.outcome, runner.examiner.settings
    findings = [finding for find in report.finds for finding in find.findings]
    failures = [find for find in report.finds if any(finding.severity == "error" for finding in find.findings)]
    saved, covered = [], _coverage(runner, report)
    if settings.save:
        saved = [save_variant(runner, find) for find in failures or filter(_is_open, report.finds) if find.variant]
    status = CheckStatus("search", "fail" if failures else "pass", count(len(report.valid), "variant"))
    if not (failures or report.valid):
        status = CheckStatus("search", "skipped", "no variant was valid")
    if failures and failures[0].examined:
        shown = failures[0].examined.outcome
        outcome = replace(outcome, tensors=shown.tensors, comparisons=shown.comparisons)
    return replace(
        outcome,
        checks=(*outcome.checks, status),
        findings=tuple(sorted((*outcome.findings, *findings), key=lambda finding: finding.severity != "error")),
        notes=(*outcome.notes, *covered, *saved),
        searched=covered,
    )


def _coverage(runner: VariantRunner, report: SearchReport) -> tuple[str, ...]:
    """Return the notes on what the search checked, and on what it left out."""
    varied: dict[str, list[int]] = {}
    for mutation in itertools.chain.from_iterable(report.valid):
        varied.setdefault(mutation.dimension, []).extend([] if mutation.size is None else [mutation.size])
    notes = [words.coverage(len(report.valid), len(report.tried), varied, report.ending)]
    notes += words.undecided(report.unsure) + words.too_slow(runner.search_budget.too_slow)
    if runner.is_wary:
        notes.append(words.WARY)
    if not report.ending:
        notes += words.not_varied(dict(_not_varied(runner, report, set(varied))))
    return tuple(notes)


def _is_open(find: Find) -> bool:
    return any(finding.severity != "waived" for finding in find.findings)


def _not_varied(runner: VariantRunner, report: SearchReport, varied: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each thing that was not varied, with the reason."""
    plan = report.plan
    assert plan is not None
    tried = {mutation.dimension for variant in report.tried for mutation in variant}
    has_budget = len(report.tried) < runner.examiner.settings.search
    why_untried = words.BREAKS_FACTS if has_budget else words.NO_BUDGET
    yield from ((name, words.KEPT) for name in runner.first.case.keep)
    yield from ((name, words.ONE_LENGTH) for name in plan.fixed_axes)
    for dimension in plan.dimensions:
        if dimension.name not in varied:
            yield dimension.name, words.REFUSED if dimension.name in tried else why_untried
    yield from _unplanned_options(runner.example, plan)


def _unplanned_options(example: Example, plan: SearchPlan) -> Iterator[tuple[str, str]]:
    """Yield the name of each option that the plan has no dimension for, with the reason."""
    tied = {member.place for size in plan.sizes for member in size.members} | {r.place for r in plan.ties.riders}
    planned = {dimension.name for dimension in plan.dimensions}
    for place in example.places:
        if place.role not in ("argument", "default") or place.is_tensor or place.is_kept or place.name in planned:
            continue
        if place in tied:
            yield place.name, words.TIED
        elif place in (*plan.ties.idle, *plan.ties.derived):
            yield place.name, words.IDLE
        else:
            yield place.name, words.NO_OTHER
