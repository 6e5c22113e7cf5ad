"""A Function's forward-mode rule, on each call by itself: an op that has none would drop the tangent of the whole."""

import contextlib
from dataclasses import replace

import numpy as np
import torch

from ..base import source, torch_private
from ..base.precision import HARMLESS, dtype_name, epsilon, narrowest
from ..findings.rules import jvp_not_finite, jvp_raises, wrong_jvp
from ..numeric.tangents import TangentJudge, Unresolved, groups, push_forward
from ..numeric.vector import VectorFunction
from ..subject.observation import Observation, observe
from ..subject.parts import Part
from ..subject.subject import Raised
from ..trace.recorder import Recorder
from ..trace.ruled import defines_jvp
from .gradient.measuring import HARMLESS_FOR_SOLVERS, HARMLESS_ROUNDINGS
from .protocol import CheckResult, Context, Found, Passed, Skipped, Unsure
from .ruled import check_ruled, declines


def has_jvp(context: Context) -> bool:
    return bool(context.whole.seen.trace.ruled.having(defines_jvp))


def jvp(part: Part, context: Context) -> CheckResult:
    if torch_private.in_forward_mode():
        return Skipped("the program is itself in forward mode")
    return check_ruled(context, defines_jvp, _check, "jvp")


def _check(part: Part, context: Context) -> CheckResult:
    assert part.call is not None
    seen, rng = part.seen, context.rng("jvp")
    if not seen.is_differentiable:
        return Skipped("no output of the call is differentiable")
    constant = frozenset(i for i, output in enumerate(seen.forward.outputs) if not output.tracked)
    native = VectorFunction(replace(seen.subject, left_out=constant))
    if not native.movable or not native.live.any():
        return Skipped("the call has no finite elements to differentiate")
    for moved in groups(native):
        try:
            with source.noting_return(part.call.callee.cls.jvp):
                tangent = push_forward(native, native.direction(rng, moved))
        except Raised as raised:
            if declines(raised.error):
                return Skipped(f"it declines this call with {type(raised.error).__name__}")
            return Found.of(jvp_raises(part, [seen.subject.names[i] for i in moved], raised.error))
        if not np.isfinite(tangent).all() and seen.raised is None and seen.is_finite:
            return Found.of(jvp_not_finite(part, native, moved, tangent))
    function, run = _widest(seen, native, rng)
    judge = TangentJudge(rng, run.coarsest, _floor(seen, run), _has_checked_backward(part, context))
    try:
        found = next(filter(None, (judge.find(function, moved) for moved in groups(function))), None)
    except Unresolved:
        return Unsure(
            f"differences in {dtype_name(run.coarsest)} cannot resolve the jvp of {part.name}; "
            "let it compute and return float64, or choose inputs away from kinks"
        )
    return Found.of(wrong_jvp(part, found)) if found else Passed()


def _widest(seen: Observation, native: VectorFunction, rng: np.random.Generator) -> tuple[VectorFunction, Observation]:
    """The call in the widest dtype that both its forward and its jvp accept."""
    for real in (torch.float64, torch.float32):
        if epsilon(real) < epsilon(seen.subject.dtype) and (real != torch.float64 or seen.subject.has_float64):
            with contextlib.suppress(Raised):
                wide = VectorFunction(native.source.widened(real))
                if wide.centre.size == native.centre.size and wide.live[native.live].all():
                    push_forward(wide, wide.direction(rng, wide.movable))
                    return wide, observe(wide.source, rng, Recorder(samples=False))
    return native, seen


def _floor(seen: Observation, run: Observation) -> float:
    """As for backward: what the case's own dtype cannot hold, a solver's tolerance, and the code's own rounding."""
    kept = narrowest([run.coarsest, run.subject.dtype])
    rounding = HARMLESS_ROUNDINGS * epsilon(kept) / 4 if kept != torch.float64 else 0.0
    return max(HARMLESS[seen.coarsest], HARMLESS_FOR_SOLVERS * seen.trace.loops.has_solver, rounding)


def _has_checked_backward(part: Part, context: Context) -> bool:
    return part.seen.raised is None and any(call.callee.identity == part.identity for call in context.whole.seen.calls)
