"""Trying a fix before offering it. Each function returns the finding, with a verified hint if the fix holds.

Beside the edits of `repair`, the remedies are: autograd's own derivative of forward, removing a cut, a contiguous
upstream gradient, forward's autocast, the math kernel for attention, clamping an operand, replacing a divisor's zeros,
one op in float32, and leaving out tensor hooks. A guard against NaN that changes outputs which were fine is refused.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..._model.records import Finding
from ..call.remedies import in_float32, with_operand_guarded
from ..call.repeatable import Evaluation, Raised
from ..call.rewrites import REMOVABLE, inlined, uncut
from ..call.targets import Target
from ..call.traced_run import TracedRun
from ..compat import op_names
from ..messages.cuts import BY_ENTRY_POINT, after_removing
from ..messages.nonfinite import after_guarding, clamp_suits, unguardable
from ..messages.precision import after_float32, already_in_forward, with_loss
from ..messages.trials import deletable, without_waiver
from ..numeric.closeness import output_pairs, same_shapes
from ..numeric.rounding import find_loss
from ..numeric.widening import PrecisionGap, outputs_part
from ..trace.facts import FUNCTION, Call, Cut, NonFiniteOrigin
from ..util.precision import SIXTEEN_BITS, loose_tolerance
from ..util.source import Site
from .protocol import Remedy, Trials

ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", *op_names.STRAIGHT_THROUGH}
CLAMPS = {"clamp", "clamp_min", "clamp_max", "clip", "hardtanh"}
_COPIES = {"clone", "contiguous", "view", "view_as", "expand_as", "detach", "data"}
LEAST_OPERAND = 1e-12  # what a guarded operand is clamped to
LEAST_FLOAT16_OPERAND = 1e-4  # just above the smallest normal float16, 6.1e-5


def forward_ops(run: TracedRun, call: Call) -> set[str] | None:
    """Return the names of the ops that a Function's forward applies to its inputs.

    None for a custom op, whose body the trace does not see.
    """

    def is_its(other: Call | None) -> bool:
        return other is not None and other.callee.identity == call.callee.identity

    if not any(op.name == FUNCTION and is_its(op.call) for op in run.trace.ops):
        return None
    inside = (op for op in run.trace.ops if op.in_function and is_its(op.phase.owner))
    return {op.name.removesuffix("_") for op in inside if any(fact.lineage.sources for fact in op.results)}


def try_autograd(finding: Finding, target: Target, context: Trials, call: Call) -> Finding:
    """Try autograd's own derivative, if the backward is missing or forward is just one of torch's ops."""
    ops = forward_ops(target.run, call)
    is_plain = ops is not None and len(ops - _COPIES) <= 1 and not any(map(op_names.is_custom_op, ops))
    has_a_mend = finding.code == "wrong-gradient" and without_waiver(finding, call.names)
    if finding.code != "backward-missing" and (has_a_mend or not is_plain):
        return finding
    # Such a Function is there for the sake of its backward. Without it the check passes, and the model stops learning.
    if ops is not None and (ops & ROUNDINGS or ops <= _COPIES or (target.run.raised and ops <= _COPIES | CLAMPS)):
        return finding
    for mended in (False, True):
        trial = context.trial(target, finding, functools.partial(inlined, identity=call.callee.identity, mended=mended))
        if trial.passes:
            return deletable(finding, trial, call, mended=mended)
    return finding


def try_without_cuts(finding: Finding, target: Target, context: Trials, cuts: Sequence[Cut]) -> Finding:
    if not cuts or finding.code != "graph-cut":
        return finding
    if not all(
        cut.op in REMOVABLE or (cut.cause.no_grad and cut.cause.switch and not cut.cause.via.endswith("state_dict"))
        for cut in cuts
    ):
        return finding
    if any(cut.usage.escape in op_names.TO_NUMPY or cut.cause.via in BY_ENTRY_POINT for cut in cuts):
        return finding  # the hint is not about removing it
    return after_removing(finding, context.trial(target, finding, lambda subject: uncut(subject, cuts)))


def try_float32(finding: Finding, target: Target, context: Trials, label: str, site: Site | None) -> Finding:
    if target.run.lowest_precision not in SIXTEEN_BITS:
        return finding
    return after_float32(
        finding, label, context.trial(target, finding, lambda subject: in_float32(subject, label, site))
    )


def try_for_nan(
    finding: Finding, target: Target, context: Trials, origin: NonFiniteOrigin, *, in_output: bool
) -> Finding:
    """Try to guard the operand of the op that made a NaN or an Inf, or else to run that op in float32."""
    if origin.operand is None or origin.kind not in ("computed", "backward"):
        return finding
    if not clamp_suits(origin, in_output=in_output):
        return try_float32(finding, target, context, origin.op, origin.site) if origin.value != "NaN" else finding
    least = LEAST_FLOAT16_OPERAND if origin.operand.dtype == torch.float16 else LEAST_OPERAND
    bounds: list[float | None] = [least]
    if origin.op in op_names.DIVISIONS:
        bounds.insert(0, None)  # first replace only its zeros: a clamp makes a negative divisor a tiny positive one
    tried = []
    for bound in bounds:
        remedy = functools.partial(with_operand_guarded, label=origin.op, site=origin.site, least=bound)
        if _is_harmless(target.run, remedy, least):
            tried.append(trial := context.trial(target, finding, remedy))
            if trial.passes:
                return after_guarding(finding, origin, bound, trial)
    return finding if any(trial.helps for trial in tried) else unguardable(finding, origin, harmful=not tried)


def _is_harmless(run: TracedRun, remedy: Remedy, least: float) -> bool:
    try:
        return keeps_outputs(run, remedy(run.subject).evaluate(), least)
    except Raised:
        return False


def keeps_outputs(run: TracedRun, changed: Evaluation, least: float = 0.0) -> bool:
    """Tell whether the finite outputs are as they were, but for the root of a zero that was clamped to `least`."""
    return same_shapes(changed, run.evaluation) and not any(
        replace(pair, ours=np.where(np.isfinite(pair.theirs), pair.ours, pair.theirs)).difference(
            loose_tolerance(run.lowest_precision), 2 * math.sqrt(least)
        )
        for pair in output_pairs(run, changed, run.evaluation)
    )


def explain_precision(finding: Finding, target: Target, context: Trials, gap: PrecisionGap) -> Finding:
    """Find the op at which a narrow dtype loses the gradient, and try it in float32."""
    worded = with_loss(finding, target, loss := find_loss(target.run, gap))
    if loss is None and outputs_part(target.run, gap):
        return already_in_forward(worded, target)
    if loss and loss.kind in ("overflow", "underflow"):
        return try_float32(worded, target, context, loss.op, loss.site)
    return worded
