"""What a rewritten kernel calls: each construct of the language, as Triton's compiler understands it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice as stubs
from triton.language.extra.cuda import libdevice

from ....util.signatures import signature_of
from .. import Unsimulated
from . import reductions
from .builder import BUILDER, SEMANTIC
from .operators import OPERATORS
from .rewrite import rewritten
from .values import Value, conformed, from_triton, make, to_triton

MAX_TURNS = 20_000  # of one program's while loops

Function = Callable[..., Any]


class NoAllocator(Exception):
    """A launch needs scratch memory. The error holds the allocator that refuses to give any."""


def _truth(value: Any) -> bool:
    if type(value) is not Value:
        return bool(value)
    if value.data.size > 1:
        raise reductions.Divergent
    return bool(value.data)


def _goes_on(value: Any) -> bool:
    BUILDER.memory.turns += 1
    if BUILDER.memory.turns > MAX_TURNS:
        raise Unsimulated("a while loop does not end; programs run in turn, so none can wait for a later one")
    return _truth(value)


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Evaluate `and` or `or` as Triton does, where only an operand known at compile time cuts it short."""
    varying = []
    for operand in operands:
        if type(value := operand()) is Value:
            varying.append(value)
        elif bool(value) != is_and:
            return value
    return functools.reduce(SEMANTIC.logical_and if is_and else SEMANTIC.logical_or, varying or [value])


def _assigned(value: Any, annotation: Any = None) -> Any:
    """Convert a value as an assignment does: a number becomes a tensor unless it is declared to be constant."""
    if type(value) is Value or annotation is tl.constexpr:
        return value
    if type(value) is tuple:
        return tuple(map(_assigned, value, annotation if type(annotation) is tuple else [None] * len(value)))
    return SEMANTIC.to_tensor(value) if isinstance(value, int | float) else value


def _attribute(owner: Any, name: str) -> Any:
    if type(owner) is Value:
        if name == "T":
            return make(owner.data.T, owner.kind)
        if name == "shape":
            return owner.data.shape
        if name in _MEMBERS:
            return MethodType(_MEMBERS[name], owner)
    elif name == "value" and not hasattr(owner, name):  # of a constexpr
        return owner
    elif name == "type" and not hasattr(owner, name):
        return to_triton(owner).type
    found = getattr(owner, name)
    if isinstance(found, triton.JITFunction) and isinstance(owner, tl.core.base_value):
        return MethodType(found, owner)
    return from_triton(found)


def _item(owner: Any, key: Any) -> Any:
    if type(owner) is not Value:
        return from_triton(owner[key])
    try:
        return make(owner.data[key], owner.kind)
    except IndexError:  # Triton allows more colons than there are axes
        return from_triton(tl.tensor.__getitem__(owner, key, _semantic=SEMANTIC))


def _static_range(arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named_hints: Any) -> range:
    bounds = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(*(int(b.data if type(b) is Value else b) for b in (*bounds, 1 if step is None else step)))


def _range(arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named_hints: Any) -> Iterator[Value]:
    dtypes = (
        SEMANTIC.to_tensor(bound).dtype for bound in (arg1, arg2, 1 if step is None else step) if bound is not None
    )
    kind = Value.kinds.of(functools.reduce(SEMANTIC.integer_promote_impl, dtypes))
    indices = _static_range(arg1, arg2, step)
    if type(step) is Value and indices.step < 0:  # only a constant step makes a loop count down
        if indices.start < indices.stop:
            raise Unsimulated("a loop with a negative step that is not a constexpr would not end")
        indices = range(0)
    return (make(kind.held.type(index), kind) for index in indices)


def _descriptor(*args: Any, **options: Any) -> Any:
    """A descriptor that a kernel makes lives in memory from the user's allocator."""
    if isinstance(allocator := triton.runtime._allocation._allocator.get(), triton.runtime._allocation.NullAllocator):
        raise NoAllocator(allocator)
    return _builtin(tl.make_tensor_descriptor)(*args, **options)


def _array(value: Any) -> Any:
    return value.data if type(value) is Value else None if value is None else np.asarray(value)


def _load(pointer: Any, mask: Any = None, other: Any = None, *args: Any, **options: Any) -> Any:
    if type(pointer) is not Value or args or pointer.dtype.element_ty.is_bool():
        return _builtin(tl.load)(pointer, mask, other, *args, **options)
    kind = Value.kinds.of(pointer.dtype.element_ty)
    filler = None if other is None else conformed(_array(other), kind)
    return make(BUILDER.memory.load(pointer, _array(mask), filler, is_volatile=options.get("volatile", False)), kind)


def _store(pointer: Any, value: Any, mask: Any = None, *args: Any, **options: Any) -> None:
    if type(pointer) is not Value or args:
        _builtin(tl.store)(pointer, value, mask, *args, **options)
    else:
        BUILDER.memory.store(pointer, _cast(SEMANTIC.to_tensor(value), pointer.dtype.element_ty).data, _array(mask))


