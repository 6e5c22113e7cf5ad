"""Putting a variant in place, and asking forward whether it takes it."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._model.case import Case
from ..._model.records import Finding
from ..._model.settings import MAX_LOST
from ..call.repeatable import DeviceLost, OutOfTime, Raised, RepeatableCall
from ..numeric.decision import Budget
from ..sources.case.examiner import Examined, Examiner
from ..sources.case.loading import Unusable
from ..trace.finite import is_bad
from ..util.precision import loose_tolerance
from ..util.tensors import is_inexact, plain
from ..util.trees import TooDeep
from .budget import SearchBudget
from .mutations import Draft, Example, Invalid, Mutation, Variant, drafted, key_of
from .places import installed

PROBE = "probe: "  # marks a variant that forward may well refuse in any way, a crash included


class TooManyLost(OutOfTime):
    """So many variants have ended their process that the search gives up."""


@dataclass(frozen=True)
class Staged:
    case: Case
    subject: RepeatableCall


class VariantRunner:
    def __init__(self, examiner: Examiner, first: Examined, example: Example) -> None:
        self.examiner, self.first, self.example = examiner, first, example
        self.outputs = first.run.evaluation.outputs
        self.is_wary = examiner.settings.is_wary
        self.tried = 0
        self.search_budget = SearchBudget(examiner.meter.deadline, examiner.settings.timeout)
        self.lost: dict[str, Variant] = {}  # those that the search has come to again
        self._fatal = {key for key, _ in examiner.settings.lost}
        self._answers: dict[tuple[str, bool], list[Tensor] | None] = {}
        self._last: tuple[Variant, Draft] | None = None
        # A device dies of an index that the CPU refuses, so the CPU is asked first wherever it can run the case.
        on_cpu = None if first.run.kernel_log.launches else examiner.subjects(first.case)[1]
        self.asks_cpu = on_cpu is not None and _runs(on_cpu)
        own = first.run.subject
        self._on_host = {
            slot.name for slot, v in zip(own.slots, own.values, strict=True) if v.is_cpu and not is_inexact(v)
        }

    @contextlib.contextmanager
    def staged(self, variant: Variant, *, is_probe: bool = False) -> Iterator[Staged]:
        """Put a variant in place for the length of the block. Raises Invalid if it cannot be."""
        key = PROBE + key_of(variant) if is_probe else key_of(variant)
        if key in self._fatal:
            self.lost[key] = variant
            raise TooManyLost if len(self.lost) >= MAX_LOST else Invalid
        # What has ended one process would end the next in most other variants too.
        if any(_is_beyond(variant, other) for name, other in self.lost.items() if not name.startswith(PROBE)):
            raise Invalid
        draft = self._draft(variant)
        self.examiner.meter.monitor.trying(key, self.tried)
        with installed(self.first.case, draft.changed) as case:
            # Only the code itself was seen to take another rank as a batch, or to give that gradient.
            if any(mutation.kind in ("rank", "broadcast") or mutation.enables_grad for mutation in variant):
                case = replace(case, reference=None)
            try:
                subject, on_cpu = self.examiner.subjects(case)
            except Unusable:
                raise Invalid from None
            if on_cpu is not None:
                rows = zip(subject.slots, subject.values, on_cpu.values, strict=True)
                subject = replace(subject, values=tuple(host if s.name in self._on_host else v for s, v, host in rows))
                if self.asks_cpu and not _runs(on_cpu):
                    raise Invalid
            own = self.first.run.subject
            self.examiner.meter.is_probing = True
            yield Staged(case, replace(subject, clones_arguments=own.clones_arguments, left_out=own.left_out))

    def examine(
        self,
        variant: Variant,
        only: Collection[str] | None = None,
        budget: Budget = Budget.FULL,
        *,
        explains: bool = False,
    ) -> Examined | None:
        """Apply the checks to a variant. None if it cannot be put in place."""
        try:
            with self.staged(variant) as staged:
                case, is_compared = staged.case, only is None or "reference" in only
                if case.reference and not (is_compared and self._is_usable(staged.subject.calling(case.reference))):
                    case = replace(case, reference=None)
                examined = self.examiner.check(case, only=only, explains=explains, budget=budget)
        except (Invalid, Unusable, TooDeep):
            return None
        if examined.outcome.fatal_check:
            raise DeviceLost
        if self.examiner.meter.is_late:
            raise OutOfTime
        return examined

    def _is_usable(self, subject: RepeatableCall) -> bool:
        try:
            return self.are_usable(subject.evaluate().outputs)
        except Raised:
            return False

    def new_findings(self, examined: Examined) -> list[Finding]:
        """Return the findings that the example did not draw."""
        known = {finding.key for finding in self.first.outcome.findings}
        return [finding for finding in examined.outcome.findings if finding.key not in known]

    def _draft(self, variant: Variant) -> Draft:
        if self._last is None or self._last[0] != variant:
            self._last = variant, drafted(self.example, variant)
        return self._last[1]

    def can_build(self, variant: Variant) -> bool:
        """Tell whether the variant keeps the example's invariants, and is neither too large nor too slow."""
        try:
            self._draft(variant)
        except Invalid:
            return False
        return self.search_budget.affords(variant)

    def forward(self, *mutations: Mutation, is_probe: bool = True) -> list[Tensor] | None:
        """Return the outputs, or None if the variant is refused. A kernel refuses a probe by straying out of bounds."""
        if (key := (key_of(mutations), is_probe)) not in self._answers:
            self._answers[key] = None
            with contextlib.suppress(Invalid, Raised), self.staged(mutations, is_probe=is_probe) as staged:
                with staged.subject.entered() as invocation:
                    invocation.kernel_log.watches = is_probe
                    outputs = [plain(output).clone() for output in invocation.forward()]
                strays = any(launch.hazards for launch in invocation.kernel_log.launches.values())
                if self.are_usable(outputs) and not strays:
                    self._answers[key] = outputs
        return self._answers[key]

    def forget(self) -> None:
        self._answers.clear()

    def gradients(self, *mutations: Mutation) -> list[Tensor] | None:
        """Return the gradients of a variant that keeps the example's shapes, for the example's upstream gradients."""
        with contextlib.suppress(Invalid, Raised), self.staged(mutations, is_probe=True) as staged:
            return [g for g in staged.subject.evaluate(self.first.run.upstream).gradients if g is not None]
        return None

    def are_usable(self, outputs: Sequence[Tensor]) -> bool:
        """Tell whether the outputs are as finite as the example's."""
        if not any(map(is_bad, outputs)):
            return bool(outputs)
        return any(map(is_bad, self.outputs)) and not any(output.isnan().any() for output in outputs)

    def alike(self, ours: Sequence[Tensor] | None, theirs: Sequence[Tensor] | None) -> bool:
        """Tell whether two results are the same but for rounding."""
        if ours is None or theirs is None or [t.shape for t in ours] != [t.shape for t in theirs]:
            return False
        tolerance = loose_tolerance(self.first.run.lowest_precision)
        for pair in zip(ours, theirs, strict=True):
            one, other = (t.cpu().to(torch.complex128).nan_to_num(0, 0, 0) for t in pair)
            if one.numel() and (one - other).abs().max() > tolerance * other.abs().max():
                return False
        return True

    def ignores(self, mutation: Mutation) -> bool:
        """Tell whether forward gives the example's outputs, bit for bit, despite the mutation."""
        outputs = self.forward(mutation)
        return (
            outputs is not None and len(outputs) == len(self.outputs) and all(map(torch.equal, outputs, self.outputs))
        )


def _runs(subject: RepeatableCall) -> bool:
    try:
        subject.evaluate()
    except Raised:
        return False
    return True


def _is_beyond(variant: Variant, lost: Variant) -> bool:
    """Tell whether the variant has all of the lost one's mutations, a size above 1 standing for every larger one."""
    return all(
        any(
            e.text == gone.text or (e.dimension == gone.dimension and 1 < (gone.size or 0) <= (e.size or 0))
            for e in variant
        )
        for gone in lost
    )
