"""Making visible what a TorchFunctionMode does not see: Functions, nn.Parameter, Variable and from_numpy."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from ..compat import torch_functions, torch_modes, torch_nodes, torch_private
from ..compat.bugs import OWN_CODE
from ..compat.patching import Patches
from ..util import source


class Listener(Protocol):
    def function_forward(self, apply: Callable[..., Any], cls: type, args: tuple[Any, ...], kwargs: Any) -> Any: ...

    def function_backward(self, proceed: Callable[[], Any], node: torch_nodes.Node) -> Any: ...

    def attribute_set(self, name: str, value: Any) -> None: ...


_listeners: list[tuple[Listener, int]] = []
# torch switches modes off while backward runs. These are switched on again inside a hand-written one.
ambient: list[TorchFunctionMode] = []
_installed = _is_announcing = False
_forked = False  # this is a child of the traced process, such as a DataLoader's worker


def _note_fork() -> None:
    global _forked
    _forked = _forked or bool(_listeners)


# Python cannot remove a fork hook, so the process has this one, which holds on to nothing.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def in_forked_child() -> bool:
    return _forked


def adopt_fork() -> None:
    """Let the trace go on in this forked child."""
    global _forked
    _forked = False


def works_for(thread: int) -> bool:
    """Whether this is that thread, or the one on which autograd runs a device's backward for it."""
    if threading.get_ident() == thread:
        return True
    return torch_private.in_autograd_engine() and isinstance(threading.current_thread(), threading._DummyThread)


def _forward(apply: Callable[..., Any], cls: type, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Run a Function's `apply` through every listener of this thread, the latest first."""
    if not _listeners:  # torch.compile may be looking on, and would compile whatever else ran here
        return apply(*args, **kwargs)
    for listener, thread in _listeners:
        if works_for(thread):
            apply = functools.partial(_heard_by, listener, apply, cls)
    with source.noting_return(cls.forward):  # type: ignore[attr-defined]
        return apply(*args, **kwargs)


def _heard_by(listener: Listener, apply: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return listener.function_forward(apply, cls, args, kwargs)


def _backward(apply: Callable[..., Any], node: torch_nodes.Node, upstream: tuple[Any, ...]) -> Any:
    """Run a Function's backward through every listener, with the ambient modes switched on again."""

    def proceed() -> Any:
        with contextlib.ExitStack() as modes:
            with OWN_CODE:
                backward = torch_functions.user_backward(torch_nodes.function_of(node))
                modes.enter_context(source.noting_return(backward))
                for mode in ambient:
                    if not torch_modes.is_active(mode):
                        modes.enter_context(mode)
            return apply(node, *upstream)

    for listener, _ in _listeners:
        proceed = functools.partial(listener.function_backward, proceed, node)
    return proceed()


def install() -> Callable[[], None]:
    """Intercept Functions, unless that is done already. Returns what undoes this call."""
    global _installed
    if _installed:
        return lambda: None
    undo = torch_functions.intercept_functions(_forward, _backward)
    _installed = True

    def uninstall() -> None:
        global _installed
        _installed = False
        undo()

    return uninstall


def frames() -> list[CodeType]:
    """Return our code objects that lie between a call of `Function.apply` and torch's own."""
    if _installed:
        return [_forward.__code__, torch.autograd.Function.apply.__code__]
    return [_forward.__code__]


def _visible(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a callable so that the latest listener, if it is an active mode, sees it as an op of that name."""

    def shown(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    @functools.wraps(original)
    def announce(*args: Any, **kwargs: Any) -> Any:
        mode = _listeners[-1][0] if _listeners and not torch_modes.is_untraced() else None
        if isinstance(mode, TorchFunctionMode) and torch_modes.is_active(mode):
            return handle_torch_function(shown, (), *args, **kwargs)
        return original(*args, **kwargs)

    shown.__name__ = name
    return announce


def _through_modes(*args: Any, **kwargs: Any) -> Any:
    """Stand in for a `torch.autograd.backward` that modes do not see. A reentrant checkpoint calls it."""
    if torch_modes.is_untraced():
        return torch_private.BACKWARD(*args, **kwargs)
    given = inspect.signature(torch_private.BACKWARD).bind(*args, **kwargs).arguments
    return handle_torch_function(torch_private.BACKWARD, (), given.pop("tensors"), **given)


def _reporting(set_attribute: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
    """Wrap `Module.__setattr__` so that listeners hear of each tensor that is kept on a module."""
    holders = torch.Tensor, tuple, list

    def report(module: Any, name: str, value: Any) -> None:
        if isinstance(value, holders):
            for listener, _ in _listeners:
                listener.attribute_set(name, value)
        set_attribute(module, name, value)

    return report


@contextlib.contextmanager
def _announcing() -> Iterator[None]:
    """Send the constructors that modes do not see through the active mode."""
    with Patches() as patches:
        patches.replace(sys.modules[__name__], "_is_announcing", True)
        patches.wrap(torch, "from_numpy", functools.partial(_visible, "from_numpy"))
        make_subclass = _visible("_make_subclass", torch_private.MAKE_SUBCLASS)
        patches.replace(torch.Tensor, "_make_subclass", staticmethod(make_subclass))
        if not torch_private.MODES_SEE_BACKWARD:
            patches.replace(torch.autograd, "backward", _through_modes)
        patches.wrap(torch.nn.Module, "__setattr__", _reporting)
        for cls in (torch.nn.Parameter, torch.autograd.Variable):
            patches.replace(type(cls), "__call__", _visible(cls.__name__, type.__call__))
        yield


@contextlib.contextmanager
def hearing(listener: Listener) -> Iterator[None]:
    """Tell a listener of this thread's Functions."""
    _listeners.append((listener, threading.get_ident()))
    try:
        yield
    finally:
        _listeners.pop()


def is_latest(listener: Listener) -> bool:
    return bool(_listeners) and _listeners[-1][0] is listener


@contextlib.contextmanager
def listening(mode: Any, *, in_forward: bool = True, in_backward: bool = True) -> Iterator[None]:
    """Switch on a mode that is also a Listener."""
    with contextlib.ExitStack() as undo:
        if not _is_announcing:
            undo.enter_context(_announcing())
        undo.enter_context(hearing(mode))
        if in_backward:
            ambient.append(mode)
            undo.callback(ambient.remove, mode)
        if in_forward:
            undo.enter_context(mode)
        yield


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Hide from the current listeners, to run checks in the middle of a traced script."""
    listeners, modes = _listeners[:], ambient[:]
    _listeners[:] = [(PassThrough(), 0)]
    ambient[:] = [mode for mode in modes if id(mode) not in {id(listener) for listener, _ in listeners}]
    try:
        yield
    finally:
        _listeners[:], ambient[:] = listeners, modes


class PassThrough:
    """A listener that changes nothing."""

    def attribute_set(self, name: str, value: Any) -> None:
        pass

    def function_forward(self, apply: Callable[..., Any], cls: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        return apply(*args, **kwargs)

    def function_backward(self, proceed: Callable[[], Any], node: torch_nodes.Node) -> Any:
        return proceed()
