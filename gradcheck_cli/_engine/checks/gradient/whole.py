"""The whole case against finite differences, and what lies behind a gap that no single call has."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ...call.constraints import input_bit
from ...call.hold import Constant, ConstantInput, ConstantOp, held
from ...call.interference import interventions, late_write, module_hooks, stale_op
from ...call.repeatable import Raised
from ...call.rewrites import uncut
from ...call.targets import Target
from ...call.traced_run import TracedRun
from ...explain.gradient import explained
from ...messages import measurements as words
from ...messages.graph import lost_through, meant_by_library, unattributed, waive_if_meant, wrong_together
from ...messages.measurements import reason_for
from ...numeric.decision import Budget, Measurement, judge
from ...numeric.judgements import Agreement, Mismatch, Obstacle, Unresolved
from ...numeric.locate import find_input
from ...numeric.oracle import is_unbroken
from ...numeric.probe import along, probe
from ...numeric.vector import VectorFunction
from ...numeric.verify import lies_in_flat_outputs
from ...trace.facts import Call, Cut
from ...util.precision import SIXTEEN_BITS, norm
from ..assuming import Assumed, judge_assuming
from ..protocol import CheckResult, Context, Fault, Found, Inconclusive, Passed, Skipped
from .alone import check_call, imprecision, passed, wrong_calls
from .cancelling import held_whole

T = TypeVar("T")

MAX_CUT_TRIALS = 12
MEANT_SHARE = 1e-3  # of the gradient: a library's cut that loses less may well be on purpose, and is only a doubt


def check_whole(target: Target, context: Context) -> CheckResult:
    run = target.run
    if all(ConstantInput(None, i) in context.holds for i in range(len(run.subject.inputs))):
        return Passed()
    if context.has_failed and rest_is_torchs(run, context.holds):  # only a call can be wrong as well
        faults = tuple(wrong_calls(context.calls.further(), context))
        return Found(faults) if faults else Skipped(words.ONLY_A_CALL)
    assumed = judge_assuming(
        target, context, lambda within: judge(within, held_whole(within, context), context.rng, context.budget)
    )
    judgement = assumed.judged.judgement
    if isinstance(judgement, Agreement):
        return _unless_imprecise(assumed, context)
    # What a call needs declared, the whole that it is a part of needs too.
    doubts = (replace(result, functions=(call.name,)) for call, result in _doubts(context.on_calls) if result.assume)
    if doubt := next(doubts, None) or assumed.doubt():
        return doubt
    if isinstance(judgement, Unresolved):
        return _by_parts(target, judgement, context)
    assert isinstance(judgement, Mismatch)
    if _is_rounded_away(run, assumed.judged, judgement, context):
        return _by_parts(target, Unresolved(Obstacle.ROUNDED_AWAY), context)
    return Found(_blame(assumed.target, assumed.judged, judgement, context))


def _doubts(results: Iterable[tuple[Target, CheckResult]]) -> list[tuple[Target, Inconclusive]]:
    return [(target, result) for target, result in results if isinstance(result, Inconclusive)]


def _is_rounded_away(run: TracedRun, measurement: Measurement, mismatch: Mismatch, context: Context) -> bool:
    """Tell whether rounding has made a function of torch's own ops flat where its formula is not."""
    if not rest_is_torchs(run, context.holds):
        return False
    is_narrow = measurement.differences.subject.dtype in SIXTEEN_BITS and not mismatch.only_here
    return (is_narrow and not run.calls) or lies_in_flat_outputs(mismatch)


def _unless_imprecise(assumed: Assumed[Measurement], context: Context) -> CheckResult:
    target, gap = assumed.target, assumed.judged.differences.gap
    result = passed(target, assumed.judged)
    if result.sensitivity is None and not context.holds and not result.notes:
        is_zero = not any(gradient is not None and gradient.any() for gradient in target.run.evaluation.gradients)
        result = replace(result, notes=(words.ZERO if is_zero else words.TOO_SMALL,))
    result = replace(result, notes=(*result.notes, *assumed.notes()))
    if gap is None or context.holds:
        return result
    # Each Function has answered for its own precision, and torch's ops are as precise as they can be.
    return Found((imprecision(target, context, gap, "error" if target.run.unseen_functions else "warning"),), result)


def _by_parts(target: Target, unresolved: Unresolved, context: Context) -> CheckResult:
    """Pass a whole that is too noisy to measure, if all in it that torch did not write is right."""
    if context.budget is Budget.QUICK:
        return Inconclusive(reason_for(unresolved))
    results = list(context.on_calls)
    for alone in context.calls.further():
        if alone.call and ConstantOp.of_call(alone.call) not in context.holds:
            if isinstance(result := check_call(alone, context), Found):
                return result
            results.append((alone, result))
    if not rest_is_torchs(target.run, context.holds):
        return Inconclusive(reason_for(unresolved))
    in_doubt = [*(alone.name for alone, _ in _doubts(results)), *(call.name for call in context.calls.unrepeatable)]
    if in_doubt:
        return Inconclusive(reason_for(unresolved), tuple(dict.fromkeys(in_doubt)))
    measured = [result for _, result in results if isinstance(result, Passed)]
    weakest = max(measured, key=lambda result: result.sensitivity or 0.0, default=Passed())
    return replace(weakest, notes=(words.BY_PARTS if results else words.ALL_TORCHS,))


