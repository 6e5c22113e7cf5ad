"""The directions in which an input may move, where not all of them mean something."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..compat import op_names, torch_private
from ..trace.facts import UPSTREAM_BIT
from ..trace.flow import sources_of
from ..trace.graph import BackwardPass
from ..trace.recorder import Recorder
from ..util.precision import Array
from ..util.tensors import differing, is_inexact, laid_out_like, to_array
from .repeatable import Raised, RepeatableCall


def input_bit(index: int) -> int:
    return UPSTREAM_BIT << (index + 1)


def constrained(
    subject: RepeatableCall, trace: Recorder, graph: BackwardPass | None, written: Collection[int]
) -> RepeatableCall:
    """`written` are the inputs, all of them parameters, that the forward pass wrote to."""
    reaching = sources_of(op.operands[0] for op in trace.ops if op.name in op_names.SYMMETRIC and op.operands)
    nodes = map(torch_private.builtin_name, graph.notes if graph else ())
    if not reaching and any(name.startswith(op_names.SYMMETRIC_NODES) for name in nodes):
        reaching = -1  # the op is in TorchScript or C++, where the trace cannot tell which inputs reach it
    # Symmetrising an input that reaches no such op would hide a transposed gradient.
    symmetric = {i for i, value in enumerate(subject.inputs) if reaching & input_bit(i) and is_symmetric(value)}
    frozen = dict(_padding(subject, trace)) | (dict(_overwritten(subject, written)) if written else {})
    return replace(subject, symmetric=frozenset(symmetric), frozen=frozen)


def is_symmetric(value: Tensor) -> bool:
    if value.dim() < 2 or not value.shape[-1] == value.shape[-2] > 1 or not is_inexact(value) or not value.numel():
        return False
    return bool((value - value.mH).abs().max() <= 1e-5 * value.abs().max())


def _mask(chosen: Tensor, value: Tensor) -> Array:
    return np.repeat(to_array(chosen) > 0, 2 if value.is_complex() else 1)


def _padding(subject: RepeatableCall, trace: Recorder) -> Iterator[tuple[int, Array]]:
    """torch gives an embedding's padding row no gradient, although the output holds it."""
    for op, row in trace.padding:
        for index, value in enumerate(subject.inputs):
            if any(f.provenance.name and f.lineage.sources == input_bit(index) for f in op.operands[1:2]):
                rows = torch.zeros(value.shape, dtype=torch.bool, device="cpu")
                rows[row] = True
                yield index, _mask(rows, value)


def _overwritten(subject: RepeatableCall, written: Collection[int]) -> Iterator[tuple[int, Array]]:
    """A module that masks, clips or renormalises its own weights has no derivative for the elements that it sets."""
    # Shifted a little, since a masked weight is most likely zero already.
    shifted = [laid_out_like(v, v * 1.02 + 1e-3) if i in written else v for i, v in enumerate(subject.inputs)]
    with subject.with_inputs(shifted).entered() as invocation:
        try:
            invocation.forward()
        except Raised:
            return
        for index, (before, after) in enumerate(zip(shifted, invocation.leaves, strict=True)):
            if (
                index in written
                and before.shape == after.shape
                and (changed := differing(before, after.detach())).any()
            ):
                yield index, _mask(changed, before)
