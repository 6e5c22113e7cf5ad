"""The names that a callable gives its arguments."""

import contextlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..compat import torch_functions


def signature_of(fn: Any) -> inspect.Signature:
    """From Python 3.14 on, annotations are evaluated here, and one may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(fn)


def is_function_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def argument_names(fn: Any, count: int) -> list[str]:
    """The function's own names for its first `count` positional arguments."""
    names = [parameter.name for parameter in torch_functions.operator_parameters(fn) or ()] or _bound_names(fn, count)
    if count == 1 and not names:
        return ["input"]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def declared_parameters(fn: Any) -> list[inspect.Parameter]:
    """Return the parameters that a callable declares. Those of a Function are positional only."""
    if (from_schema := torch_functions.operator_parameters(fn)) is not None:
        return from_schema
    body, takes_context = _body(fn)
    try:
        parameters = list(signature_of(body).parameters.values())
    except (TypeError, ValueError):
        return []
    with contextlib.suppress(Exception):  # an annotation in quotes may name anything
        parameters = list(inspect.signature(body, eval_str=True).parameters.values())
    if not is_function_class(getattr(fn, "__self__", None)):
        return parameters
    positional = (p for p in parameters[takes_context:] if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return [p.replace(kind=p.POSITIONAL_ONLY) for p in positional]


def _body(fn: Any) -> tuple[Any, bool]:
    """Return the function that has the callable's signature, and whether that begins with a Function's context."""
    owner: Any = getattr(fn, "__self__", None)
    if is_function_class(owner):
        return owner.forward, owner.setup_context is torch.autograd.Function.setup_context
    return fn.forward if isinstance(fn, torch.nn.Module) else fn, False


def _bound_names(fn: Any, count: int) -> Sequence[str]:
    body, takes_context = _body(fn)
    try:
        bound = signature_of(body).bind_partial(*range(count + takes_context))
    except (TypeError, ValueError):
        return []
    names: list[str] = []
    for name, value in bound.arguments.items():
        if isinstance(value, tuple):
            names += [f"{name}[{position - max(value[0], takes_context)}]" for position in value]
        else:
            names.append(name)
    return names[takes_context:]
