"""The first op at which two traces of one program differ."""

from collections import defaultdict, deque

from torch import Tensor

from ..util.tensors import is_inexact
from .facts import Op
from .recorder import Recorder


def differ(a: Tensor | None, b: Tensor | None, tolerance: float) -> bool:
    if a is None or b is None or not a.numel():
        return False
    if a.shape != b.shape or not (is_inexact(a) and is_inexact(b)):
        return a.shape != b.shape or bool((a != b).any())
    b = b.to(a.dtype)
    scale = float(b.abs().nan_to_num(0, 0, 0).max())
    return not bool(a.isclose(b, rtol=tolerance, atol=tolerance * scale, equal_nan=True).all())


def first_differing_op(ours: Recorder, theirs: Recorder, tolerance: float) -> Op | None:
    """Ops are paired by line and name. One with no counterpart is blamed if the next paired op differs."""
    waiting: dict[object, deque[Op]] = defaultdict(deque)
    for op in theirs.ops:
        waiting[op.site, op.label].append(op)
    unpaired = None
    for op in ours.ops:
        if not (counterparts := waiting[op.site, op.label]):
            unpaired = unpaired or (op if any(fact.lineage.sources for fact in op.results) else None)
        elif differ(ours.values.get(op.serial), theirs.values.get(counterparts.popleft().serial), tolerance):
            return unpaired or op
        elif unpaired and any(operand is result for operand in op.operands for result in unpaired.results):
            unpaired = None
    return unpaired
