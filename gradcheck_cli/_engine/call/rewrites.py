"""Other ways to run the same code: with a Function's forward inlined, without its cuts, or all in float64."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..compat import op_names, torch_functions, torch_modes, torch_private
from ..trace.facts import Cut
from ..util import source
from ..util.source import Site
from ..util.trees import map_tensors, tensors_in
from .edits import PlainMode, edited, under
from .repeatable import RepeatableCall

_WIDER = {torch.float32: torch.float64, torch.float16: torch.float64, torch.bfloat16: torch.float64}
_WIDER |= {torch.complex64: torch.complex128}
_CASTS = {"float": Tensor.double, "half": Tensor.double, "bfloat16": Tensor.double}


class _StandInCtx:
    """Stands in for the ctx of a forward that runs as plain code."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        self.constant: tuple[Tensor, ...] = ()

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.constant = tensors

    def _ignore(self, *args: Any) -> None:
        pass

    save_for_backward = save_for_forward = mark_dirty = set_materialize_grads = _ignore


_AS_IT_IS = {"detach", "detach_", "data", "item", "Parameter", "Variable", "_make_subclass", "tensor"}
REMOVABLE = {*_AS_IT_IS, "grad"}


class Uncut(PlainMode):
    """Keeps in the graph what `detach`, `no_grad` and their kin would take out of it, at some lines or at all."""

    def __init__(self, sites: Collection[Site | None] | None = None) -> None:
        super().__init__()
        self._sites = sites

    def _applies(self) -> bool:
        return not torch_private.inside_function_forward() and (self._sites is None or source.here() in self._sites)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op_names.name_of(func), kwargs or {}
        if name == "_set_grad_enabled" and self._applies():
            return func(True)
        if func is torch.autograd.grad and self._applies():
            return func(*args, **{**kwargs, "create_graph": True, "retain_graph": True})
        if name in _AS_IT_IS and (self._sites is not None or name != "item") and self._applies():
            given = tensors_in(args, kwargs)
            if any(tensor.requires_grad for tensor in given):
                if name == "_make_subclass":
                    return given[0].as_subclass(args[0])
                return given[0] if any(given[0] is arg for arg in args) else torch.stack(given)
        return func(*args, **kwargs)


def _inline(mended: bool, apply: Callable[..., Any], cls: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    body = cls.forward if cls else torch_functions.operator_body(apply)
    if body is None or not torch.is_grad_enabled():
        return apply(*args, **kwargs)
    context = _StandInCtx(args)
    if cls and cls.setup_context is torch.autograd.Function.setup_context:
        body = functools.partial(body, context)
    with contextlib.ExitStack() as scopes:
        if mended:
            scopes.enter_context(torch.autograd.graph.saved_tensors_hooks(_copy, lambda tensor: tensor))
            scopes.enter_context(Uncut())
        result = body(*args, **kwargs)
    with torch_modes.untraced():
        return map_tensors(result, lambda t: t.detach() if any(t is other for other in context.constant) else t)


def _copy(tensor: Tensor) -> Tensor:
    with torch_modes.untraced():
        return tensor.detach().clone()


def inlined(subject: RepeatableCall, identity: Hashable, *, mended: bool = True) -> RepeatableCall:
    """With autograd's own derivative of a Function's forward in place of its backward.

    A forward is free to cut the graph and to work in place. If it is `mended`, its cuts are removed, and autograd gets
    copies of what it saves.
    """
    return replace(edited(subject, identity, functools.partial(_inline, mended)), clones_arguments=True)


def uncut(subject: RepeatableCall, cuts: Collection[Cut]) -> RepeatableCall:
    """Without these cuts, as far as they are `no_grad` or `REMOVABLE`."""
    return under(subject, lambda: Uncut({cut.cause.switch if cut.cause.no_grad else cut.site for cut in cuts}))


class _Promoter(PlainMode):
    """Every op computes in float64, while the code that looks at its arguments' dtypes still sees their own."""

    def __init__(self) -> None:
        super().__init__()
        self._wide: dict[int, tuple[Tensor, Tensor]] = {}

    def _promoted(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in _WIDER:
            return tensor
        if id(tensor) not in self._wide:  # once, so that its gradient is summed before it is rounded
            self._wide[id(tensor)] = tensor, tensor.to(_WIDER[tensor.dtype])
        return self._wide[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := op_names.name_of(func)) is None:
            return func(*args, **(kwargs or {}))
        args, kwargs = map_tensors((args, kwargs or {}), self._promoted)
        args = [_WIDER.get(arg, arg) if isinstance(arg, torch.dtype) else arg for arg in args]
        kwargs = {key: _WIDER.get(arg, arg) if isinstance(arg, torch.dtype) else arg for key, arg in kwargs.items()}
        return _CASTS.get(name, func)(*args, **kwargs)


def upcast_ops(subject: RepeatableCall) -> RepeatableCall:
    """The same formulas with no rounding to speak of, even in code that refuses float64."""
    return replace(under(subject, _Promoter), default_dtype=torch.float64)