def _cast(input: Any, dtype: Any, *args: Any, **options: Any) -> Any:
    if type(input) is Value and input.kind is Value.kinds.get(dtype.name):
        return input
    return _builtin(tl.cast)(input, dtype, *args, **options)


def _reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    return reductions.reduce(input, axis, combine_fn, callee(combine_fn), keep_dims)


def _reduce_with_indices(input: Value, axis: int, combine_fn: Any, keep_dims: bool = False) -> Any:
    return _reduce((input, Value(np.indices(input.data.shape)[axis], tl.int32)), axis, combine_fn, keep_dims)


def _scan(input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    return reductions.scan(input, axis, combine_fn, callee(combine_fn), reverse)


def _map(scalar_fn: Any, *args: Value, pack: int = 1) -> Any:
    if pack != 1:
        raise Unsimulated("it lacks tl.map_elementwise with pack")
    results = reductions.elementwise(callee(scalar_fn), args)
    return tuple(results) if len(results) > 1 else results[0]


def _static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise AssertionError(msg)


def _hinted(input: Any, *args: Any, **options: Any) -> Any:
    return input


def _extreme(plain: Function, builtin: Any) -> Function:
    def apply(*args: Any, **options: Any) -> Any:
        if Value not in map(type, args):
            return plain(*args)
        return functools.reduce(functools.partial(callee(builtin), **options), args)

    return apply


def _argument(value: Any) -> Any:
    return value if value is None or isinstance(value, tl.dtype) else to_triton(value)


@functools.cache
def _builtin(function: Any) -> Function:
    def call(*args: Any, **options: Any) -> Any:
        options = {name: _argument(value) for name, value in options.items()}
        return from_triton(function(*map(_argument, args), **options, _semantic=SEMANTIC))

    return call


def _drawing(function: Function) -> Function:
    def call(*args: Any, **options: Any) -> Any:
        BUILDER.memory.launch.draws = True
        return function(*args, **options)

    return call


def _translated(function: Any) -> Function:
    if isinstance(function, triton.JITFunction):
        own = rewritten(function, _HELPERS)
        return _drawing(own) if function.fn.__module__ == tl.random.__name__ else own
    if getattr(function, "__module__", None) == stubs.__name__:
        return callee(getattr(libdevice, function.__name__))
    if tl.core.is_builtin(function) or (inspect.isfunction(function) and _takes_semantic(function)):
        return _builtin(function)
    return lambda *args, **options: from_triton(function(*args, **options))


def _takes_semantic(function: Function) -> bool:
    return "_semantic" in signature_of(function).parameters


def callee(function: Any) -> Function:
    """Return the function that the interpreter runs when a kernel calls `function`."""
    source = function.src if type(function) is triton.JITFunction else None  # which the search for a patch edits
    if (known := _callees.get((id(function), source))) is not None:
        return known[1]
    if type(function) is MethodType:
        return functools.partial(callee(function.__func__), function.__self__)
    if type(function) is BuiltinMethodType:  # made afresh each time, so it must not be kept
        return function
    known = _callees[id(function), source] = function, _translated(function)
    return known[1]


_MEMBERS = {"to": tl.cast, "cast": tl.cast, "reduce": tl.reduce, "associative_scan": tl.associative_scan}
_OWN: list[tuple[Any, Function]] = [
    (range, _range),
    (tl.range, _range),
    (tl.static_range, _static_range),
    (min, _extreme(min, tl.minimum)),
    (max, _extreme(max, tl.maximum)),
    (print, _builtin(tl.device_print)),
    (tl.load, _load),
    (tl.store, _store),
    (tl.cast, _cast),
    (tl.inline_asm_elementwise, lambda *args, **options: BUILDER.create_inline_asm()),
    (tl.make_tensor_descriptor, _descriptor),
    (tl.reduce, _reduce),
    (tl.core._reduce_with_indices, _reduce_with_indices),
    (tl.associative_scan, _scan),
    (tl.map_elementwise, _map),
    (tl.static_assert, _static_assert),
    (tl.static_print, lambda *args, **options: None),
    *((hint, _hinted) for hint in (tl.multiple_of, tl.max_contiguous, tl.max_constancy, tl.condition)),
]
# By identity, since hashing a kernel parses it. Each entry keeps its key alive.
_callees: dict[tuple[int, str | None], tuple[Any, Function]] = {
    (id(function), None): (function, own) for function, own in _OWN
}
_HELPERS: dict[str, Function] = {
    **OPERATORS,
    "plain": from_triton,
    "slice": slice,
    "callee": callee,
    "truth": _truth,
    "goes_on": _goes_on,
    "logical": _logical,
    "assigned": _assigned,
    "asserted": _builtin(tl.device_assert),
    "attribute": _attribute,
    "item": _item,
}
