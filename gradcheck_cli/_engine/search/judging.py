"""The full check of a variant, and whether its findings are the code's fault or may be the variant's."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from ..._model.records import Finding
from ..call.traced_run import TracedRun
from ..compat.torch_messages import is_users_own
from ..messages import search as words
from ..sources.case.examiner import Examined
from .ladder import SearchPlan
from .mutations import Mutation, Variant, setting
from .screen import Screen
from .slopes import is_stepped, slope_at
from .variants import VariantRunner

_NEW_FORMS = ("rank", "broadcast", "supply", "twice")  # of passing a tensor
_BY_CHOICE = ("graph-cut", "nondeterministic", "shared-state", "inplace-modified")  # what an option may ask for
LEAST_TELLING = 3  # a smaller int equals some size by chance


@dataclass(frozen=True)
class CheckedVariant:
    examined: Examined
    findings: tuple[Finding, ...]  # those that the example did not draw


class Judge:
    def __init__(self, runner: VariantRunner, screen: Screen, plan: SearchPlan) -> None:
        self._runner, self._screen, self._plan = runner, screen, plan

    def check(
        self, variant: Variant, *, only: Collection[str] | None = None, explains: bool = False
    ) -> CheckedVariant | None:
        """Check a variant in full. None if it is no input to hold the code to."""
        if (examined := self._runner.examine(variant, only, explains=explains)) is None:
            return None
        raised, findings = examined.run.raised, self._runner.new_findings(examined)
        if raised and not raised.in_backward and all(finding.code == "forward-error" for finding in findings):
            return None
        weighed = (self._weighed(variant, finding, examined) for finding in findings)
        return CheckedVariant(examined, tuple(finding for finding in weighed if finding is not None))

    def _weighed(self, variant: Variant, finding: Finding, examined: Examined) -> Finding | None:
        """Return the finding, as a warning if the variant may be to blame for it. None if it surely is."""
        if _is_asked_for(variant, finding, examined.run):
            return None
        slope = slope_at(self._runner, variant) if finding.code == "non-finite" else "smooth"
        controls = (self._passes(variant, mutation, mutation.control) for mutation in variant if mutation.control)
        if slope == "infinite" or not all(controls):
            return None
        if finding.severity != "error":
            return finding
        doubt = words.KINKED if slope == "kinked" else self._doubt(variant, finding.code, examined.run)
        return words.doubted(finding, doubt) if doubt else finding

    def _passes(self, variant: Variant, mutation: Mutation, *instead: Mutation) -> bool:
        """Tell whether the variant passes with other mutations in the place of this one."""
        other = (*(kept for kept in variant if kept is not mutation), *instead)
        symptom = self._screen.of(other)
        if symptom != "unknown":
            return symptom == "sound"
        judged = self.check(other)
        return judged is not None and not judged.findings

    def _doubt(self, variant: Variant, code: str, run: TracedRun) -> str:
        """Return why the code may never have been meant for this variant, if there is a reason."""
        return (
            _about_the_form(variant, code, run)
            or self._torchs_own(variant, code, run)
            or self._about_an_option(variant, code)
            or _about_the_values(variant, code, run)
            or self._about_derived_inputs(variant)
            or self._coincidence(variant)
        )

    def _about_an_option(self, variant: Variant, code: str) -> str:
        options = [mutation for mutation in variant if mutation.kind == "option"]
        if code in _BY_CHOICE and any(mutation.kind in ("option", "grad") for mutation in variant):
            return words.CHOSEN
        if code == "wrong-gradient" and options and is_stepped(self._runner, variant):
            return words.SURROGATE
        if code == "non-finite" and any(type(mutation.value) in (int, float) for mutation in options):
            return words.OUT_OF_RANGE
        return ""

    def _about_derived_inputs(self, variant: Variant) -> str:
        derived = [place.name for place in self._plan.ties.derived if place.is_tensor or place.value not in (0, 1)]
        return words.derived(derived) if derived and any(mutation.kind != "grad" for mutation in variant) else ""

    def _torchs_own(self, variant: Variant, code: str, run: TracedRun) -> str:
        """Doubt a finding with no hand-written backward, where these are torch's ops doing as they are told."""
        if run.calls or run.unseen_functions:
            return ""
        if code == "non-finite" and any(mutation.size == 0 for mutation in variant):  # as the mean of nothing is
            return words.NEW_FORM
        options = (
            [mutation for mutation in variant if mutation.kind in ("option", "supply")]
            if code == "wrong-gradient"
            else []
        )
        rewrites_input = len(run.changes) > len(self._runner.first.run.changes)  # as an embedding's max_norm does
        return (
            words.CHOSEN if any(rewrites_input or self._only_steers_gradient(mutation) for mutation in options) else ""
        )

    def _only_steers_gradient(self, mutation: Mutation) -> bool:
        """Tell whether the option changes only the gradient, as an embedding's `scale_grad_by_freq` does."""
        return self._runner.ignores(mutation) and not self._runner.alike(
            self._runner.gradients(mutation), self._runner.gradients()
        )

    def _coincidence(self, variant: Variant) -> str:
        """Find an int that equals a size in the example and may have to, although forward takes any other."""
        dimensions = {mutation.dimension for mutation in variant}
        for mutation, size, place in itertools.product(variant, self._plan.sizes, self._plan.ties.options):
            is_equal = type(place.value) is int and place.value == size.value >= LEAST_TELLING
            if not is_equal or {size.name, place.name} & dimensions != {mutation.dimension}:
                continue
            length = mutation.size if mutation.kind == "size" else mutation.value
            if isinstance(length, int) and self._passes(variant, mutation, size.to(length), setting(place, length)):
                return words.coincidence(place.name, size.name)
        return ""


def _is_asked_for(variant: Variant, finding: Finding, run: TracedRun) -> bool:
    """Tell whether the finding is only what the variant's mutations ask for."""
    code = finding.code
    if run.raised and any(mutation.may_raise or mutation.enables_grad for mutation in variant):
        return True
    new_inputs = {mutation.enables_grad.name for mutation in variant if mutation.enables_grad}
    if new_inputs and (code == "graph-cut" or (code == "backward-missing" and new_inputs & set(finding.names))):
        return True
    if code == "mutates-input":  # as with inplace=True, or out=
        return any(mutation.kind in ("option", "supply") for mutation in variant)
    # What follows an empty axis is constant, and torch's rounding is all there is to measure.
    return code == "wrong-gradient" and not run.calls and any(mutation.size == 0 for mutation in variant)


def _about_the_form(variant: Variant, code: str, run: TracedRun) -> str:
    raised = run.raised
    if raised and (is_users_own(raised.error) or isinstance(raised.error, NotImplementedError)):
        return words.DECLARED
    is_new_form = any(mutation.kind in _NEW_FORMS or mutation.size == 0 for mutation in variant)
    return words.NEW_FORM if is_new_form and (raised or code in ("wrong-output", "graph-cut")) else ""


def _about_the_values(variant: Variant, code: str, run: TracedRun) -> str:
    """Return a mutation's own doubt. A wrong gradient at finite values that forward takes is beyond it."""
    for mutation in variant:
        if mutation.kind in ("value", "extreme") and code == "wrong-gradient":
            continue
        if mutation.doubt and not (mutation.kind == "extreme" and (run.raised or code == "non-finite")):
            return mutation.doubt
    return ""
