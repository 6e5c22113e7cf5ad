"""Reductions and scans. The combining function is applied to whole blocks, in a tree as on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from .builder import SEMANTIC
from .values import Value, make

Combine = Callable[..., Any]


class Divergent(Exception):
    """An `if` was given a block, whose elements might go different ways."""


def _tuple(values: Any) -> tuple[Value, ...]:
    return values if isinstance(values, tuple) else (values,)


def _each(values: Sequence[Value], change: Callable[[Any], Any]) -> list[Value]:
    return [make(change(value.data), value.kind) for value in values]


def elementwise(function: Combine, values: Sequence[Value]) -> list[Value]:
    """Apply a function that is written for scalars to whole blocks, or element by element if it branches."""
    shape = np.broadcast_shapes(*(value.data.shape for value in values))
    values = _each(values, lambda data: np.broadcast_to(data, shape))
    try:
        return _each([*map(SEMANTIC.to_tensor, _tuple(function(*values)))], lambda data: np.broadcast_to(data, shape))
    except Divergent:
        rows = [_tuple(function(*(make(v.data[at], v.kind) for v in values))) for at in np.ndindex(shape)]
    columns = [[*map(SEMANTIC.to_tensor, column)] for column in zip(*rows, strict=True)]
    return [Value(np.reshape([value.data for value in column], shape), column[0].dtype) for column in columns]


def _ufunc(combine: Any, values: Sequence[Value]) -> Any:
    """Return NumPy's function for one of Triton's usual combinations, if the dtype needs no rounding between steps."""
    if len(values) > 1 or values[0].kind.rounded or values[0].data.itemsize < 4:
        return None
    standard = tl.standard
    known = (standard._sum_combine, np.add), (standard._elementwise_max, np.fmax), (standard._elementwise_min, np.fmin)
    return next((ufunc for function, ufunc in known if function is combine), None)


def reduce(given: Any, axis: int | None, combine: Any, function: Combine, keep_dims: bool) -> Any:
    """Carry out `tl.reduce`. `function` is the interpreter's form of `combine`."""
    values: Sequence[Value] = _tuple(given)
    if ufunc := _ufunc(combine, values):
        values = _each(values, lambda data: ufunc.reduce(data, axis, data.dtype, keepdims=bool(keep_dims)))
    else:
        rank = values[0].data.ndim
        values = _each(values, lambda data: data.reshape(-1) if axis is None else np.moveaxis(data, axis, 0))
        while len(values[0].data) > 1:
            values = elementwise(function, [*_each(values, lambda d: d[::2]), *_each(values, lambda d: d[1::2])])
        kept = (tuple(range(rank)) if axis is None else axis) if keep_dims else ()
        values = _each(values, lambda data: np.expand_dims(data[0], kept))
    return tuple(values) if isinstance(given, tuple) else values[0]


def scan(given: Any, axis: int, combine: Any, function: Combine, reverse: bool) -> Any:
    order = slice(None, None, -1 if reverse else 1)
    values = _each(_tuple(given), lambda data: np.moveaxis(data, axis, 0)[order])
    if ufunc := _ufunc(combine, values):
        values = _each(values, lambda data: ufunc.accumulate(data, 0, data.dtype))
    else:
        for level in range(len(values[0].data).bit_length() - 1):
            shift = 1 << level
            earlier = [make(np.roll(value.data, shift, 0), value.kind) for value in values]
            pairs = zip(values, elementwise(function, [*earlier, *values]), strict=True)
            values = [make(np.concatenate([old.data[:shift], new.data[shift:]]), new.kind) for old, new in pairs]
    values = _each(values, lambda data: np.moveaxis(data[order], 0, axis))
    return tuple(values) if isinstance(given, tuple) else values[0]
