"""The instructions that Triton's type rules ask for, carried out at once with NumPy."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic

from ....util.precision import Array
from .. import Unsimulated
from . import libdevice
from .memory import Memory
from .values import AS_WRITTEN, FLOATS, SCALARS, Value, conformed, decoded, encoded, make


class AssertFailed(torch.AcceleratorError):
    """A `tl.device_assert` has failed, in a kernel that is launched with debug=True."""


def _quotient(a: Array, b: Array) -> Any:
    """Divide integers, rounding towards zero as C does."""
    return (a - np.fmod(a, b)) // b


def _wrapping(function: Callable[..., Any]) -> Callable[..., Any]:
    """An int1 wraps like any integer, where NumPy's sum of booleans is a logical or."""
    return lambda a, b, **options: a ^ b if getattr(a, "dtype", None) == np.bool_ else function(a, b, **options)


def _unsigned(a: Array) -> Array:
    return a.view(f"u{a.itemsize}")


def _high_product(a: Array, b: Array) -> Any:
    wide = np.uint64 if a.itemsize < 8 else object
    product = np.asarray(_unsigned(a)).astype(wide) * np.asarray(_unsigned(b)).astype(wide)
    return np.asarray(product >> 8 * a.itemsize).astype(np.uint64)


# A value's array has its signedness, so the signed and unsigned forms of an instruction are one function.
_BY_NAMES: dict[str, Callable[..., Any]] = {
    "add fadd": _wrapping(np.add),
    "sub fsub": _wrapping(np.subtract),
    "mul fmul": np.multiply,
    "fdiv precise_divf": np.divide,
    "sdiv udiv": _quotient,
    "frem srem urem": np.fmod,
    "fneg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "lshr": lambda a, b: _unsigned(a) >> _unsigned(b),
    "ashr": lambda a, b: a.view(f"i{a.itemsize}") >> b.view(f"i{b.itemsize}"),
    "minsi minui minimumf": np.minimum,
    "maxsi maxui maximumf": np.maximum,
    "minnumf": np.fmin,
    "maxnumf": np.fmax,
    "icmpSLT icmpULT fcmpOLT": np.less,
    "icmpSLE icmpULE fcmpOLE": np.less_equal,
    "icmpSGT icmpUGT fcmpOGT": np.greater,
    "icmpSGE icmpUGE fcmpOGE": np.greater_equal,
    "icmpEQ fcmpOEQ": np.equal,
    "icmpNE fcmpUNE": np.not_equal,
    "fabs iabs": np.abs,
    "sqrt precise_sqrt": np.sqrt,
    "umulhi": _high_product,
    "select": np.where,
    "join": lambda a, b: np.stack([a, b], -1),
    "cat": lambda a, b: np.concatenate([a, b]),
    "unsplat": lambda a: a.reshape(()),
}
_AS_IN_LIBDEVICE = ("exp", "exp2", "log", "log2", "sin", "cos", "floor", "ceil", "erf", "rsqrt", "fma")
ELEMENTWISE = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
ELEMENTWISE |= {name: libdevice.FUNCTIONS[name] for name in _AS_IN_LIBDEVICE}
_TYPE_NAMES = {"half": "fp16", "float": "fp32", "double": "fp64"}


@dataclass(frozen=True)
class Window:
    """A block of a strided tensor: a tensor descriptor, or before Triton 3.7 a block pointer."""

    base: Value
    shape: Sequence[Value]
    strides: Sequence[Value]
    block: Sequence[int]
    padding: Any = None
    offsets: Sequence[Any] = ()

    def lanes(self, offsets: Sequence[Any], checked: Sequence[int] | None = None) -> tuple[Value, Array]:
        """Return the block's pointers, and which of them lie inside the tensor in the checked dimensions.

        An offset may list its own indices.
        """
        pairs = zip(offsets, self.block, strict=True)
        axes = np.ix_(*((at if at.ndim else at + np.arange(size)).astype(np.int64) for at, size in pairs))
        elements: Any = sum(axis * stride.data for axis, stride in zip(axes, self.strides, strict=True))
        inside = np.ones(elements.shape, bool)
        for dim in range(len(axes)) if checked is None else checked:
            inside &= (axes[dim] >= 0) & (axes[dim] < self.shape[dim].data)
        return make(self.base.data + elements * self.base.kind.step, self.base.kind), inside


