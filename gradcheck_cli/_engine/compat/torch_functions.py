"""The private parts of `autograd.Function` and of custom ops: finding them, and hearing their calls."""

import contextlib
import functools
import inspect
import keyword
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction, Function

from .patching import Patches

_C: Any = torch._C
_APPLY = Function.__dict__["apply"]


def operator_name(func: object) -> str | None:
    """Return `namespace::name` if `func` is a `torch.ops` operator."""
    if isinstance(func, torch._ops.OpOverload):
        return str(func._schema.name)
    return str(func._qualified_op_name) if isinstance(func, torch._ops.OpOverloadPacket) else None


def operator_parameters(func: Any) -> list[inspect.Parameter] | None:
    """The parameters of an operator or `custom_op`, from its schema."""
    func = getattr(func, "_opoverload", func)
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, func.overloads()[0])
    if not operator_name(func):
        return None
    made = inspect.Parameter
    return [
        made(
            f"{argument.name}_" if keyword.iskeyword(argument.name) else argument.name,
            made.KEYWORD_ONLY if argument.kwarg_only else made.POSITIONAL_ONLY,
            default=argument.default_value if argument.has_default_value() else made.empty,
        )
        for argument in func._schema.arguments
    ]


def operator_body(func: object) -> Callable[..., Any] | None:
    """The Python function behind a `custom_op`."""
    from torch._library.custom_ops import OPDEFS, CustomOpDef

    definition = func if isinstance(func, CustomOpDef) else OPDEFS.get(operator_name(func) or "")
    return getattr(definition, "_init_fn", None)


def differentiable_operators() -> dict[str, Any]:
    """Each `custom_op` that has a backward, by its name."""
    from torch._library.custom_ops import OPDEFS

    return {name: definition for name, definition in OPDEFS.items() if definition._backward_fn}


@contextlib.contextmanager
def intercepting_operators(hook: Callable[..., Any]) -> Iterator[None]:
    """Route every call of a `torch.ops` operator from Python through `hook(call, operator, args, kwargs)`."""

    def routed(call: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(call)(lambda operator, /, *args, **kwargs: hook(call, operator, args, kwargs))

    with Patches() as patches:
        for cls in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
            patches.wrap(cls, "__call__", routed)
        yield


def is_generated(cls: Any) -> bool:
    """Whether torch made this Function to carry a custom op's autograd formula."""
    return str(getattr(cls.forward, "__module__", "")) == "torch._library.autograd"


def is_hand_written(cls: Any) -> bool:
    """Whether a Function's derivative is somebody else's work than torch's."""
    return not cls.__module__.startswith("torch.")


def hand_written_functions() -> list[Any]:
    """Return every Function class that exists by now and that torch did not write or generate."""
    classes: list[Any] = [Function]
    for cls in classes:  # it grows as it is walked
        classes += [sub for sub in cls.__subclasses__() if sub not in classes]
    return [cls for cls in classes if is_hand_written(cls) and not is_generated(cls)]


def current_apply(cls: type) -> Any:
    """Return `Function.apply` bound to the class, intercepted or not, even if the class overrides it."""
    return Function.__dict__["apply"].__get__(None, cls)


def original_apply(cls: type) -> Any:
    """Return torch's own `apply`, bound to the class."""
    return _APPLY.__get__(None, cls)


@functools.lru_cache(maxsize=256)
def user_backward(cls: Any) -> Callable[..., Any] | None:
    """The backward that the user wrote for a Function, or for the custom op that it was generated from."""
    backward = cls.vjp if cls.backward is Function.backward else cls.backward
    if not is_generated(cls):
        return None if backward is Function.vjp else inspect.unwrap(backward)
    captured = inspect.getclosurevars(backward).nonlocals
    if "orig_backward" in captured:  # wrapped once more, for tensor lists
        captured = inspect.getclosurevars(captured["orig_backward"]).nonlocals
    return getattr(captured.get("info"), "_backward_fn", None)


def intercept_functions(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[[], None]:
    """Route every Function through `forward(apply, cls, args, kwargs)` and `backward(apply, node, upstream)`.

    Returns what undoes it. An alias of `apply` that was bound earlier escapes `forward`.
    """
    old_apply = Function.__dict__["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return forward(old_apply.__get__(None, cls), cls, args, kwargs)

    def routed(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda node, *upstream: backward(method, node, upstream)

    with Patches() as patches:
        patches.replace(Function, "apply", classmethod(apply))
        patches.wrap(BackwardCFunction, "apply", routed)
        if hasattr(BackwardCFunction, "apply_boxed"):  # not in older versions
            patches.wrap(BackwardCFunction, "apply_boxed", routed)
        return patches.pop_all().close


def operator_names() -> set[str]:
    return set(_C._dispatch_get_all_op_names())
