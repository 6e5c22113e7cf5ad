"""The whole case against finite differences, and what lies behind a gap that no single call has."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch

from ...call.constraints import input_bit
from ...call.hold import Constant, ConstantInput, ConstantOp, held
from ...call.interference import interventions, late_write, module_hooks, stale_op
from ...call.repeatable import Raised
from ...call.rewrites import uncut
from ...call.targets import Target
from ...call.traced_run import TracedRun
from ...explain.gradient import explained
from ...messages.graph import lost_through, meant_by_library, unattributed, wrong_together
from ...numeric.judging import Measurement
from ...numeric.locate import find_input
from ...numeric.oracle import is_unbroken
from ...numeric.probe import along, probe
from ...numeric.survey import Mismatch, Unresolved
from ...numeric.tolerances import MARGIN
from ...numeric.vector import VectorFunction
from ...numeric.verify import lies_in_flat_outputs
from ...trace.facts import Call, Cut
from ...util.precision import dot, epsilon, norm
from ..protocol import CheckResult, Context, Fault, Found, Inconclusive, Passed, Skipped
from .alone import check_call, imprecision, wrong_calls
from .cancelling import CANCELLING
from .measuring import held_whole, measure_gradient, passed

MAX_CUT_TRIALS = 12
MEANT_SHARE = 1e-3  # of the gradient: a library's cut that loses less is taken to be on purpose

_BY_PARTS = (
    "the whole was too noisy to difference, so each hand-written call was checked by itself; the rest is torch's"
)
_ALL_TORCHS = (
    "finite differences cannot resolve it, but the graph is unbroken and every derivative in it is torch's own"
)
_ROUNDED_AWAY = Unresolved("the change of the output is lost in rounding; use better scaled inputs")
_TOO_SMALL = "the gradient is too small beside the outputs to be measured, and so are the finite differences"
_ZERO = "the gradient is zero at these inputs, and so are the finite differences"


def check_whole(target: Target, context: Context) -> CheckResult:
    if all(ConstantInput(None, i) in context.holds for i in range(len(target.run.subject.inputs))):
        return Passed()
    if context.has_failed and rest_is_torchs(target.run, context.holds):  # only a call can be wrong as well
        faults = tuple(wrong_calls(context.calls.further(), context))
        return Found(faults) if faults else Skipped("a call in it is wrong, and the rest is torch's own")
    judged = measure_gradient(target, held_whole(context), context.rng("gradient"))
    if isinstance(judged.judgement, Mismatch):
        narrow = epsilon(judged.subject.dtype) > epsilon(torch.float32) and not judged.judgement.only_here
        # Rounding can make a function flat where its formula is not.
        if rest_is_torchs(target.run, context.holds) and (
            (narrow and not target.run.calls) or lies_in_flat_outputs(judged.judgement)
        ):
            return _by_parts(target, _ROUNDED_AWAY, context)
        return Found(_blame(target, judged, judged.judgement, context))
    if isinstance(judged.judgement, Unresolved):
        return _by_parts(target, judged.judgement, context)
    result = passed(judged, target)
    if result.sensitivity is None and not context.holds and not judged.judgement.notes:
        is_zero = not any(gradient is not None and gradient.any() for gradient in target.run.evaluation.gradients)
        result = replace(result, notes=(_ZERO if is_zero else _TOO_SMALL,))
    if judged.gap is None or context.holds:
        return result
    # Each Function has answered for its own precision, and torch's ops are as precise as they can be.
    return Found((imprecision(target, context, judged, "error" if target.run.unseen_functions else "warning"),), result)


def _by_parts(target: Target, doubt: Unresolved, context: Context) -> CheckResult:
    """Where the whole is too noisy to measure, it is right if all that torch did not write is right."""
    results = [result for _, result in context.on_calls]
    for alone in context.calls.further():
        if alone.call and ConstantOp.of_call(alone.call) not in context.holds:
            if isinstance(result := check_call(alone, context), Found):
                return result
            results.append(result)
    if any(isinstance(result, Inconclusive) for result in results) or context.calls.unrepeatable:
        return Inconclusive(doubt.reason)
    if not rest_is_torchs(target.run, context.holds):
        return Inconclusive(doubt.reason)
    measured = [result for result in results if isinstance(result, Passed)]
    weakest = max(measured, key=lambda result: result.sensitivity or 0.0, default=Passed())
    return replace(weakest, notes=(_BY_PARTS if results else _ALL_TORCHS,))


def rest_is_torchs(run: TracedRun, holds: Collection[Constant] = ()) -> bool:
    """Whether, apart from the hand-written calls, autograd saw everything and nobody interfered with it."""
    meant = [cut for cut in run.trace.cuts if ConstantOp.of_cut(cut) in holds]
    return is_unbroken(run, meant) and not (stale_op(run) or interventions(run) or module_hooks(run) or late_write(run))


def _blame(target: Target, judged: Measurement, mismatch: Mismatch, context: Context) -> tuple[Fault, ...]:
    cuts = _guilty_cuts(target, mismatch, context)
    if not cuts and (faults := tuple(wrong_calls(context.calls.further(), context))):
        return faults
    index, along_it = find_input(mismatch)
    name, hold = (
        mismatch.function.subject.names[index],
        tuple(map(ConstantOp.of_cut, cuts)) or (ConstantInput(None, index),),
    )
    shown = _enough_to_remove(cuts, mismatch) or cuts or _unheld_cuts(target, mismatch, index)
    if shown:
        partly = bool(along_it.gradient[mismatch.function.spans[index]].any())
        finding = lost_through(shown, target, name, partly=partly)
        if (
            all(cut.cause.in_library for cut in shown)
            and (share := _lost_share(mismatch, index, context)) < MEANT_SHARE
        ):
            return (Fault(meant_by_library(finding, share), hold=hold),)
    elif together := list(context.cache.get(CANCELLING, {}).values()):
        finding = wrong_together(together, name)
    else:
        finding = unattributed(
            target, name, _unchecked(context), missing=target.run.evaluation.gradients[index] is None
        )
    return (
        Fault(
            finding,
            functools.partial(explained, finding, target, context, judged, mismatch, index, along_it, shown),
            hold,
        ),
    )


def _unchecked(context: Context) -> list[Call]:
    doubtful = (target.call for target, result in context.on_calls if target.call and isinstance(result, Inconclusive))
    return list({call.callee.identity: call for call in (*context.calls.unrepeatable, *doubtful)}.values())


def _unheld_cuts(target: Target, mismatch: Mismatch, index: int) -> list[Cut]:
    """Those that cannot be held: a tensor that a Function reads unseen, and a write that autograd was not told of."""
    cuts = [cut for cut in target.run.trace.cuts if not cut.cause.by_design]
    captured = [cut for cut in cuts if cut.cause.function and cut.sources & input_bit(index)]
    copied = [cut for cut in cuts if cut.cause.via == "load_state_dict"]
    return captured[:1] or copied[:1] or _enough_to_remove(cuts, mismatch, least=1)


def _enough_to_remove(cuts: Sequence[Cut], mismatch: Mismatch, least: int = 2) -> list[Cut]:
    """One cut can make another matter, as the detached sum of a softmax does its detached maximum."""
    function, failed = mismatch.function, mismatch.probe
    for cut in cuts[:MAX_CUT_TRIALS] if len(cuts) >= least else ():
        with contextlib.suppress(Raised):
            gradient = function.gradient(failed.upstream, uncut(function.source, [cut]))
            if abs(dot(gradient, failed.direction) - failed.numeric) <= max(MARGIN * failed.bound, failed.gap / 100):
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
    """The cuts that must be held constant for the gap to close. The others lose nothing."""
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

    if not cuts or not closes(cuts):
        return []
    guilty = list(cuts)
    for hold in list(cuts)[::-1][:MAX_CUT_TRIALS]:
        if len(guilty) > 1 and closes(rest := [other for other in guilty if other != hold]):
            guilty = rest
    return [cuts[hold] for hold in guilty]