def _arrays(values: Sequence[Value]) -> list[Any]:
    return [value.data for value in values]


def _padding(option: Any) -> Any:
    return np.float32("nan" if option is not None and option.name == "PAD_NAN" else 0)


class Builder:
    """Carries out Triton's instructions on NumPy arrays.

    Each method takes values and gives an array, which the caller makes into a value of the type that it has worked out.
    """

    memory: Memory  # of the launch that is running

    def __init__(self) -> None:
        self.options = SimpleNamespace(
            debug=False,
            sanitize_overflow=False,
            arch="sm90",
            backend_name="cuda",
            supported_fp8_dtypes=("fp8e4nv", "fp8e5", "fp8e4b15"),
            deprecated_fp8_dot_operand_dtypes=(),
            default_dot_input_precision="tf32",
            allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
            max_num_imprecise_acc_default=0,
        )
        self.codegen_fns = {"min_dot_size": lambda *types: (1, 1, 1)}  # the compiler enforces the real one

    def __getattr__(self, name: str) -> Any:
        verb, _, noun = name.partition("_")
        method: Callable[..., Any]
        if verb == "create" and noun in ELEMENTWISE:
            method = functools.partial(lambda function, *values: function(*_arrays(values)), ELEMENTWISE[noun])
        elif verb == "get" and noun.endswith("_ty") and (own := _TYPE_NAMES.get(noun[:-3], noun[:-3])) in SCALARS:
            method = functools.partial(SCALARS.__getitem__, own)
        elif verb == "get" and noun in SCALARS:
            method = functools.partial(_constant, SCALARS[noun])
        else:
            raise Unsimulated(f"it lacks Triton's instruction {noun or name}")
        setattr(self, name, method)
        return method

    def get_ptr_ty(self, element: Any, space: int) -> Any:
        return tl.pointer_type(element, space)

    def get_block_ty(self, element: Any, shape: Sequence[int]) -> Any:
        return tl.block_type(element, list(shape))

    def get_null_value(self, type: Any) -> Value:
        return _constant(type, 0)

    def get_all_ones_value(self, type: Any) -> Value:
        return _constant(type, -1)

    def create_get_program_id(self, axis: int) -> Any:
        return np.int32(self.memory.program[axis])

    def create_get_num_programs(self, axis: int) -> Any:
        return np.int32(self.memory.grid[axis])

    def create_make_range(self, type: Any, start: int, stop: int) -> Array:
        return np.arange(start, stop, dtype=np.int32)

    def create_splat(self, type: Any, value: Value) -> Value:
        return make(np.full(type.shape, value.data), value.kind)

    def create_broadcast(self, value: Value, shape: Sequence[int]) -> Array:
        return np.broadcast_to(value.data, tuple(shape))

    def create_expand_dims(self, value: Value, axis: int) -> Array:
        return np.expand_dims(value.data, axis)

    def create_reshape(self, value: Value, shape: Sequence[int], may_reorder: bool) -> Any:
        return value.data.reshape(tuple(shape))

    def create_trans(self, value: Value, order: Sequence[int]) -> Any:
        return value.data.transpose(tuple(order))

    def create_split(self, value: Value) -> tuple[Array, Array]:
        return value.data[..., 0], value.data[..., 1]

    def create_gather(self, value: Value, index: Value, axis: int) -> Array:
        return np.take_along_axis(value.data, index.data, axis)

    def create_histogram(self, value: Value, bins: int, mask: Value | None) -> Array:
        counted = (value.data >= 0) & (value.data < bins) & (True if mask is None else mask.data)
        return np.bincount(value.data[counted], minlength=bins)

    def create_clampf(self, value: Value, low: Value, high: Value, nans: Any) -> Any:
        if nans.name == "NONE":
            return np.fmin(np.fmax(value.data, low.data), high.data)
        return np.clip(value.data, low.data, high.data)

    def create_dot(self, a: Value, b: Value, total: Value, *precision: Any) -> Any:
        wide = np.promote_types(total.data.dtype, np.float32) if total.kind.is_float else total.data.dtype
        return a.data.astype(wide) @ b.data.astype(wide) + total.data

    def create_int_cast(self, value: Value, type: Any, *options: Any) -> Value:
        return Value(value, type)

    create_fp_ext = create_fp_trunc = create_si_to_fp = create_ui_to_fp = create_fp_to_si = create_int_cast
    create_ptr_to_int = create_int_to_ptr = create_int_cast

    def create_fp_to_ui(self, value: Value, type: Any) -> Any:
        return np.fmax(value.data, 0).astype(np.uint64)

    def create_fp_to_fp(self, value: Value, type: Any, rounding: Any) -> Value:
        nearest = Value(value, type)
        if rounding is None or rounding.name != "RTZ" or Value.kinds.is_exact:
            return nearest
        bits = _bits(nearest)
        return Value(_from_bits(bits - (abs(nearest.data) > abs(value.data)).astype(bits.dtype), type.scalar), type)

    def create_bitcast(self, value: Value, type: Any) -> Any:
        if value.kind.step:
            return value
        if value.kind.is_float and Value.kinds.is_exact:
            self.memory.note_narrowing(FLOATS[value.dtype.name])
        return _from_bits(_bits(value), type.scalar)

    def create_addptr(self, pointer: Value, offset: Value) -> Any:
        return pointer.data + offset.data.astype(np.int64) * pointer.kind.step

    def create_extern_elementwise(self, library: str, path: str, symbol: str, values: Sequence[Value], *_: Any) -> Any:
        return np.asarray(libdevice.function_of(symbol)(*_arrays(values)))

    def create_inline_asm(self, *args: Any) -> None:
        raise Unsimulated("the kernel has inline assembly")

    def create_barrier(self) -> None:
        """Do nothing, since the lanes of a program already run in step."""

    def create_assume(self, condition: Value) -> None:
        """Do nothing, since this is a hint for the compiler."""

    def create_assert(self, condition: Value, message: str) -> None:
        if not condition.data.all():
            raise AssertFailed(f"tl.device_assert failed in program {self.memory.program}: {message}")

    def create_print(self, prefix: str, as_hex: bool, values: Sequence[Value], signed: Any) -> None:
        print(f"pid {self.memory.program}{prefix}", *values)

    def create_load(self, pointer: Value, *hints: Any) -> Any:
        return self.memory.load(pointer, None, None)

    def create_masked_load(self, pointer: Value, mask: Value, other: Value | None, *hints: Any) -> Any:
        return self.memory.load(pointer, mask.data, _padding(None) if other is None else other.data)

    def create_store(self, pointer: Value, value: Value, *hints: Any) -> Any:
        return self.create_masked_store(pointer, value, None)

    def create_masked_store(self, pointer: Value, value: Value, mask: Value | None, *hints: Any) -> None:
        self.memory.store(pointer, value.data, None if mask is None else mask.data)

    def create_atomic_rmw(self, operation: Any, pointer: Value, value: Value, mask: Value, *order: Any) -> Any:
        return self.memory.update(pointer, mask.data, _UPDATES[operation.name], value.data)

    def create_atomic_cas(self, pointer: Value, expected: Value, value: Value, *order: Any) -> Any:
        return self.memory.update(pointer, None, _swap_if, expected.data, value.data)

    def create_make_tensor_descriptor(
        self, base: Value, shape: Any, strides: Any, block: Any, is_signed: bool, padding: Any = None
    ) -> Window:
        return Window(base, shape, strides, block, padding)

    def create_descriptor_load(self, window: Window, offsets: Sequence[Value], *hints: Any) -> Any:
        return self.memory.load(*window.lanes(_arrays(offsets)), _padding(window.padding))

    def create_descriptor_store(self, window: Window, value: Value, offsets: Sequence[Value]) -> None:
        pointer, inside = window.lanes(_arrays(offsets))
        self.memory.store(pointer, value.data, inside)

    def create_descriptor_reduce(self, operation: Any, window: Window, value: Value, offsets: Sequence[Value]) -> None:
        self.memory.update(*window.lanes(_arrays(offsets)), _UPDATES[operation.name], value.data)

    def create_descriptor_gather(self, window: Window, rows: Value, column: Value, type: Any) -> Any:
        return self.create_descriptor_load(window, [rows, column])

    def create_descriptor_scatter(self, window: Window, value: Value, rows: Value, column: Value) -> None:
        self.create_descriptor_store(window, value, [rows, column])

    def create_make_block_ptr(self, base: Value, shape: Any, strides: Any, offsets: Any, block: Any, _: Any) -> Window:
        return Window(base, shape, strides, block, offsets=_arrays(offsets))

    def create_advance(self, window: Window, steps: Sequence[Value]) -> Window:
        return replace(window, offsets=[at + step.data for at, step in zip(window.offsets, steps, strict=True)])

    def create_tensor_pointer_load(self, window: Window, checked: Sequence[int], padding: Any, *hints: Any) -> Any:
        return self.memory.load(*window.lanes(window.offsets, checked), _padding(padding))

    def create_tensor_pointer_store(self, window: Window, value: Value, checked: Sequence[int], *hints: Any) -> None:
        pointer, inside = window.lanes(window.offsets, checked)
        self.memory.store(pointer, value.data, inside)