def rest_is_torchs(run: TracedRun, holds: Collection[Constant] = ()) -> bool:
    """Tell whether, apart from the hand-written calls, autograd saw everything and nobody interfered with it."""
    meant = [cut for cut in run.trace.cuts if ConstantOp.of_cut(cut) in holds]
    return is_unbroken(run, meant) and not (stale_op(run) or interventions(run) or module_hooks(run) or late_write(run))


def _blame(target: Target, measurement: Measurement, mismatch: Mismatch, context: Context) -> tuple[Fault, ...]:
    """Charge a gap to the cuts that explain it, else to a call that is wrong alone, else to the whole."""
    cuts = _guilty_cuts(target, mismatch, context)
    if not cuts and (faults := tuple(wrong_calls(context.calls.further(), context))):
        return faults
    index, along_it = find_input(mismatch)
    name = mismatch.function.subject.names[index]
    hold = tuple(map(ConstantOp.of_cut, cuts)) or (ConstantInput(None, index),)
    shown = _enough_to_remove(cuts, mismatch) or cuts or _unheld_cuts(target, mismatch, index)
    if shown:
        partly = bool(along_it.gradient[mismatch.function.spans[index]].any())
        finding = lost_through(shown, target, name, partly=partly)
        is_a_librarys = all(cut.cause.in_library for cut in shown)
        if is_a_librarys and (share := _lost_share(mismatch, index, context)) < MEANT_SHARE:
            return (Fault(meant_by_library(finding, share), hold=hold, doubt=waive_if_meant(name)),)
    elif together := list(context.memo.cancelling.values()):
        finding = wrong_together(together, name)
    else:
        is_missing = target.run.evaluation.gradients[index] is None
        finding = unattributed(target, name, _unchecked(context), missing=is_missing)
    explain = functools.partial(explained, finding, target, context, measurement, mismatch, index, along_it, shown)
    return (Fault(finding, explain, hold),)


def _unchecked(context: Context) -> list[Call]:
    doubtful = (target.call for target, result in context.on_calls if target.call and isinstance(result, Inconclusive))
    return list({call.callee.identity: call for call in (*context.calls.unrepeatable, *doubtful)}.values())


def _unheld_cuts(target: Target, mismatch: Mismatch, index: int) -> list[Cut]:
    """Find a cut that cannot be held: a tensor that a Function reads unseen, or a write hidden from autograd."""
    cuts = [cut for cut in target.run.trace.cuts if not cut.cause.by_design]
    captured = [cut for cut in cuts if cut.cause.function and cut.sources & input_bit(index)]
    copied = [cut for cut in cuts if cut.cause.via == "load_state_dict"]
    return captured[:1] or copied[:1] or _enough_to_remove(cuts, mismatch, least=1)


def _enough_to_remove(cuts: Sequence[Cut], mismatch: Mismatch, least: int = 2) -> list[Cut]:
    """Find one cut whose removal closes the gap. It can make others matter, as a softmax's detached sum does."""
    function, failed = mismatch.function, mismatch.probe
    if len(cuts) < least:
        return []
    for cut in cuts[:MAX_CUT_TRIALS]:
        with contextlib.suppress(Raised):
            gradient = function.gradient(failed.upstream, uncut(function.source, [cut]))
            if failed.is_met_by(gradient):
                return [cut]
    return []


def _lost_share(mismatch: Mismatch, index: int, context: Context) -> float:
    function, rng = mismatch.function, context.rng("lost share")
    probes = [along(function, function.direction(rng, [index]), mismatch.probe, mismatch.sizes) for _ in range(3)]
    probes = [one for one in probes if np.isfinite(one.bound)] or [mismatch.probe]
    return norm(np.array([one.gap for one in probes])) / (
        norm(np.array([norm(p.gradient * p.direction) for p in probes])) or 1e-300
    )


def _guilty_cuts(target: Target, mismatch: Mismatch, context: Context) -> list[Cut]:
    """Return the cuts that must be held constant for the gap to close. The others lose nothing."""
    known = context.holds | {ConstantOp.of_cut(cut) for cut in target.run.trace.cuts if cut.cause.by_design}
    cuts = {hold: cut for cut in target.run.trace.cuts if (hold := ConstantOp.of_cut(cut)) not in known}

    def closes(holds: Collection[ConstantOp]) -> bool:
        try:
            function, failed = VectorFunction(held(mismatch.function.source, {*known, *holds})), mismatch.probe
            if function.centre.size != failed.upstream.size:
                return False
            return not probe(
                function, failed.direction, failed.upstream, replace(mismatch.sizes), weighted=True
            ).mismatch
        except Raised:
            return False

    return [cuts[hold] for hold in fewest_that_close(list(cuts), closes)]


def fewest_that_close(cuts: list[T], closes: Callable[[Collection[T]], bool]) -> list[T]:
    """Return the cuts that cannot be left out of those which close a gap. None are, if all together do not close it."""
    if not cuts or not closes(cuts):
        return []
    needed = cuts
    for cut in cuts[::-1][:MAX_CUT_TRIALS]:
        if len(needed) > 1 and closes(rest := [other for other in needed if other != cut]):
            needed = rest
    return needed
