"""The test at start-up, which sends a Function with a wrong backward through the real hooks.

A patch that no longer takes effect raises nothing. It only leaves every Function unheard, and so passed.
"""

import concurrent.futures
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat import capabilities, op_names, torch_functions, torch_nodes
from ..compat.bugs import refuse
from ..compat.capabilities import Feature
from ..compat.versions import TORCH
from . import intercept

SLOPE, WRONG_SLOPE = 2.0, 3.0  # of the canary's forward, and what its backward claims


def require_support(*features: Feature) -> None:
    """Raise `Unsupported` unless the hooks work, and torch has what every check and these features rely on."""
    if "torch._dynamo" in sys.modules:  # then it is patched too, even if nothing is compiled
        features = (*features, Feature.DYNAMO)
    if reason := _refusal((Feature.CORE, *features)):
        refuse(reason)


@functools.cache
def _refusal(features: tuple[Feature, ...]) -> str | None:
    """Run the probes in a new thread, where none of the caller's modes, hooks or grad settings applies."""

    def first_failure() -> str | None:
        return next(filter(None, map(capabilities.refusal, features)), None) or _refusal_by_canary()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(first_failure).result()


@functools.cache
def _refusal_by_canary() -> str | None:
    try:
        change = _send_canary()
    except Exception as error:
        change = f"a Function cannot be sent through our hooks ({type(error).__name__}: {error})"
    return change and TORCH.unsupported(change)


class _CanaryListener(TorchFunctionMode, intercept.PassThrough):
    """Notes what the hooks tell it of one call."""

    def __init__(self) -> None:
        super().__init__()
        self.function: type | None = None
        self.gradients: dict[object, Any] = {}  # by the backward that returned each; other threads are heard too
        self.ops: list[str | None] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.append(op_names.name_of(func))
        return func(*args, **(kwargs or {}))

    def function_forward(self, apply: Callable[..., Any], cls: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        self.function = cls
        return apply(*args, **kwargs)

    def function_backward(self, proceed: Callable[[], Any], node: torch_nodes.Node) -> Any:
        backward = torch_functions.user_backward(torch_nodes.function_of(node))
        gradient = self.gradients[backward] = proceed()
        return gradient


def _send_canary() -> str | None:
    """Run the canary forward and backward. Return what went unheard, or None if its fault was seen.

    The autograd engine must not run: it would count the devices before the simulated one is registered, and start
    CUDA's driver. So the canary writes to a view. That gives the base a built-in node, which can be called directly,
    and which calls the Function's backward from C++ as the engine would.
    """

    class Canary(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.mark_dirty(x)
            return x.mul_(SLOPE)

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> Tensor:
            return upstream.mul(WRONG_SLOPE)

    listener, one = _CanaryListener(), torch.ones(1, dtype=torch.float32)
    base: Any = one.clone().requires_grad_().clone()
    with contextlib.ExitStack() as undo:
        undo.callback(intercept.install())
        undo.enter_context(intercept.suspended())
        undo.enter_context(intercept.listening(listener))
        Canary.apply(base[:])
        base.grad_fn(one)
    if listener.function is not Canary:
        return "our hook on Function.apply has no effect"
    if Canary.backward not in listener.gradients:
        return "our hook on a Function's backward has no effect"
    if not {"mul_", "mul"} <= set(listener.ops):
        return "the ops inside a Function cannot be traced"
    # Forward is linear, so its value at 1 is its derivative.
    if (base.item(), listener.gradients[Canary.backward].item()) != (SLOPE, WRONG_SLOPE):
        return "the wrong gradient of a test Function was not seen"
    return None
