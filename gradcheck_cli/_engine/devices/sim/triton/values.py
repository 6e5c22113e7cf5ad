"""A kernel's tensors as NumPy arrays. Floats that NumPy lacks are held in float32, and rounded after each op."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton.language as tl

from ....util.precision import Array
from .. import Unsimulated

FLOATS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
# Triton compares dtypes with `is`, so a value has to have the language's own object.
SCALARS = {one.name: one for one in vars(tl).values() if type(one) is tl.dtype}
_NATIVE = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "int1": "bool"}


@dataclass(frozen=True, eq=False)
class ValueKind:
    """A scalar type. There is one object for each, so identity compares them."""

    dtype: Any  # Triton's
    held: np.dtype[Any]
    rounded: Callable[[Array], Array] | None = None
    step: int = 0  # for a pointer, the bytes of its element
    is_float: bool = False


def _to_bfloat16(data: Array) -> Array:
    """Round float32 values to those of bfloat16: to nearest, with ties to even."""
    bits = data.view(np.uint32)
    nearest = (bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) & np.uint32(0xFFFF0000)
    return np.where(data != data, data, nearest.view(np.float32))


def _to_float8(dtype: torch.dtype, data: Array) -> Array:
    """Round values to those of an 8-bit float, saturating as the GPU does."""
    limit = torch.finfo(dtype).max
    return torch.tensor(np.clip(data, -limit, limit), device="cpu").to(dtype).float().numpy()


def decoded(bits: Array, name: str) -> Array:
    """Turn the bits of a float that NumPy lacks into float32 values."""
    if name == "bf16":
        return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return torch.tensor(bits, device="cpu").view(FLOATS[name]).float().numpy()


def encoded(data: Array, name: str) -> Array:
    if name == "bf16":
        return (_to_bfloat16(data.astype(np.float32)).view(np.uint32) >> np.uint32(16)).astype(np.uint16)
    return torch.tensor(data, device="cpu").to(FLOATS[name]).view(torch.uint8).numpy()


class Kinds(dict[str, ValueKind]):
    """The kinds of value, by the name of Triton's dtype. Each is made when it is first asked for."""

    def __init__(self, *, is_exact: bool) -> None:
        self.is_exact = is_exact

    def of(self, dtype: Any) -> ValueKind:
        if (kind := self.get(dtype.name)) is None:
            kind = self[dtype.name] = self._make(SCALARS.get(dtype.name, dtype))
        return kind

    def _make(self, dtype: Any) -> ValueKind:
        if dtype.is_ptr():
            element = dtype.element_ty
            return ValueKind(
                dtype, np.dtype(np.int64), step=8 if element.is_ptr() else -(-element.primitive_bitwidth // 8)
            )
        if not dtype.is_floating():
            return ValueKind(dtype, np.dtype(_NATIVE.get(dtype.name, dtype.name)))
        if dtype.name not in FLOATS:
            raise Unsimulated(f"it has no {dtype.name}")
        if self.is_exact and not dtype.is_fp8():
            return ValueKind(dtype, np.dtype(np.float64), is_float=True)
        if dtype.name in _NATIVE:
            return ValueKind(dtype, np.dtype(_NATIVE[dtype.name]), is_float=True)
        rounded = _to_bfloat16 if dtype.is_bf16() else functools.partial(_to_float8, FLOATS[dtype.name])
        return ValueKind(dtype, np.dtype(np.float32), rounded, is_float=True)


AS_WRITTEN, EXACT = Kinds(is_exact=False), Kinds(is_exact=True)


class Value(tl.tensor):  # type: ignore[misc]
    """A kernel's tensor, held as a NumPy array.

    It is its own IR handle, so the builder sees types. Triton's constructor is skipped: it costs more than an op.
    """

    kinds = AS_WRITTEN  # of the launch that is running
    data: Any  # an array or a NumPy scalar, which is never written to
    kind: ValueKind

    def __init__(self, handle: Any, type: Any) -> None:
        self.kind = kind = Value.kinds.of(type.scalar)
        self.data = conformed(handle.data if isinstance(handle, Value) else handle, kind)

    @property
    def handle(self) -> "Value":
        return self

    @property
    def dtype(self) -> Any:
        return self.kind.dtype

    @property
    def type(self) -> Any:
        return _type(self.kind, self.data.shape)

    @property
    def shape(self) -> Any:
        return _shape(self.data.shape)

    @property
    def numel(self) -> Any:
        return tl.constexpr(self.data.size)

    def __repr__(self) -> str:
        return str(self.data)

    __str__ = __repr__


@functools.cache
def _type(kind: ValueKind, shape: tuple[int, ...]) -> Any:
    return tl.block_type(kind.dtype, list(shape)) if shape else kind.dtype


@functools.cache
def _shape(shape: tuple[int, ...]) -> Any:
    return tl.tuple([tl.constexpr(size) for size in shape])


def conformed(data: Any, kind: ValueKind) -> Any:
    """Convert an array to the dtype in which that kind is held, and round it as the kind would."""
    if data.dtype != kind.held:
        data = data.astype(kind.held)
    return kind.rounded(data) if kind.rounded else data


def make(data: Any, kind: ValueKind) -> Value:
    """Make a value from data that conforms to its kind already."""
    value: Value = object.__new__(Value)
    value.data, value.kind = data, kind
    return value


def to_triton(value: Any) -> Any:
    """Wrap plain Python values as Triton's functions expect what is known at compile time."""
    if isinstance(value, tl.core.base_value):
        return value
    return tl.tuple([*map(to_triton, value)]) if isinstance(value, tuple | list) else tl.constexpr(value)


def from_triton(value: Any) -> Any:
    cls = type(value)
    if cls is Value:
        return value
    if cls is tl.constexpr:
        return from_triton(value.value)
    if cls is tl.tensor and isinstance(value.handle, Value | np.ndarray | np.generic):
        return Value(value.handle, value.type)
    return tuple(map(from_triton, value)) if cls in (tl.tuple, tuple, list) else value
