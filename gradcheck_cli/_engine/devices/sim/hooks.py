"""Carrying a hook's error out of a backward pass.

The engine calls into Python to leave the simulated device. If a hook's error is still in flight then, the process
aborts. So the error is kept, and raised at the end of the pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...compat.patching import Patches
from ...util.scopes import Scope

_kept: list[BaseException] = []
_passes: list[None] = []


def in_backward() -> bool:
    return bool(_passes)


def guarded(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a hook so that an error in it during a backward pass is kept until the pass ends."""

    @functools.wraps(hook)
    def call(*args: Any) -> Any:
        try:
            return hook(*args)
        except BaseException as error:
            if not _passes:
                raise
            _kept.append(error)
            return None  # no change to a gradient; for a saved tensor, an error that torch raises safely

    return call


@contextlib.contextmanager
def _raising_afterwards() -> Iterator[None]:
    _passes.append(None)
    try:
        yield
    finally:
        _passes.pop()
        if _kept:
            error, _kept[:] = _kept[0], []
            raise error


@contextlib.contextmanager
def carried_out(within: Scope) -> Iterator[None]:
    """Guard every hook, and raise its error once the backward pass is over. Each pass also runs `within` that scope."""
    graph, saving = torch.autograd.graph, torch._C._autograd
    register: Any = torch.autograd.Function._register_hook
    run, push = graph._engine_run_backward, saving._push_saved_tensors_default_hooks

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with _raising_afterwards(), within():
            return run(*args, **kwargs)

    def register_guarded(hooks: Any, hook: Callable[..., Any]) -> Any:
        return register(hooks, guarded(hook))

    with Patches() as patches:
        patches.replace(graph, "_engine_run_backward", run_backward)
        patches.replace(torch.autograd, "_engine_run_backward", run_backward)
        patches.replace(torch.autograd.Function, "_register_hook", staticmethod(register_guarded))
        patches.replace(saving, "_push_saved_tensors_default_hooks", lambda pack, unpack: push(pack, guarded(unpack)))
        yield
