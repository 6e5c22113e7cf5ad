"""Backward against the oracles: each hand-written call by itself, and then the whole case."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from ...call.hold import up_to_held_calls
from ...call.repeatable import RepeatableCall
from ...call.targets import Target
from ...call.traced_run import TracedRun, observe
from ...explain.advice import try_without_cuts
from ...messages.graph import disconnected
from ...numeric.decision import Budget
from ...trace.recorder import Recorder
from ...util.precision import SIXTEEN_BITS
from ..protocol import CheckResult, Context, Fault, Found, Inconclusive, Passed
from .alone import check_call, check_unexcused, unless_excused, wrong_calls
from .ordinary import at_an_ordinary_point
from .whole import check_whole, rest_is_torchs


def gradient(target: Target, context: Context) -> CheckResult:
    if not target.run.is_differentiable and (finding := disconnected(target)):
        return Found((Fault(finding, lambda: try_without_cuts(finding, target, context, target.run.trace.cuts[-1:])),))
    if target is not context.whole:
        return check_call(target, context)
    result = unless_excused(_here_and_nearby, target, context)
    if not isinstance(result, Passed):
        return result
    return _before_held_calls(target, context) or replace(result, notes=(*_notes(target.run), *result.notes))


def _here_and_nearby(whole: Target, context: Context) -> CheckResult:
    """Judge the whole at its own point, and at an ordinary one if there is more in it than torch's own ops."""
    result = _here(whole, context)
    is_sound = isinstance(result, Passed) or (isinstance(result, Found) and not _errors(result))
    if not is_sound or (not whole.run.calls and rest_is_torchs(whole.run, context.holds)):
        return result
    return at_an_ordinary_point(whole, context, functools.partial(_faults_at, whole, context)) or result


def _here(target: Target, context: Context) -> CheckResult:
    return check_unexcused(target, context) if target.call else check_whole(target, context)


def _faults_at(whole: Target, context: Context, subject: RepeatableCall) -> list[Fault] | None:
    """Judge the calls and the whole at another point: at a glance, and in full whatever that does not pass."""
    if whole.call and whole.run.lowest_precision not in SIXTEEN_BITS and _agrees_at_a_glance(whole, context, subject):
        return []
    run = observe(subject, context.rng("first run"))
    if run.raised or (whole.run.is_finite and not run.is_finite):
        return None
    run.trace.loops.follows_values = whole.run.trace.loops.follows_values
    moved = replace(whole, run=run) if whole.call else Target(run)
    later = context.about(moved)
    # A glance cannot tell a fault of the size of the move from the rounding of 16 bits.
    quick = later if run.lowest_precision in SIXTEEN_BITS else replace(later, budget=Budget.QUICK)
    calls = [] if whole.call else later.calls.chosen()
    doubtful = (call for call in calls if not isinstance(check_unexcused(call, quick), Passed))
    if faults := _errors(Found(tuple(wrong_calls(doubtful, later)))):
        return faults
    if context.has_failed or isinstance(_here(moved, quick), Passed):
        return []
    return _errors(result) if isinstance(result := _here(moved, later), Found) else []


def _agrees_at_a_glance(call: Target, context: Context, subject: RepeatableCall) -> bool:
    """Leave backward untraced, which for a solver is most of the work. Its trace could only widen the tolerance."""
    run = observe(subject, context.rng("first run"), Recorder(copies=False, in_backward=False))
    if run.raised or not run.is_finite:
        return False
    run.trace.loops.follows_values = call.run.trace.loops.follows_values
    moved = replace(call, run=run)
    return isinstance(_here(moved, replace(context.about(moved), budget=Budget.QUICK)), Passed)


def _errors(found: Found) -> list[Fault]:
    """Return the errors in the formulas. How precise they are is a matter of the values that the user chose."""
    return [one for one in found.faults if one.finding.severity == "error" and one.finding.code != "precision-loss"]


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
