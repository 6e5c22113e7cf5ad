"""One hand-written call by itself: finite differences, and autograd through its forward where they leave room."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from ...._model.records import Finding, Severity
from ...call.hold import ConstantInput, ConstantOp, held
from ...call.layouts import contiguous, relaid
from ...call.rewrites import inlined, upcast_ops
from ...call.targets import Target
from ...explain.advice import try_float32
from ...explain.gradient import Wrong, explained
from ...messages.gradient import no_gradient, wrong_gradient
from ...messages.precision import already_in_forward, imprecise, with_loss
from ...numeric.closeness import gradient_pairs
from ...numeric.judging import Measurement
from ...numeric.kinks import outside_the_slopes
from ...numeric.locate import find_input
from ...numeric.oracle import Disagreement, consult, find_oracle
from ...numeric.probe import is_flat
from ...numeric.rounding import find_loss
from ...numeric.survey import Agreement, Mismatch, Unresolved
from ...numeric.tolerances import OWN_ERROR
from ...numeric.vector import VectorFunction
from ...numeric.verify import lies_in_flat_outputs
from ...numeric.widening import find_precision_gap, outputs_part, relative_error
from ...util.precision import epsilon
from ..protocol import CheckResult, Context, Fault, Found, Inconclusive, Passed
from .cancelling import cancels
from .measuring import measure_gradient, passed

_BY_AUTOGRAD = "finite differences cannot resolve {}, so it was checked against autograd's own derivative of forward"


def check_call(target: Target, context: Context) -> CheckResult:
    assert target.call is not None
    subject, rng = held(target.run.subject, context.holds, target.identity), context.rng("gradient")
    if context.has_drawn(target, "layout-dependent"):
        subject = relaid(subject, contiguous)
    if all(ConstantInput(target.identity, i) in context.holds for i in range(len(subject.inputs))):
        return Passed()
    judged = measure_gradient(target, subject, rng)
    # The oracle's sensitivity depends on its upstream gradient, which must not depend on how the differences went.
    judged, wrong = _second_opinion(target, judged, context.rng("oracle"))
    if wrong is None:
        return _unless_imprecise(target, judged, context)
    index, along_it = find_input(wrong) if isinstance(wrong, Mismatch) else (wrong.input, None)
    if target is not context.whole and cancels(target, wrong, index, context):
        note = f"{target.name} is wrong by itself, but its error cancels in the whole"
        return Passed(notes=(note,))
    missing = target.run.evaluation.gradients[index] is None and target.run.is_differentiable
    finding = (no_gradient if missing else wrong_gradient)(target, subject.names[index])
    explain = functools.partial(explained, finding, target, context, judged, wrong, index, along_it)
    hold = ConstantInput(target.identity, index)
    fault = Fault(finding, explain, (ConstantOp.of_call(target.call), hold))
    if along_it is None or not is_flat(along_it) or hold in context.holds:
        return Found((fault,))
    # A surrogate is about to be waived, and the waiver would cover the Function's other inputs unseen.
    others = check_call(target, replace(context, holds=context.holds | {hold}))
    faults = others.faults if isinstance(others, Found) else ()
    return Found((fault, *(replace(other, aspect=other.aspect or other.finding.names[-1]) for other in faults)))


def _second_opinion(target: Target, judged: Measurement, rng: np.random.Generator) -> tuple[Measurement, Wrong | None]:
    first = judged.judgement
    if isinstance(first, Mismatch):
        # A narrow dtype can round a kink out of sight, so the same formulas in float64 have the last word.
        is_flat_gap, is_narrow = lies_in_flat_outputs(first), epsilon(judged.subject.dtype) > epsilon(torch.float64)
        oracle = find_oracle(target, judged) if is_flat_gap or (is_narrow and not first.only_here) else None
        second = consult(oracle, judged, rng) if oracle and (is_flat_gap or oracle.is_promoted) else None
        return (
            (_best(target, judged, second), None)
            if isinstance(second, Agreement) and not second.nearby
            else (judged, first)
        )
    if isinstance(first, Agreement) and first.exact and not first.nearby and judged.working == torch.float64:
        return judged, None
    oracle = find_oracle(target, judged)
    second = consult(oracle, judged, rng) if oracle else None
    if isinstance(second, Disagreement):
        return judged, second
    if second is not None:
        judged = (
            _with_oracle(target, judged, second, rng)
            if oracle and oracle.is_promoted
            else _best(target, judged, second)
        )
    if isinstance(first, Agreement) and first.nearby and first.sizes and (second is None or second.nearby):
        return judged, outside_the_slopes(
            VectorFunction(judged.subject), first.sizes, rng, oracle.native if oracle else None
        )
    return judged, None


def _best(target: Target, judged: Measurement, second: Agreement) -> Measurement:
    first = judged.judgement
    if not isinstance(first, Agreement):
        return replace(judged, judgement=replace(second, notes=(_BY_AUTOGRAD.format(target.name),)))
    if second.sensitivity is not None and (
        first.sensitivity is None or judged.floor or second.sensitivity < first.sensitivity
    ):
        return replace(judged, judgement=replace(first, sensitivity=second.sensitivity, by_autograd=True))
    return judged


def _with_oracle(target: Target, judged: Measurement, second: Agreement, rng: np.random.Generator) -> Measurement:
    """The oracle has judged the formula. Code that refuses float64 has yet to show what rounding does to it."""
    if judged.subject.dtype == target.run.subject.dtype and epsilon(judged.subject.dtype) > epsilon(torch.float64):
        judged = replace(judged, gap=find_precision_gap(target.run, upcast_ops, rng, alone=True))
    return _best(target, judged, second)


def _unless_imprecise(target: Target, judged: Measurement, context: Context) -> CheckResult:
    assert target.call is not None and not isinstance(judged.judgement, Mismatch)
    if isinstance(judged.judgement, Unresolved):
        return Inconclusive(judged.judgement.reason)
    result = passed(judged, target)
    if target is not context.whole:
        result = replace(result, notes=())
    if judged.gap is None:
        return result
    return Found(
        (imprecision(target, context, judged, "warning" if _autograd_is_no_better(target, judged) else "error"),),
        result,
    )


def _autograd_is_no_better(target: Target, judged: Measurement) -> bool:
    """Then the loss lies in forward's formula and the dtype, and no backward would avoid it."""
    run, gap = target.run, judged.gap
    if gap is None or find_oracle(target, replace(judged, subject=run.subject)) is None:
        return False
    runs = (subject.evaluate(run.upstream) for subject in (inlined(run.subject, target.identity), gap.wide))
    pairs = (pair for pair in gradient_pairs(run, *runs) if pair.name == gap.difference.name)
    return any(relative_error(pair) > gap.error / OWN_ERROR for pair in pairs)


def imprecision(target: Target, context: Context, judged: Measurement, severity: Severity) -> Fault:
    gap = judged.gap
    assert gap is not None
    finding = replace(imprecise(target, gap), severity=severity)
    hold = (ConstantOp.of_call(target.call),) if target.call else ()

    def explain() -> Finding:
        worded = with_loss(finding, target, loss := find_loss(target.run, gap))
        if loss is None and outputs_part(target.run, gap):
            return already_in_forward(worded, target)
        return (
            try_float32(worded, target, context, loss.op, loss.site)
            if loss and loss.kind in ("overflow", "underflow")
            else worded
        )

    return Fault(finding, explain, hold)


def wrong_calls(targets: Iterable[Target], context: Context) -> Iterator[Fault]:
    """For calls that the runner does not visit. Each Function is checked only until it fails."""
    done = {hold.op for hold in context.holds if isinstance(hold, ConstantOp)}
    for target in targets:
        if target.identity not in done and isinstance(result := check_call(target, context), Found):
            done.add(target.identity)
            yield from result.faults
