"""Python's operators on a kernel's values. Triton decides each result's type once, and NumPy does the rest."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .builder import ELEMENTWISE, SEMANTIC
from .values import Value, ValueKind, from_triton, make, to_triton

OperatorPlan = Callable[[Any, Any], Any]

_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "fdiv",
    "floordiv": "sdiv",
    "mod": "srem",
    "and": "and",
    "or": "or",
    "xor": "xor",
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def _sort(operand: Any) -> Any:
    """Return what decides the type of a result: a value's kind or a number's class.

    It is None for a number whose size decides the type too.
    """
    cls = type(operand)
    if cls is Value:
        return operand.kind
    if cls is int:
        return cls if -(2**31) <= operand < 2**31 else None
    return cls if cls is float and (operand == 0 or 2.0**-126 <= abs(operand) < 2.0**127) else None


def _plan(name: str, left: Any, right: Any, result: ValueKind) -> OperatorPlan | None:
    """Return a shortcut on arrays and Python's numbers, if one is sure to give what Triton's own steps give."""
    if left is None or right is None or result.rounded:
        return None
    kinds = [sort for sort in (left, right) if isinstance(sort, ValueKind)]
    if name in _MIRRORED:
        return getattr(operator, name) if _compares_as_numpy(kinds, has_float=float in (left, right)) else None
    if result.step:
        is_offset = name == "add" and left is result
        return (lambda a, b: a + np.multiply(b, result.step, dtype=np.int64)) if is_offset else None
    if name not in _ARITHMETIC or result.held.kind in "ub":
        return None
    function, held = ELEMENTWISE[_ARITHMETIC[name]], result.held
    if all(kind is result for kind in kinds) and name not in ("floordiv", "mod"):
        return getattr(operator, f"__{name}__") if left is right else lambda a, b: function(a, b, dtype=held)
    return lambda a, b: function(np.asarray(a, held), np.asarray(b, held))


def _compares_as_numpy(kinds: list[ValueKind], *, has_float: bool) -> bool:
    """Whether the operands are all signed integers, or floats of one type with at least 32 bits.

    `kinds` are those of the tensors among them, and `has_float` says that the other one is a float of Python's.
    """
    are_signed = not has_float and all(kind.held.kind == "i" for kind in kinds)
    are_floats = kinds[0] is kinds[-1] and kinds[0].is_float and kinds[0].held.itemsize >= 4
    return are_signed or are_floats


def _binary(name: str) -> OperatorPlan:
    plans: dict[tuple[Any, Any], tuple[OperatorPlan | None, ValueKind]] = {}
    plain = getattr(operator, f"__{name}__")
    own, mirrored = f"__{name}__", f"__{_MIRRORED.get(name, f'r{name}')}__"

    def apply(a: Any, b: Any) -> Any:
        a_varies, b_varies = type(a) is Value, type(b) is Value
        if not (a_varies or b_varies):
            return plain(a, b)
        key = a.kind if a_varies else _sort(a), b.kind if b_varies else _sort(b)
        known = plans.get(key)
        if known is not None and known[0] is not None:
            return make(known[0](a.data if a_varies else a, b.data if b_varies else b), known[1])
        method, other = (getattr(a, own), b) if a_varies else (getattr(b, mirrored), a)
        result = from_triton(method(to_triton(other), _semantic=SEMANTIC))
        if known is None:
            plans[key] = _plan(name, *key, result.kind), result.kind
        return result

    return apply


def _unary(name: str) -> Callable[[Any], Any]:
    def apply(a: Any) -> Any:
        if type(a) is Value:
            return from_triton(getattr(a, f"__{name}__")(_semantic=SEMANTIC))
        return getattr(operator, f"__{name}__")(a)

    return apply


_BINARY_NODES = {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "Div": "truediv",
    "FloorDiv": "floordiv",
    "Mod": "mod",
    "Pow": "pow",
    "LShift": "lshift",
    "RShift": "rshift",
    "BitAnd": "and",
    "BitOr": "or",
    "BitXor": "xor",
    "Lt": "lt",
    "LtE": "le",
    "Gt": "gt",
    "GtE": "ge",
    "Eq": "eq",
    "NotEq": "ne",
}
# By the name of the operator's class in `ast`.
OPERATORS: dict[str, Callable[..., Any]] = {
    **{node: _binary(name) for node, name in _BINARY_NODES.items()},
    **{node: _unary(name) for node, name in {"USub": "neg", "Invert": "invert", "Not": "not"}.items()},
}
