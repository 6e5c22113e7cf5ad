"""The elements of an input that torch itself gives no derivative, and that therefore do not move."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..trace.facts import UPSTREAM_BIT
from ..trace.recorder import Recorder
from ..util.precision import Array
from ..util.tensors import differing, laid_out_like, to_array
from .repeatable import Raised, RepeatableCall


def input_bit(index: int) -> int:
    return UPSTREAM_BIT << (index + 1)


def constrained(subject: RepeatableCall, trace: Recorder, written: Collection[int]) -> RepeatableCall:
    """Freeze the elements that have no derivative by design. `written` are the parameters that forward wrote to."""
    frozen: dict[int, Array] = {}
    for index, mask in (*_padding(subject, trace), *(_overwritten(subject, written) if written else ())):
        frozen[index] = frozen.get(index, False) | mask
    return replace(subject, frozen=frozen)


def _mask(chosen: Tensor, value: Tensor) -> Array:
    return np.repeat(to_array(chosen) > 0, 2 if value.is_complex() else 1)


def _padding(subject: RepeatableCall, trace: Recorder) -> Iterator[tuple[int, Array]]:
    """Yield each embedding's padding row, which torch gives no gradient although the output holds it."""
    for op, row in trace.padding:
        for index, value in enumerate(subject.inputs):
            if any(f.provenance.name and f.lineage.sources == input_bit(index) for f in op.operands[1:2]):
                rows = torch.zeros(value.shape, dtype=torch.bool, device="cpu")
                rows[row] = True
                yield index, _mask(rows, value)


def _overwritten(subject: RepeatableCall, written: Collection[int]) -> Iterator[tuple[int, Array]]:
    """Yield the elements that a module sets itself, as it masks, clips or renormalises its own weights."""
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
