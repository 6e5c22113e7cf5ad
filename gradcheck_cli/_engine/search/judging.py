"""The full check of a variant, and whether its findings are the code's fault or may be the variant's."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ..._model.records import Finding
from ..call.repeatable import DeviceLost, OutOfTime, Raised, RepeatableCall
from ..call.traced_run import TracedRun
from ..compat.torch_messages import is_users_own
from ..messages import search as words
from ..sources.case.examiner import Examined
from ..sources.case.loading import Unusable
from ..util.trees import TooDeep
from .ladder import SearchPlan
from .mutations import Invalid, Mutation, Variant, setting
from .screen import Screen
from .variants import VariantRunner

_NEW_FORMS = ("rank", "broadcast", "supply", "twice")  # of passing a tensor
_MISSING = ("backward-missing", "graph-cut")
_BY_CHOICE = ("graph-cut", "nondeterministic", "shared-state", "inplace-modified")  # what an option may ask for
LEAST_TELLING = 3  # a smaller int equals some size by chance


@dataclass(frozen=True)
class CheckedVariant:
    examined: Examined
    findings: tuple[Finding, ...]  # those that the example did not draw

    @property
    def is_conclusive(self) -> bool:
        return all(check.status != "inconclusive" for check in self.examined.outcome.checks)


def identity(finding: Finding) -> tuple[object, ...]:
    """Equal for one fault in two variants."""
    return finding.code, *((place.file, place.line) for place in finding.locations[:1])


class Judge:
    def __init__(self, bench: VariantRunner, screen: Screen, plan: SearchPlan) -> None:
        self._bench, self._screen, self._plan = bench, screen, plan
        self._known = {(*identity(finding), finding.names[:1]) for finding in bench.first.outcome.findings}

    def check(
        self, variant: Variant, *, only: Collection[str] | None = None, explains: bool = False
    ) -> CheckedVariant | None:
        """None if the variant is no input to hold the code to."""
        examiner = self._bench.examiner
        try:
            with self._bench.staged(variant) as staged:
                case = staged.case
                if case.reference is not None and not self._reference_runs(staged.subject.calling(case.reference)):
                    case = replace(case, reference=None)
                examined = examiner.check(case, only=only, explains=explains)
        except (Invalid, Unusable, TooDeep):
            return None
        if examined.outcome.fatal_check:
            raise DeviceLost
        if examiner.meter.is_late:
            raise OutOfTime
        raised = examined.run.raised
        findings = [f for f in examined.outcome.findings if (*identity(f), f.names[:1]) not in self._known]
        if raised and not raised.in_backward and all(finding.code == "forward-error" for finding in findings):
            return None
        weighed = (self._weighed(variant, finding, examined) for finding in findings)
        return CheckedVariant(examined, tuple(finding for finding in weighed if finding is not None))

    def _reference_runs(self, subject: RepeatableCall) -> bool:
        try:
            return self._bench.are_usable(subject.evaluate().outputs)
        except Raised:
            return False

    def _weighed(self, variant: Variant, finding: Finding, examined: Examined) -> Finding | None:
        kinds, code = {edit.kind for edit in variant}, finding.code
        thawed = {edit.enables_grad.name for edit in variant if edit.enables_grad}
        if thawed and (
            examined.run.raised or (code in _MISSING and (thawed & set(finding.names) or code == "graph-cut"))
        ):
            return None
        if code == "mutates-input" and kinds & {"option", "supply"}:  # as with inplace=True, or out=
            return None
        if examined.run.raised and any(edit.may_raise for edit in variant):
            return None
        if code == "wrong-gradient" and not examined.run.calls and any(edit.size == 0 for edit in variant):
            return None  # what follows an empty axis is constant, and torch's rounding is all there is to measure
        slope = self._screen.slope(variant) if code == "non-finite" else "smooth"
        if slope == "infinite" or not all(
            self._passes(variant, edit, edit.control) for edit in variant if edit.control
        ):
            return None
        if finding.severity != "error":
            return finding
        doubt = words.KINKED if slope == "kinked" else self._doubt(variant, finding, examined)
        return words.doubted(finding, doubt) if doubt else finding

    def _passes(self, variant: Variant, edit: Mutation, *instead: Mutation) -> bool:
        other = (*(kept for kept in variant if kept is not edit), *instead)
        symptom = self._screen.of(other)
        if symptom != "unknown":
            return symptom == "sound"
        judged = self.check(other)
        return judged is not None and not judged.findings

    def _doubt(self, variant: Variant, finding: Finding, examined: Examined) -> str:
        kinds, code, raised = {edit.kind for edit in variant}, finding.code, examined.run.raised
        is_new_form = bool(kinds.intersection(_NEW_FORMS)) or any(edit.size == 0 for edit in variant)
        if raised and (is_users_own(raised.error) or isinstance(raised.error, NotImplementedError)):
            return words.DECLARED
        if is_new_form and (raised or code in ("wrong-output", "graph-cut")):
            return words.NEW_FORM
        if kinds & {"option", "grad"} and code in _BY_CHOICE:
            return words.CHOSEN
        if doubt := self._torchs_own(variant, code, examined.run):
            return doubt
        if "option" in kinds and code == "wrong-gradient" and self._screen.is_stepped(variant):
            return words.SURROGATE
        if code == "non-finite" and any(edit.kind == "option" and type(edit.value) in (int, float) for edit in variant):
            return words.OUT_OF_RANGE
        for edit in variant:
            if edit.doubt and not (edit.kind == "extreme" and (raised or code == "non-finite")):
                return edit.doubt
        derived = [place.name for place in self._plan.ties.derived if place.is_tensor or place.value not in (0, 1)]
        if derived and kinds - {"grad"}:
            return words.derived(derived)
        return self._coincidence(variant)

    def _torchs_own(self, variant: Variant, code: str, run: TracedRun) -> str:
        """With no hand-written backward, these are torch's ops doing as they are told."""
        if run.calls or run.unseen_functions:
            return ""
        if code == "non-finite" and any(edit.size == 0 for edit in variant):  # as the mean of nothing is
            return words.NEW_FORM
        options = [edit for edit in variant if edit.kind in ("option", "supply")] if code == "wrong-gradient" else []
        rewrites_input = len(run.changes) > len(self._bench.first.run.changes)  # as an embedding's max_norm does
        return words.CHOSEN if any(rewrites_input or self._only_steers_gradient(edit) for edit in options) else ""

    def _only_steers_gradient(self, edit: Mutation) -> bool:
        """As an embedding's `scale_grad_by_freq` does."""
        return self._bench.ignores(edit) and not self._bench.alike(self._bench.gradients(edit), self._bench.gradients())

    def _coincidence(self, variant: Variant) -> str:
        """An int that equals a size in the example may have to, although forward takes any other."""
        for edit, size, place in (
            (edit, size, place)
            for edit in variant
            for size in self._plan.sizes
            for place in self._plan.ties.options
            if place.value == size.value >= LEAST_TELLING and type(place.value) is int
        ):
            if {size.name, place.name} & {other.knob for other in variant} != {edit.knob}:
                continue
            length = edit.size if edit.kind == "size" else edit.value
            if isinstance(length, int) and self._passes(variant, edit, size.to(length), setting(place, length)):
                return words.coincidence(place.name, size.name)
        return ""
