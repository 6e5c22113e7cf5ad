"""The same call on other shapes and with other numbers, on which a patch has to hold too."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..call.inventory import Slot
from ..call.repeatable import RepeatableCall
from ..util.tensors import is_dense, is_inexact

MAX_LENGTHS = 4  # that are varied, each by itself
SHRINK = 0.875  # of a copied element, so that it ties with no other and keeps its sign and range


def other_shapes(subject: RepeatableCall) -> Iterator[RepeatableCall]:
    """Yield the call with all axes of one length made longer, for each length, and then with one more axis in front."""
    shapes = [value.shape for slot, value in zip(subject.slots, subject.values, strict=True) if _may_grow(slot, value)]
    for length in list(dict.fromkeys(n for shape in shapes for n in shape if n > 1))[:MAX_LENGTHS]:
        pairs = zip(subject.slots, subject.values, strict=True)
        yield replace(subject, values=tuple(_longer(v, length) if _may_grow(s, v) else v for s, v in pairs), frozen={})
    rank = max(map(len, shapes), default=0)
    pairs = zip(subject.slots, subject.values, strict=True)
    stacked = (torch.stack([v, _copied(v)]) if _may_grow(s, v) and v.dim() == rank else v for s, v in pairs)
    yield replace(subject, values=tuple(stacked), frozen={})


def with_other_numbers(subject: RepeatableCall) -> RepeatableCall | None:
    """Return the call with other values for its plain floats, if it has any."""
    if not any(type(arg) is float for arg in subject.args):
        return None
    return replace(subject, args=tuple(SHRINK**3 * arg if type(arg) is float else arg for arg in subject.args))


def _may_grow(slot: Slot, value: Tensor) -> bool:
    return slot.kind == "argument" and is_dense(value)


def _longer(value: Tensor, length: int) -> Tensor:
    for axis in range(value.dim()):
        if value.shape[axis] == length:
            value = torch.cat([value, _copied(value.narrow(axis, length - 1, 1))], axis)
    return value


def _copied(value: Tensor) -> Tensor:
    return SHRINK * value if is_inexact(value) else value
