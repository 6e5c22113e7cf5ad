"""One search: climbing the ladder, confirming and shrinking what looks wrong, and keeping count."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ..._model.records import FaultKey, Finding
from ..call.repeatable import DeviceLost, OutOfTime
from ..messages import search as words
from ..messages.search import SearchEnding
from ..sources.case.examiner import Examined
from .judging import CheckedVariant, Judge
from .ladder import SearchPlan, climb, make_plan
from .mutations import Mutation, Variant
from .screen import SCREENED, Screen
from .shrinking import shrink
from .values import new_repeats
from .variants import PROBE, TooManyLost, VariantRunner

MAX_THOROUGH = 8  # variants that take another path through the code, and get the full check whatever the screen says
MAX_REPEATS = 2  # of one warning or waived finding along one dimension
# Each other check that the example passed is run on every small single mutation too.
COSTLY = ("reference-gradient", "autotune", "device", "compile", "precision")
MAX_EXTRA_SIZE = 33


@dataclass(frozen=True)
class Find:
    variant: Variant
    findings: tuple[Finding, ...]
    examined: Examined | None = None


@dataclass
class SearchReport:
    finds: list[Find] = field(default_factory=list)
    valid: list[Variant] = field(default_factory=list)
    tried: list[Variant] = field(default_factory=list)
    unsure: int = 0  # valid variants that the full check could not decide
    ending: SearchEnding | None = None  # why it stopped early
    plan: SearchPlan | None = None


def search(runner: VariantRunner) -> SearchReport:
    report = SearchReport()
    try:
        screen = Screen(runner)
        report.plan = make_plan(runner, screen)
        _Searcher(runner, screen, report.plan, report).run()
    except DeviceLost:
        report.ending = SearchEnding.NO_DEVICE
        return report
    except OutOfTime as stop:
        report.ending = SearchEnding.TOO_MANY_LOST if isinstance(stop, TooManyLost) else SearchEnding.NO_TIME
    runner.examiner.meter.monitor.trying(None)
    report.finds += _lost(runner)
    return report


def _lost(runner: VariantRunner) -> Iterator[Find]:
    """Yield the variants that ended an earlier process."""
    for key, finding in runner.examiner.settings.lost:
        if not key.startswith(PROBE):
            variant = runner.lost.get(key, ())
            texts = [mutation.text for mutation in variant] or [key]
            if finding.code == "out-of-memory":
                finding = words.doubted(finding, words.TOO_LARGE)
            elif any(mutation.may_crash for mutation in variant):
                finding = words.doubted(finding, words.NEW_FORM)
            yield Find(variant, (runner.examiner.waived(words.of_variant(finding, texts, texts), runner.first.case),))


def _find(variant: Variant, clauses: list[str], judged: CheckedVariant, known: set[object]) -> Find:
    fresh = (finding for finding in judged.findings if (finding.key, finding.severity) not in known)
    texts = [mutation.text for mutation in variant]
    return Find(variant, tuple(words.of_variant(finding, clauses, texts) for finding in fresh), judged.examined)


class _Searcher:
    def __init__(self, runner: VariantRunner, screen: Screen, plan: SearchPlan, report: SearchReport) -> None:
        self._runner, self._screen, self._plan, self._report = runner, screen, plan, report
        self._judge = Judge(runner, screen, plan)
        self._passed: set[Mutation] = set()
        self._repeats: list[frozenset[str]] = []
        self._thorough = 0
        passed = (check.name for check in runner.first.outcome.checks if check.status == "pass")
        self._extra = [name for name in passed if name not in (*SCREENED, *COSTLY)]

    def run(self) -> None:
        runner, report, max_variants = self._runner, self._report, self._runner.examiner.settings.search
        for variant in climb(self._plan.dimensions, self._passed, max_variants):
            if runner.tried >= max_variants:
                return
            if runner.search_budget.is_short_of_time():
                raise OutOfTime
            dimensions = frozenset(mutation.dimension for mutation in variant)
            if sum(earlier <= dimensions for earlier in self._repeats) >= MAX_REPEATS or not runner.can_build(variant):
                continue
            runner.tried += 1
            report.tried.append(variant)
            if self._try(variant):
                report.ending = SearchEnding.FOUND
                return

    def _try(self, variant: Variant) -> bool:
        """Check a variant as far as it deserves, and tell whether it fails."""
        symptom, judged = self._screen.of(variant), None
        if symptom == "invalid":
            return False
        if symptom != "sound" or self._deserves_full_check(variant):
            if (judged := self._judge.check(variant)) is None:
                return False
        elif self._extra and len(variant) == 1 and (variant[0].size or 0) <= MAX_EXTRA_SIZE:
            judged = self._judge.check(variant, only=("runs", *self._extra))
        self._report.valid.append(variant)
        if judged and judged.findings:
            return self._found(variant, judged)
        if judged is None or judged.examined.is_conclusive or symptom == "sound":
            self._passed.update(variant)
        else:
            self._report.unsure += 1
        return False

    def _found(self, variant: Variant, judged: CheckedVariant) -> bool:
        """Record what is new among the findings, and tell whether it is an error."""
        known = self._known()
        if fresh := [finding for finding in judged.findings if (finding.key, finding.severity) not in known]:
            self._record(variant, min(fresh, key=lambda finding: finding.severity != "error"), judged)
        else:
            self._repeats.append(frozenset(mutation.dimension for mutation in variant))
        return any(finding.severity == "error" for find in self._report.finds for finding in find.findings)

    def _deserves_full_check(self, variant: Variant) -> bool:
        if len(variant) > 1 or self._thorough >= MAX_THOROUGH or variant[0].kind not in ("option", "supply", "mask"):
            return False
        mutation = variant[0]
        if (
            mutation.kind == "option"
            and type(mutation.value) in (int, float)
            and any(e.dimension == mutation.dimension for e in self._passed)
        ):
            return False
        self._thorough += 1
        return True

    def _record(self, variant: Variant, finding: Finding, judged: CheckedVariant) -> None:
        """Add a find, and then shrink and explain it. Running out of time only leaves less to say about it."""
        finds, texts = self._report.finds, [mutation.text for mutation in variant]
        known = self._known()
        finds.append(_find(variant, texts, judged, known))
        if finding.severity == "waived":
            return
        with contextlib.suppress(OutOfTime):
            smallest, clauses = variant, texts
            if finding.severity == "error" or len(variant) > 1:
                failed = [check.name for check in judged.examined.outcome.checks if check.status == "fail"]
                only = ("runs", *failed) if failed else None
                fails = functools.partial(self._draws, finding.key, only, self._screen.of(variant) != "sound")
                smallest, clauses = shrink(variant, self._plan.sizes, fails)
                clauses = [*clauses, *filter(self._may_matter, new_repeats(self._runner.example, smallest))]
            # A warning's variant may be outside what the code is for, so only an error is worth a search for a patch.
            meter = self._runner.examiner.meter
            meter.seeks_patches, meter.patch_work = finding.severity == "error", 0.0
            for candidate in (smallest, variant):
                again = self._judge.check(candidate, explains=True)
                if again and any(other.severity == finding.severity for other in again.findings):
                    finds[-1] = _find(candidate, clauses if candidate is smallest else texts, again, known)
                    return

    def _may_matter(self, text: str) -> bool:
        """Tell whether the mutation that reads so is not known to pass by itself."""
        mutations = (
            mutation for dimension in self._plan.dimensions for mutation in dimension.mutations if mutation.text == text
        )
        return not any(mutation in self._passed or self._screen.of((mutation,)) == "sound" for mutation in mutations)

    def _known(self) -> set[object]:
        return {(finding.key, finding.severity) for find in self._report.finds for finding in find.findings}

    def _draws(
        self, key: FaultKey, only: Collection[str] | None, screen_sees_it: bool, variant: Variant
    ) -> bool | None:
        """Tell whether the variant has the same fault. None if it is not valid."""
        symptom = self._screen.of(variant)
        if symptom == "sound" and screen_sees_it:
            return False
        judged = None if symptom == "invalid" else self._judge.check(variant, only=only)
        return None if judged is None else any(other.key == key for other in judged.findings)
