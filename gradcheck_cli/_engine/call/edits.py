"""Running the user's code with one hand-written call changed, without touching their file."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from torch.overrides import TorchFunctionMode

from ..compat import op_names
from ..compat.bugs import OWN_CODE
from ..hooks import intercept
from ..trace.calls import callee_of
from .repeatable import RepeatableCall

# Takes what would have been called, the Function's class or None for a custom op, and the arguments.
CallEdit = Callable[[Callable[..., Any], Any, tuple[Any, ...], Mapping[str, Any]], Any]


class PlainMode(intercept.PassThrough, TorchFunctionMode):
    """A mode that can also listen to Functions. It changes nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _Editor(PlainMode):
    def __init__(self, identity: Hashable, edit: CallEdit) -> None:
        super().__init__()
        self._identity, self._edit = identity, edit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(self._identity, str) and op_names.name_of(func) == self._identity:
            return self._edit(func, None, tuple(args), kwargs or {})
        return func(*args, **(kwargs or {}))

    def function_forward(self, apply: Callable[..., Any], cls: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        with OWN_CODE:
            chosen = callee_of(cls).identity == self._identity
        return self._edit(apply, cls, args, kwargs) if chosen else apply(*args, **kwargs)


def under(subject: RepeatableCall, mode: Callable[[], PlainMode]) -> RepeatableCall:
    """Return the subject with both passes under a fresh mode.

    The mode lies inside any trace, which sees the code as the mode has changed it.
    """
    fn = subject.fn

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        with intercept.listening(mode()):
            return fn(*args, **kwargs)

    scopes = (lambda: intercept.listening(mode(), in_forward=False), *subject.backward_scopes)
    return replace(subject, fn=call, backward_scopes=scopes)


def edited(subject: RepeatableCall, identity: Hashable, edit: CallEdit) -> RepeatableCall:
    """Return the subject with every call of one Function or custom op going through `edit`."""
    return under(subject, lambda: _Editor(identity, edit))
