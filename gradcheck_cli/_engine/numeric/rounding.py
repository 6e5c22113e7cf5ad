"""Why a gradient that is right in float64 is far off in the case's own dtype."""

from typing import Literal, NamedTuple

import numpy as np
import torch

from ..call.repeatable import Evaluation, Raised
from ..call.traced_run import TracedRun, observe
from ..compat import op_names
from ..trace.facts import TensorInfo
from ..trace.recorder import Recorder
from ..util.precision import epsilon, matching
from ..util.source import Site
from ..util.tensors import is_inexact, to_array
from .closeness import gradient_pairs, rms
from .widening import PrecisionGap

LOSS_SCALE = 2.0**12
AMPLIFIED = 16.0  # an op's relative error, beside that of its operands
MENDED = 8  # how many times smaller the error must get, for scaling to have mended it


class Loss(NamedTuple):
    kind: Literal["overflow", "underflow", "cancellation", "gradient underflow"]
    op: str = ""
    site: Site | None = None


def find_loss(run: TracedRun, gap: PrecisionGap) -> Loss | None:
    if overflow := run.trace.overflow:
        return Loss("overflow", overflow.op, overflow.site)
    rng = np.random.default_rng(0)
    ours, exact = (
        observe(s, rng, Recorder(keep_values=True, samples=False), run.upstream) for s in (run.subject, gap.wide)
    )
    if ours.raised or exact.raised:
        return None
    return (
        Loss("gradient underflow")
        if _scaling_mends(run, exact.evaluation, gap)
        else _first_loss(ours.trace, exact.trace)
    )


def _scaling_mends(run: TracedRun, exact: Evaluation, gap: PrecisionGap) -> bool:
    """Tell whether scaling the upstream gradient up removes most of the error."""
    try:
        scaled = run.subject.evaluate([tensor * LOSS_SCALE for tensor in run.upstream])
    except Raised:
        return False
    gradients = [
        None if g is None else g.to(matching(g.dtype, torch.float64)) / LOSS_SCALE
        for g in (g if g is None else g.cpu() for g in scaled.gradients)
    ]
    pairs = gradient_pairs(run, Evaluation(scaled.outputs, gradients), exact)
    return any(
        pair.name == gap.difference.name
        and rms(pair.gaps) < gap.error * pair.scale / MENDED
        and np.isfinite(pair.gaps).all()
        for pair in pairs
    )


def _first_loss(ours: Recorder, exact: Recorder) -> Loss | None:
    """Find the first op that amplifies the error by underflow or by cancellation."""
    errors: dict[TensorInfo, float] = {}
    for op, twin in zip(ours.ops, exact.ops, strict=False):
        value, right = ours.values.get(op.serial), exact.values.get(twin.serial)
        if (op.name, op.site) != (twin.name, twin.site):
            return None
        if value is None or right is None or value.shape != right.shape or not is_inexact(value) or not op.results:
            continue
        narrow, wide = to_array(value), to_array(right)
        errors[op.results[0]] = error = rms(narrow - wide) / (rms(wide) or 1.0)
        inherited = max(epsilon(value.dtype), *(errors.get(fact, 0.0) for fact in op.operands), 0.0)
        if error > AMPLIFIED * inherited and op.results[0].lineage.sources:
            if rms(wide) < torch.finfo(value.dtype).smallest_normal:
                return Loss("underflow", op.label, op.site)
            if op.name in op_names.ADDITIONS:
                return Loss("cancellation", op.label, op.site)
    return None
