"""Hearing of each call of a Function or custom op, without the cost of tracing every other op."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compat import op_names, torch_functions, torch_transforms
from ..hooks import aliases, intercept
from ..util.trees import tensors_in
from .calls import callee_of
from .facts import Callee


@dataclass
class PendingCall:
    """A call that is about to run."""

    callee: Callee
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    tracked: Sequence[Tensor]  # the arguments that autograd would connect it to
    backward: Callable[..., Any] | None = None  # of a custom op, which shows only as it runs

    @property
    def is_differentiated(self) -> bool:
        return torch.is_grad_enabled() and any(map(torch_transforms.is_tracked, self.tracked))


class CallInterceptor(intercept.PassThrough):
    """`around` gets each call of the thread that switched it on, and a function that makes the call."""

    def __init__(self, around: Callable[[PendingCall, Callable[[], Any]], Any]) -> None:
        self._around = around
        self._operators: list[PendingCall] = []  # the custom ops that are running
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with contextlib.ExitStack() as undo:
            undo.callback(intercept.install())
            undo.enter_context(aliases.rebound(torch_functions.hand_written_functions()))
            undo.enter_context(torch_functions.intercepting_operators(self._operator))
            undo.enter_context(intercept.hearing(self))
            yield

    def function_forward(self, apply: Callable[..., Any], cls: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if self._operators and torch_functions.is_generated(cls):
            self._operators[-1].backward = torch_functions.user_backward(cls)
        if not torch_functions.is_hand_written(cls) or torch_functions.is_generated(cls) or not self._is_on():
            return apply(*args, **kwargs)
        tracked = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        callee = callee_of(cls)._replace(fn=torch_functions.current_apply(cls))  # a class may put its own in front
        heard = PendingCall(callee, args, kwargs, tracked, torch_functions.user_backward(cls))
        return self._around(heard, functools.partial(apply, *args, **kwargs))

    def _operator(self, call: Callable[..., Any], operator: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        name = op_names.name_of(operator) if self._is_on() else None
        if name is None or not op_names.is_custom_op(name):
            return call(operator, *args, **kwargs)
        heard = PendingCall(Callee(name, operator, name), args, kwargs, tensors_in(args, kwargs))
        self._operators.append(heard)
        try:
            return self._around(heard, functools.partial(call, operator, *args, **kwargs))
        finally:
            self._operators.pop()

    def _is_on(self) -> bool:
        """A trace that was started later checks the calls itself."""
        if torch.compiler.is_compiling():
            return False
        return intercept.is_latest(self) and intercept.works_for(self._thread) and not intercept.in_forked_child()