def _swap_if(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


_UPDATES: dict[str, Callable[..., Any]] = {
    **{name.upper(): ELEMENTWISE[name] for name in ("add", "fadd", "and", "or", "xor")},
    "MIN": np.minimum,
    "MAX": np.maximum,
    "UMIN": lambda old, new: np.minimum(_unsigned(old), _unsigned(new)),
    "UMAX": lambda old, new: np.maximum(_unsigned(old), _unsigned(new)),
    "XCHG": lambda old, new: new,
}


def _constant(type: Any, number: float) -> Value:
    return Value(np.array(number), type)


def _bits(value: Value) -> Any:
    kind = AS_WRITTEN.of(value.dtype)
    data = conformed(value.data, kind)
    return encoded(data, value.dtype.name) if kind.rounded else _unsigned(data)


def _from_bits(bits: Array, dtype: Any) -> Any:
    kind = AS_WRITTEN.of(dtype)
    return decoded(bits, dtype.name) if kind.rounded else bits.view(kind.held)


class _AnyTensor(type):
    """The metaclass of a `semantic.tensor` that makes our values, and counts any `tl.tensor` as an instance.

    Triton uses it both to make tensors and to recognise them, and makes a few of its own class too.
    """

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, tl.tensor)

    def __call__(cls, handle: Any, type: Any) -> Any:
        return tl.tensor(handle, type) if handle is None or isinstance(handle, Window) else Value(handle, type)


class Semantic(TritonSemantic):  # type: ignore[misc]
    tensor = _AnyTensor("tensor", (), {})

    def cast(self, input: Any, dst_ty: Any, fp_downcast_rounding: Any = None) -> Any:
        origin, target = input.dtype, dst_ty.scalar
        rounds = origin.name in FLOATS and target.name in FLOATS and not Value.kinds.is_exact
        if rounds and target.fp_mantissa_width < origin.fp_mantissa_width:
            self.builder.memory.note_narrowing(FLOATS[target.name])
        return super().cast(input, dst_ty, fp_downcast_rounding)

    def dot(self, lhs: Any, rhs: Any, acc: Any, *args: Any, **kwargs: Any) -> Any:
        """Multiply matrices, without Triton's check of their dtypes if the case was widened.

        The operands then no longer have the one dtype that the kernel was written for.
        """
        if Value.kinds.is_exact and lhs.kind.is_float and rhs.kind.is_float:
            total = 0.0 if acc is None else acc.data
            return Value(lhs.data @ rhs.data + total, tl.float32 if acc is None else acc.dtype)
        return super().dot(lhs, rhs, acc, *args, **kwargs)


BUILDER = Builder()
SEMANTIC = Semantic(BUILDER)
