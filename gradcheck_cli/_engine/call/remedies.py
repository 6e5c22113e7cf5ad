"""Fixes that can be tried on the user's code without editing their file."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..compat import op_names, torch_checkpoints, torch_functions, torch_modes, torch_nodes
from ..trace.facts import Call
from ..trace.graph import node_of
from ..trace.recorder import Recorder
from ..util import source
from ..util.source import Site
from ..util.trees import map_tensors, tensors_in
from .edits import PlainMode, edited, under
from .repeatable import RepeatableCall


def with_contiguous_upstream(subject: RepeatableCall, call: Call) -> RepeatableCall:
    def edit(apply: Callable[..., Any], cls: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        result = apply(*args, **kwargs)
        with torch_modes.untraced():
            for node in set(filter(None, map(node_of, tensors_in([result])))):
                node.register_prehook(lambda upstream: tuple(None if t is None else t.contiguous() for t in upstream))
        return result

    return edited(subject, call.callee.identity, edit)


class _AutocastBackward(PlainMode):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call

    def function_backward(self, proceed: Callable[[], Any], node: torch_nodes.Node) -> Any:
        cls = torch_nodes.function_of(node)
        if self._call.autocast is None or source.code_of(torch_functions.user_backward(cls)) is not source.code_of(
            self._call.backward
        ):
            return proceed()
        with torch.autocast(*self._call.autocast):
            return proceed()


def with_autocast_in_backward(subject: RepeatableCall, call: Call) -> RepeatableCall:
    return under(subject, functools.partial(_AutocastBackward, call))


def with_math_attention(subject: RepeatableCall) -> RepeatableCall:
    return subject.within(functools.partial(sdpa_kernel, SDPBackend.MATH))


class _AtLine(PlainMode):
    """Changes the operands of the ops with one label on one line."""

    def __init__(self, label: str, site: Site | None, change: Callable[[list[Any]], list[Any]]) -> None:
        super().__init__()
        self._label, self._site, self._change = label, site, change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := op_names.name_of(func)) and op_names.spelled(name) == self._label and source.here() == self._site:
            args = self._change(list(args))
        return func(*args, **(kwargs or {}))


def in_float32(subject: RepeatableCall, label: str, site: Site | None) -> RepeatableCall:
    def widen(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    return under(subject, lambda: _AtLine(label, site, lambda args: map_tensors(args, widen)))


def with_operand_guarded(subject: RepeatableCall, label: str, site: Site | None, least: float | None) -> RepeatableCall:
    """Return the subject with an op's divisor, or else its first operand, clamped to `least`.

    With None, its zeros become ones.
    """

    def guard(args: list[Any]) -> list[Any]:
        places = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        operand = args[place := places[-1 if label in op_names.DIVISIONS else 0]]
        guarded = torch.where(operand == 0, 1, operand) if least is None else operand.clamp(min=least)
        return [*args[:place], guarded, *args[place + 1 :]]

    return under(subject, lambda: _AtLine(label, site, guard))


class _WithoutHooks(PlainMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op_names.name_of(func) == "register_hook":
            return func(args[0], lambda gradient: None)
        return func(*args, **(kwargs or {}))


def without_tensor_hooks(subject: RepeatableCall) -> RepeatableCall:
    return under(subject, _WithoutHooks)


def recording_recomputation(subject: RepeatableCall, trace: Recorder) -> RepeatableCall:
    """Return the subject with `trace` recording what a checkpoint does when it runs its function again."""
    scope = functools.partial(torch_checkpoints.recomputing_within, trace.active)
    return replace(subject, backward_scopes=(*subject.backward_scopes, scope))
