"""A Function's forward-mode rule, on each call by itself: an op that has none would drop the tangent of the whole."""

import contextlib
from dataclasses import replace

import numpy as np
import torch

from ..call.repeatable import Raised
from ..call.targets import Target
from ..call.traced_run import TracedRun, observe
from ..compat import torch_private
from ..messages.transforms import jvp_not_finite, jvp_raises, wrong_jvp
from ..numeric.tangents import TangentJudge, UnresolvedTangent, groups, push_forward
from ..numeric.vector import VectorFunction
from ..trace.recorder import Recorder
from ..trace.transforms import defines_jvp
from ..util import source
from ..util.precision import HARMLESS, dtype_name, epsilon, narrowest
from .gradient.measuring import HARMLESS_FOR_SOLVERS, HARMLESS_ROUNDINGS
from .protocol import CheckResult, Context, Found, Inconclusive, Passed, Skipped
from .transforms import check_ruled, declines


def has_jvp(context: Context) -> bool:
    return bool(context.whole.run.trace.ruled.having(defines_jvp))


def jvp(target: Target, context: Context) -> CheckResult:
    if torch_private.in_forward_mode():
        return Skipped("the program is itself in forward mode")
    return check_ruled(context, defines_jvp, _check, "jvp")


def _check(target: Target, context: Context) -> CheckResult:
    assert target.call is not None
    run, rng = target.run, context.rng("jvp")
    if not run.is_differentiable:
        return Skipped("no output of the call is differentiable")
    constant = frozenset(i for i, output in enumerate(run.forward.outputs) if not output.tracked)
    native = VectorFunction(replace(run.subject, left_out=constant))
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
    function, evaluated = _widest(run, native, rng)
    judge = TangentJudge(
        rng, evaluated.lowest_precision, _floor(run, evaluated), _has_checked_backward(target, context)
    )
    try:
        found = next(filter(None, (judge.find(function, moved) for moved in groups(function))), None)
    except UnresolvedTangent:
        return Inconclusive(
            f"differences in {dtype_name(evaluated.lowest_precision)} cannot resolve the jvp of {target.name}; "
            "let it compute and return float64, or choose inputs away from kinks"
        )
    return Found.of(wrong_jvp(target, found)) if found else Passed()


def _widest(run: TracedRun, native: VectorFunction, rng: np.random.Generator) -> tuple[VectorFunction, TracedRun]:
    """The call in the widest dtype that both its forward and its jvp accept."""
    for real in (torch.float64, torch.float32):
        if epsilon(real) < epsilon(run.subject.dtype) and (real != torch.float64 or run.subject.has_float64):
            with contextlib.suppress(Raised):
                wide = VectorFunction(native.source.upcast_inputs(real))
                if wide.centre.size == native.centre.size and wide.live[native.live].all():
                    push_forward(wide, wide.direction(rng, wide.movable))
                    return wide, observe(wide.source, rng, Recorder(samples=False))
    return native, run


def _floor(run: TracedRun, evaluated: TracedRun) -> float:
    """As for backward: what the case's own dtype cannot hold, a solver's tolerance, and the code's own rounding."""
    kept = narrowest([evaluated.lowest_precision, evaluated.subject.dtype])
    rounding = HARMLESS_ROUNDINGS * epsilon(kept) / 4 if kept != torch.float64 else 0.0
    return max(HARMLESS[run.lowest_precision], HARMLESS_FOR_SOLVERS * run.trace.loops.has_solver, rounding)


def _has_checked_backward(target: Target, context: Context) -> bool:
    return target.run.raised is None and any(
        call.callee.identity == target.identity for call in context.whole.run.calls
    )
