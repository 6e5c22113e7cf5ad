"""The first op at which two traces of one program differ."""

from collections import defaultdict, deque

from torch import Tensor

from ..trace.facts import Op
from ..trace.recorder import Recorder
from .closeness import tensors_differ


def _differ(ours: Tensor | None, theirs: Tensor | None, tolerance: float) -> bool:
    return ours is not None and theirs is not None and ours.numel() > 0 and tensors_differ(ours, theirs, tolerance)


def first_differing_op(ours: Recorder, theirs: Recorder, tolerance: float) -> Op | None:
    """Return the first op whose result differs between two traces.

    Ops are paired by line and name. One with no counterpart is blamed if the next paired op differs.
    """
    waiting: dict[object, deque[Op]] = defaultdict(deque)
    for op in theirs.ops:
        waiting[op.site, op.label].append(op)
    unpaired = None
    for op in ours.ops:
        if not (counterparts := waiting[op.site, op.label]):
            unpaired = unpaired or (op if any(fact.lineage.sources for fact in op.results) else None)
        elif _differ(ours.values.get(op.serial), theirs.values.get(counterparts.popleft().serial), tolerance):
            return unpaired or op
        elif unpaired and any(operand is result for operand in op.operands for result in unpaired.results):
            unpaired = None
    return unpaired
