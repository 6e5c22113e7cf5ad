"""Backward against the oracles: each hand-written call by itself, and then the whole case."""

from collections.abc import Iterator
from dataclasses import replace

from ...call.hold import up_to_held_calls
from ...call.targets import Target, whole_target
from ...call.traced_run import TracedRun, observe
from ...explain.advice import try_without_cuts
from ...messages.gradient import shows_after_a_step
from ...messages.graph import disconnected
from ...numeric.decision import Budget
from ...numeric.neighbourhood import shifted
from ..protocol import CheckResult, Context, Fault, Found, Inconclusive, Passed
from .alone import check_call, wrong_calls
from .whole import check_whole, rest_is_torchs


def gradient(target: Target, context: Context) -> CheckResult:
    if not target.run.is_differentiable and (finding := disconnected(target)):
        return Found((Fault(finding, lambda: try_without_cuts(finding, target, context, target.run.trace.cuts[-1:])),))
    result = check_call(target, context) if target.call else check_whole(target, context)
    if target is not context.whole or not isinstance(result, Passed):
        return result
    return (
        _before_held_calls(target, context)
        or _once_parameters_move(target, context)
        or replace(result, notes=(*_notes(target.run), *result.notes))
    )


def _before_held_calls(target: Target, context: Context) -> Found | Inconclusive | None:
    subject = None if target.call else up_to_held_calls(target.run.subject, context.holds)
    if subject is None or rest_is_torchs(target.run, context.holds):
        return None
    run = observe(subject, context.rng("first run"))
    if run.raised or not run.evaluation.outputs or not run.is_finite:
        return None
    result = check_whole(before := Target(run), replace(context, whole=before))
    return result if isinstance(result, Found | Inconclusive) else None


def _notes(run: TracedRun) -> Iterator[str]:
    for name in run.forward.kept[:1]:
        yield f"{name} keeps this call's graph; if the next call uses it, detach or reset it between steps"
    if run.subject.frozen or any(cut.cause.by_design for cut in run.trace.cuts):
        yield "what is kept out of the graph by design, such as padding rows and masked weights, was held constant"


def _once_parameters_move(target: Target, context: Context) -> Found | None:
    """Check the calls again with constant parameters moved. A gain of ones hides a wrong backward until a step."""
    subject, rng = target.run.subject, context.rng("initialisation")
    kinds = [slot.kind for slot in subject.slots if slot.differentiable]
    uniform = [
        k == "parameter" and bool((v == v.flatten()[:1]).all()) for k, v in zip(kinds, subject.inputs, strict=True)
    ]
    if not target.run.calls or not any(uniform) or context.budget is Budget.QUICK:
        return None
    moved = subject.with_inputs(
        [shifted(v, rng) if flag else v for v, flag in zip(subject.inputs, uniform, strict=True)]
    )
    if (run := observe(moved, rng)).raised or not run.is_finite:
        return None
    whole = whole_target(run)
    later = context.about(whole)
    faults = tuple(wrong_calls(later.calls.chosen(), later))
    return Found(tuple(_noted(fault) for fault in faults)) if faults else None


def _noted(fault: Fault) -> Fault:
    explain = fault.explain or (lambda: fault.finding)
    return replace(fault, finding=shows_after_a_step(fault.finding), explain=lambda: shows_after_a_step(explain()))
