"""One hand-written call by itself."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...._model.records import Severity
from ...call.assumptions import Basis, restricted, unassuming
from ...call.hold import ConstantInput, ConstantOp, held
from ...call.layouts import relaid
from ...call.rewrites import inlined
from ...call.targets import Target
from ...explain.advice import explain_precision
from ...explain.gradient import explained
from ...messages.assumptions import declarations_for
from ...messages.gradient import no_gradient, wrong_gradient
from ...messages.measurements import note_for, reason_for
from ...messages.precision import imprecise
from ...numeric.closeness import gradient_pairs
from ...numeric.decision import Measurement, Wrong, judge, stated_sensitivity
from ...numeric.judgements import Agreement, Mismatch, Unresolved
from ...numeric.locate import find_input
from ...numeric.oracle import find_oracle
from ...numeric.probe import is_flat
from ...numeric.tolerances import OWN_ERROR
from ...numeric.widening import PrecisionGap, relative_error
from ...util.pages import contiguous_copy
from ...util.precision import dtype_name
from ..assuming import Assumed, judge_assuming
from ..protocol import Check, CheckResult, Context, Fault, Found, Inconclusive, Passed, Proviso
from .cancelling import wrong_input


def check_call(target: Target, context: Context) -> CheckResult:
    """Judge a call's backward, leaving out each input whose error the program around it shows to be harmless."""
    return unless_excused(check_unexcused, target, context)


def unless_excused(check: Check, target: Target, context: Context) -> CheckResult:
    """Run a check of a call's gradient again without each wrong input that `context.excuse` has a note for."""
    notes: list[str] = []
    while isinstance(result := check(target, context), Found) and (wrong := result.faults[0].wrong_input):
        hold = ConstantInput(target.identity, wrong.index)
        if hold in context.holds or (note := context.excuse(target, result.faults[0], context)) is None:
            break
        notes.append(note)
        context = replace(context, holds=context.holds | {hold})
    return replace(result, notes=(*result.notes, *filter(None, notes))) if isinstance(result, Passed) else result


def check_unexcused(target: Target, context: Context) -> CheckResult:
    if all(ConstantInput(target.identity, i) in context.holds for i in range(len(target.run.subject.inputs))):
        return Passed()
    is_relaid = context.has_drawn(target, "layout-dependent")

    def measure(within: Target) -> Measurement:
        subject = held(within.run.subject, context.holds, target.identity)
        return judge(within, relaid(subject, contiguous_copy) if is_relaid else subject, context.rng, context.budget)

    assumed = judge_assuming(target, context, measure)
    measurement, judgement = assumed.judged, assumed.judged.judgement
    if doubt := assumed.doubt():
        return doubt
    if isinstance(judgement, Unresolved):
        return Inconclusive(reason_for(judgement))
    if not isinstance(judgement, Agreement):
        return _with_other_inputs(target, context, *_fault(assumed.target, context, measurement, judgement))
    result = passed(assumed.target, measurement)
    notes = (*(result.notes if target is context.whole and context.source == "case" else ()), *assumed.notes())
    result = replace(
        result, notes=notes, has_assumed=bool(assumed.relied_on), proviso=_proviso(target, context, assumed)
    )
    if measurement.differences.gap is None:
        return result
    severity: Severity = "warning" if _autograd_is_no_better(assumed.target, measurement) else "error"
    return Found((imprecision(assumed.target, context, measurement.differences.gap, severity),), result)


def passed(target: Target, measurement: Measurement) -> Passed:
    assert isinstance(measurement.judgement, Agreement)
    dtype, notes = dtype_name(measurement.differences.subject.dtype), map(note_for, measurement.judgement.caveats)
    return Passed(dtype, stated_sensitivity(target, measurement), tuple(notes))


def _fault(target: Target, context: Context, measurement: Measurement, wrong: Wrong) -> tuple[Fault, bool]:
    """Return the fault, and whether forward is flat in the wrong input."""
    assert target.call is not None
    run = target.run
    index, along_it = find_input(wrong) if isinstance(wrong, Mismatch) else (wrong.input, None)
    is_missing = run.evaluation.gradients[index] is None and run.is_differentiable
    finding = (no_gradient if is_missing else wrong_gradient)(target, run.subject.names[index])
    explain = functools.partial(explained, finding, target, context, measurement, wrong, index, along_it)
    holds = ConstantOp.of_call(target.call), ConstantInput(target.identity, index)
    fault = Fault(finding, explain, holds, wrong_input=wrong_input(target, wrong, index))
    return fault, along_it is not None and is_flat(along_it)


def _with_other_inputs(target: Target, context: Context, fault: Fault, is_surrogate: bool) -> Found:
    """Check the other inputs of a surrogate too. It is about to be waived, and the waiver would cover them unseen."""
    hold = fault.hold[-1]
    if not is_surrogate or hold in context.holds:
        return Found((fault,))
    others = check_call(target, replace(context, holds=context.holds | {hold}))
    faults = others.faults if isinstance(others, Found) else ()
    return Found((fault, *(replace(other, aspect=other.aspect or other.finding.names[-1]) for other in faults)))


def _proviso(target: Target, context: Context, assumed: Assumed[Measurement]) -> Proviso | None:
    """Return the fault that a pass left out for unused outputs, which a running program may yet come to use."""
    unused = [one for one in assumed.relied_on if one.kind == "unused"]
    if not unused or context.source == "case":
        return None
    wrong = assumed.unassumed.judgement
    if len(unused) < len(assumed.relied_on):  # one of the other assumptions may have been all that it needed
        others = [one for one in assumed.relied_on if one.kind != "unused"]
        within = restricted(unassuming(target), others, context.rng("assumptions")) or unassuming(target)
        wrong = judge(within, held(within.run.subject, context.holds, target.identity), context.rng).judgement
    if isinstance(wrong, Agreement | Unresolved):
        return None
    fault, _ = _fault(unassuming(target), context, assumed.unassumed, wrong)
    outputs = tuple(one.index for one in unused if one.index is not None)
    return Proviso(outputs, declarations_for(target, unused), all(one.basis is Basis.DECLARED for one in unused), fault)


def _autograd_is_no_better(target: Target, measurement: Measurement) -> bool:
    """Tell whether the imprecision lies in forward's formula and the dtype, so that no backward would avoid it."""
    run, gap = target.run, measurement.differences.gap
    as_given = replace(measurement.differences, subject=run.subject)
    if gap is None or find_oracle(target, as_given, measurement.solver_gap) is None:
        return False
    runs = (subject.evaluate(run.upstream) for subject in (inlined(run.subject, target.identity), gap.wide))
    pairs = (pair for pair in gradient_pairs(run, *runs) if pair.name == gap.difference.name)
    return any(relative_error(pair) > gap.error / OWN_ERROR for pair in pairs)


def imprecision(target: Target, context: Context, gap: PrecisionGap, severity: Severity) -> Fault:
    finding = replace(imprecise(target, gap), severity=severity)
    hold = (ConstantOp.of_call(target.call),) if target.call else ()
    return Fault(finding, functools.partial(explain_precision, finding, target, context, gap), hold)


def wrong_calls(targets: Iterable[Target], context: Context) -> Iterator[Fault]:
    """Yield the faults of calls that the runner does not visit. Each Function is checked only until it fails."""
    done = {hold.op for hold in context.holds if isinstance(hold, ConstantOp)}
    for target in targets:
        if target.identity not in done and isinstance(result := check_call(target, context), Found):
            done.add(target.identity)
            yield from result.faults
