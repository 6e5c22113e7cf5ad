"""The private parts of torch's stack of TorchFunctionModes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily

from .patching import Patches

_C: Any = torch._C
# These two are called for each op, and so have no function around them.
untraced: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction  # hides a block from modes
count_modes: Callable[[], int] = _C._len_torch_function_stack


def is_untraced() -> bool:
    return not _C._is_torch_function_mode_enabled()


def is_active(mode: TorchFunctionMode) -> bool:
    return any(mode is other for other in _get_current_function_mode_stack())


class SetAside:
    """Takes a mode off the stack, if it is on top, so that the ops of a block no longer pay for it."""

    def __init__(self, mode: TorchFunctionMode) -> None:
        self._mode, self._was_on_top = mode, False

    def __enter__(self) -> None:
        depth = _C._len_torch_function_stack()
        self._was_on_top = depth > 0 and _C._get_function_stack_at(depth - 1) is self._mode
        if self._was_on_top:
            _C._pop_torch_function_stack()

    def __exit__(self, *error: object) -> None:
        if self._was_on_top:
            _C._push_on_torch_function_stack(self._mode)


def installed_hooks_and_modes() -> tuple[int, ...]:
    """Count the modes that are on, and the hooks of each sort that are registered for all modules."""
    tables = [value for name, value in vars(torch.nn.modules.module).items() if name.startswith("_global_")]
    hooks = [len(table) for table in tables if isinstance(table, dict)]
    return _C._len_torch_function_stack(), _C._len_torch_dispatch_stack(), *hooks


@contextlib.contextmanager
def modes_set_aside(kind: type) -> Iterator[None]:
    """Take the modes of that kind off the top of the stack."""
    with contextlib.ExitStack() as undo:
        while any(isinstance(mode, kind) for mode in _get_current_function_mode_stack()[-1:]):
            undo.enter_context(_pop_mode_temporarily())
        yield


@contextlib.contextmanager
def fast_paths_kept(mode: TorchFunctionMode) -> Iterator[None]:
    """Hide the mode from `has_torch_function`.

    Transformer layers leave their fused inference path under any mode, and then fill padded positions otherwise.
    """
    original = torch.overrides.has_torch_function

    def without_mode(args: Any) -> bool:
        with SetAside(mode):
            return bool(original(args))

    with Patches() as patches:
        patches.replace(torch.overrides, "has_torch_function", without_mode)
        yield


def unseen() -> contextlib.AbstractContextManager[object]:
    """Hide the ops of a block from every mode."""
    stack = contextlib.ExitStack()
    for scope in (_C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch()):
        stack.enter_context(scope)
    return stack
