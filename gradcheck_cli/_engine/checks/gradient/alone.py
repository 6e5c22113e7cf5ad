"""One hand-written call by itself: finite differences, and autograd through its forward where they leave room."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from ...._model.records import Finding, Severity
from ...base.precision import epsilon
from ...findings.gradient import no_gradient, wrong_gradient
from ...findings.precision import already_in_forward, imprecise, with_loss
from ...numeric.closeness import gradient_pairs
from ...numeric.judging import Judged
from ...numeric.kinks import outside_the_slopes
from ...numeric.locate import find_input
from ...numeric.oracle import OWN_ERROR, Disagreement, consult, find_oracle
from ...numeric.probe import is_flat
from ...numeric.rounding import find_loss
from ...numeric.survey import Agreement, Doubt, Mismatch
from ...numeric.vector import VectorFunction
from ...numeric.verify import lies_in_flat_outputs
from ...numeric.widening import find_precision_gap, outputs_part, relative_error
from ...subject.hold import HeldInput, HeldOp, held
from ...subject.layouts import contiguous, relaid
from ...subject.parts import Part
from ...subject.rewrites import inlined, promoted
from ..advice import try_float32
from ..protocol import CheckResult, Context, Fault, Found, Passed, Unsure
from .cancelling import Wrong, cancels
from .explaining import explained
from .measuring import measure_gradient, passed

_BY_AUTOGRAD = "finite differences cannot resolve {}, so it was checked against autograd's own derivative of forward"


def check_call(part: Part, context: Context) -> CheckResult:
    assert part.call is not None
    subject, rng = held(part.seen.subject, context.holds, part.identity), context.rng("gradient")
    if context.has_drawn(part, "layout-dependent"):
        subject = relaid(subject, contiguous)
    if all(HeldInput(part.identity, i) in context.holds for i in range(len(subject.inputs))):
        return Passed()
    judged = measure_gradient(part, subject, rng)
    # The oracle's sensitivity depends on its upstream gradient, which must not depend on how the differences went.
    judged, wrong = _second_opinion(part, judged, context.rng("oracle"))
    if wrong is None:
        return _unless_imprecise(part, judged, context)
    index, along_it = find_input(wrong) if isinstance(wrong, Mismatch) else (wrong.input, None)
    if part is not context.whole and cancels(part, wrong, index, context):
        note = f"{part.name} is wrong by itself, but its error cancels in the whole"
        return Passed(notes=(note,))
    missing = part.seen.evaluation.gradients[index] is None and part.seen.is_differentiable
    finding = (no_gradient if missing else wrong_gradient)(part, subject.names[index])
    explain = functools.partial(explained, finding, part, context, judged, wrong, index, along_it)
    hold = HeldInput(part.identity, index)
    fault = Fault(finding, explain, (HeldOp.of_call(part.call), hold))
    if along_it is None or not is_flat(along_it) or hold in context.holds:
        return Found((fault,))
    # A surrogate is about to be waived, and the waiver would cover the Function's other inputs unseen.
    others = check_call(part, replace(context, holds=context.holds | {hold}))
    faults = others.faults if isinstance(others, Found) else ()
    return Found((fault, *(replace(other, aspect=other.aspect or other.finding.names[-1]) for other in faults)))


def _second_opinion(part: Part, judged: Judged, rng: np.random.Generator) -> tuple[Judged, Wrong | None]:
    first = judged.judgement
    if isinstance(first, Mismatch):
        # A narrow dtype can round a kink out of sight, so the same formulas in float64 have the last word.
        is_flat_gap, is_narrow = lies_in_flat_outputs(first), epsilon(judged.subject.dtype) > epsilon(torch.float64)
        oracle = find_oracle(part, judged) if is_flat_gap or (is_narrow and not first.only_here) else None
        second = consult(oracle, judged, rng) if oracle and (is_flat_gap or oracle.is_promoted) else None
        return (
            (_best(part, judged, second), None)
            if isinstance(second, Agreement) and not second.nearby
            else (judged, first)
        )
    if isinstance(first, Agreement) and first.exact and not first.nearby and judged.working == torch.float64:
        return judged, None
    oracle = find_oracle(part, judged)
    second = consult(oracle, judged, rng) if oracle else None
    if isinstance(second, Disagreement):
        return judged, second
    if second is not None:
        judged = (
            _with_oracle(part, judged, second, rng) if oracle and oracle.is_promoted else _best(part, judged, second)
        )
    if isinstance(first, Agreement) and first.nearby and first.sizes and (second is None or second.nearby):
        return judged, outside_the_slopes(
            VectorFunction(judged.subject), first.sizes, rng, oracle.native if oracle else None
        )
    return judged, None


def _best(part: Part, judged: Judged, second: Agreement) -> Judged:
    first = judged.judgement
    if not isinstance(first, Agreement):
        return replace(judged, judgement=replace(second, notes=(_BY_AUTOGRAD.format(part.name),)))
    if second.sensitivity is not None and (
        first.sensitivity is None or judged.floor or second.sensitivity < first.sensitivity
    ):
        return replace(judged, judgement=replace(first, sensitivity=second.sensitivity, by_autograd=True))
    return judged


def _with_oracle(part: Part, judged: Judged, second: Agreement, rng: np.random.Generator) -> Judged:
    """The oracle has judged the formula. Code that refuses float64 has yet to show what rounding does to it."""
    if judged.subject.dtype == part.seen.subject.dtype and epsilon(judged.subject.dtype) > epsilon(torch.float64):
        judged = replace(judged, gap=find_precision_gap(part.seen, promoted, rng, alone=True))
    return _best(part, judged, second)


def _unless_imprecise(part: Part, judged: Judged, context: Context) -> CheckResult:
    assert part.call is not None and not isinstance(judged.judgement, Mismatch)
    if isinstance(judged.judgement, Doubt):
        return Unsure(judged.judgement.reason)
    result = passed(judged, part)
    if part is not context.whole:
        result = replace(result, notes=())
    if judged.gap is None:
        return result
    return Found(
        (imprecision(part, context, judged, "warning" if _autograd_is_no_better(part, judged) else "error"),), result
    )


def _autograd_is_no_better(part: Part, judged: Judged) -> bool:
    """Then the loss lies in forward's formula and the dtype, and no backward would avoid it."""
    seen, gap = part.seen, judged.gap
    if gap is None or find_oracle(part, replace(judged, subject=seen.subject)) is None:
        return False
    runs = (subject.evaluate(seen.upstream) for subject in (inlined(seen.subject, part.identity), gap.wide))
    pairs = (pair for pair in gradient_pairs(seen, *runs) if pair.name == gap.difference.name)
    return any(relative_error(pair) > gap.error / OWN_ERROR for pair in pairs)


def imprecision(part: Part, context: Context, judged: Judged, severity: Severity) -> Fault:
    gap = judged.gap
    assert gap is not None
    finding = replace(imprecise(part, gap), severity=severity)
    hold = (HeldOp.of_call(part.call),) if part.call else ()

    def explain() -> Finding:
        worded = with_loss(finding, part, loss := find_loss(part.seen, gap))
        if loss is None and outputs_part(part.seen, gap):
            return already_in_forward(worded, part)
        return (
            try_float32(worded, part, context, loss.op, loss.site)
            if loss and loss.kind in ("overflow", "underflow")
            else worded
        )

    return Fault(finding, explain, hold)


def wrong_calls(parts: Iterable[Part], context: Context) -> Iterator[Fault]:
    """For calls that the runner does not visit. Each Function is checked only until it fails."""
    done = {hold.op for hold in context.holds if isinstance(hold, HeldOp)}
    for part in parts:
        if part.identity not in done and isinstance(result := check_call(part, context), Found):
            done.add(part.identity)
            yield from result.faults
