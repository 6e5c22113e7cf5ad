"""A Function's forward-mode rule, on each call by itself: an op that has none would drop the tangent of the whole."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..._model.records import Verdict
from ..call.repeatable import Raised
from ..call.targets import Target
from ..call.traced_run import TracedRun, observe
from ..compat import torch_private
from ..messages.transforms import jvp_not_finite, jvp_raises, jvp_unresolved, wrong_jvp
from ..numeric.decision import judge
from ..numeric.judgements import Agreement, Mismatch
from ..numeric.neighbourhood import FEW_POINTS, around_function
from ..numeric.tangents import AlongDirections, WrongTangent, groups, push_forward, transposes_backward
from ..numeric.tolerances import FAR, HARMLESS_FOR_SOLVERS, HARMLESS_ROUNDINGS, tie_distance
from ..numeric.vector import VectorFunction
from ..trace.recorder import Recorder
from ..trace.transforms import defines_jvp
from ..util import source
from ..util.precision import HARMLESS, TOLERANCE, epsilon, narrowest
from .assuming import judge_assuming
from .protocol import CheckResult, Context, Found, Inconclusive, Passed, Skipped
from .transforms import check_rules, declines

GROSS = 1e-2  # a gap to backward that no rounding makes, for a rule that the differences cannot resolve


def has_jvp(context: Context) -> bool:
    return bool(context.whole.run.trace.transforms.having(defines_jvp))


def jvp(target: Target, context: Context) -> CheckResult:
    if torch_private.in_forward_mode():
        return Skipped("the program is itself in forward mode")
    return check_rules(context, defines_jvp, _check, "jvp")


def _check(target: Target, context: Context) -> CheckResult:
    assert target.call is not None
    run, rng = target.run, context.rng("jvp")
    if not run.is_differentiable:
        return Skipped("no output of the call is differentiable")
    native = _differentiable_part(run)
    if not native.movable or not native.live.any():
        return Skipped("the call has no finite elements to differentiate")
    for moved in groups(native):
        try:
            with source.noting_return(target.call.callee.cls.jvp):
                tangent = push_forward(native, native.direction(rng, moved))
        except Raised as raised:
            if declines(raised.error):
                return Skipped(f"it declines this call with {type(raised.error).__name__}")
            return Found.of(jvp_raises(target, [run.subject.names[i] for i in moved], raised.error))
        if not np.isfinite(tangent).all() and run.raised is None and run.is_finite:
            return Found.of(jvp_not_finite(target, native, moved, tangent))
    assumed = judge_assuming(target, context, functools.partial(_judge_rule, context=context))
    if doubt := assumed.doubt():
        return doubt
    if assumed.judged.wrong is not None:
        return Found.of(wrong_jvp(target, assumed.judged.wrong))
    return Passed() if assumed.judged.verdict == "pass" else Inconclusive(jvp_unresolved(target))


class _RuleVerdict(NamedTuple):
    verdict: Verdict
    wrong: WrongTangent | None = None


def _differentiable_part(run: TracedRun) -> VectorFunction:
    constant = frozenset(i for i, output in enumerate(run.forward.outputs) if not output.tracked)
    return VectorFunction(replace(run.subject, left_out=run.subject.left_out | constant))


def _judge_rule(target: Target, context: Context) -> _RuleVerdict:
    """Judge the rule for each group of inputs, until it is wrong for one."""
    rng = context.rng("jvp")
    function, wide = _widest(target.run, _differentiable_part(target.run), rng)
    judge_group = functools.partial(_judge_group, target, context, function, wide, rng)
    verdicts = []
    for moved in groups(function):
        verdicts.append(verdict := judge_group(moved))
        if verdict.wrong is not None:
            return verdict
    return next((verdict for verdict in verdicts if verdict.verdict != "pass"), _RuleVerdict("pass"))


def _judge_group(
    target: Target,
    context: Context,
    function: VectorFunction,
    wide: TracedRun,
    rng: np.random.Generator,
    moved: Sequence[int],
) -> _RuleVerdict:
    """Pass a rule that is the transpose of a checked backward, which covers a surrogate, or that gives the slopes."""
    along, floor = AlongDirections(function, moved, rng), _floor(target.run, wide)
    direction, slack = along.directions[0], max(floor, TOLERANCE[wide.lowest_precision])
    has_backward = _has_checked_backward(target, context)
    if has_backward and transposes_backward(function, direction, slack, rng):
        return _RuleVerdict("pass")
    transformed = along.target(rng)
    judgement = judge(transformed, transformed.run.subject, context.rng, context.budget, floor).judgement
    if isinstance(judgement, Agreement):
        return _RuleVerdict("pass")
    # At a tie the two may take different sides. That excuses nothing where the rule is wrong at this point alone.
    nearby = around_function(function, rng, tie_distance(wide.lowest_precision), FEW_POINTS, direction)
    may_be_a_tie = has_backward and not (isinstance(judgement, Mismatch) and judgement.only_here)
    if may_be_a_tie and nearby.everywhere(lambda point: transposes_backward(point, direction, FAR * slack, rng)):
        return _RuleVerdict("pass")
    if isinstance(judgement, Mismatch):
        return _RuleVerdict("fail", along.worst(judgement))
    gross = max(FAR * slack, GROSS)
    if has_backward and nearby.everywhere(lambda point: not transposes_backward(point, direction, gross, rng)):
        tangent = push_forward(function, direction)
        return _RuleVerdict("fail", WrongTangent(function, moved, tangent, None, function.live))
    return _RuleVerdict("inconclusive")


def _widest(run: TracedRun, native: VectorFunction, rng: np.random.Generator) -> tuple[VectorFunction, TracedRun]:
    """Return the call in the widest dtype that both its forward and its jvp accept."""
    for real in (torch.float64, torch.float32):
        if epsilon(real) < epsilon(run.subject.dtype) and (real != torch.float64 or run.subject.has_float64):
            with contextlib.suppress(Raised):
                wide = VectorFunction(native.source.upcast_inputs(real))
                if wide.centre.size == native.centre.size and wide.live[native.live].all():
                    push_forward(wide, wide.direction(rng, wide.movable))
                    return wide, observe(wide.source, rng, Recorder(samples=False))
    return native, run


def _floor(run: TracedRun, wide: TracedRun) -> float:
    """Return the gap that is no fault: what the dtype cannot hold, a solver's tolerance, or the code's rounding."""
    kept = narrowest([wide.lowest_precision, wide.subject.dtype])
    rounding = HARMLESS_ROUNDINGS * epsilon(kept) / 4 if kept != torch.float64 else 0.0
    solver_gap = HARMLESS_FOR_SOLVERS if run.trace.loops.has_solver else 0.0
    return max(HARMLESS[run.lowest_precision], solver_gap, rounding)


def _has_checked_backward(target: Target, context: Context) -> bool:
    return target.run.raised is None and any(
        call.callee.identity == target.identity for call in context.whole.run.calls
    )
