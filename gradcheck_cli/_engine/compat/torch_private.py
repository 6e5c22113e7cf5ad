"""Functions around the private parts of torch that the checks use. Each name has an entry in `capabilities`.

The files beside this one have those for the graph, Functions and custom ops, modes, transforms and checkpoints. Those
for custom ops' rules, the compiler and collectives are in `hooks/`, and the simulated device has its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from .patching import wrapped
from .torch_messages import is_device_error as is_device_error
from .torch_messages import is_out_of_memory as is_out_of_memory
from .torch_modes import untraced
from .torch_nodes import Node

_C: Any = torch._C
# These two are called for each op, and so have no function around them.
is_view: Callable[[Tensor], bool] = Tensor._is_view
is_jit_tracing: Callable[[], bool] = _C._is_tracing
MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))  # those that every module has
BACKWARD = torch.autograd.backward
MODES_SEE_BACKWARD = "handle_torch_function" in BACKWARD.__code__.co_names  # not in torch 2.10
MAKE_SUBCLASS: Any = Tensor._make_subclass


def _run_backward(*args: Any, **kwargs: Any) -> Sequence[Any]:
    return torch.autograd.graph._engine_run_backward(*args, **kwargs)  # looked up each time: a device may wrap it


# The public `backward` and `grad` import sympy to compare shapes, which takes longer than a whole small run.
def accumulate(outputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> None:
    """Run `torch.autograd.backward`, and keep the graph. A part of it may be older than this call."""
    _run_backward(tuple(outputs), tuple(upstream), True, False, (), allow_unreachable=True, accumulate_grad=True)


def differentiate(outputs: Sequence[Tensor], upstream: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Any]:
    """Run `torch.autograd.grad` with `create_graph` and `allow_unused`."""
    return _run_backward(tuple(outputs), tuple(upstream), True, True, tuple(inputs), True, accumulate_grad=False)


def retaining_graphs(before: Callable[[list[Tensor]], None]) -> contextlib.AbstractContextManager[Any]:
    """Make the public `backward` and `grad` free nothing. `before` gets the leaves that a pass will accumulate into."""

    def retaining(run: Any, roots: Any, upstream: Any, retain: bool, *args: Any, **kwargs: Any) -> Any:
        if kwargs["accumulate_grad"]:
            with untraced():
                before(_leaves_below(roots))
        return run(roots, upstream, True, *args, **kwargs)

    return wrapped(torch.autograd, "_engine_run_backward", lambda run: functools.partial(retaining, run))


def _leaves_below(roots: Sequence[Any]) -> list[Tensor]:
    tracked = (root for root in roots if getattr(root, "requires_grad", True))
    nodes: list[Node] = [torch.autograd.graph._get_grad_fn_or_grad_acc(root) for root in tracked]
    seen = set(nodes)
    for node in nodes:  # it grows as it is walked
        new = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= new
        nodes += new
    return [node.variable for node in nodes if isinstance(node, _C._functions.AccumulateGrad)]


def storage_key(tensor: Tensor) -> int:
    """Return a number that is equal for tensors that share memory, while one of them lives."""
    try:
        return int(_C._storage_id(tensor))
    except (RuntimeError, NotImplementedError):
        return id(tensor)


def version(tensor: Tensor) -> int:
    """Return the counter that each write in place to the tensor increases."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor
        return 0


def norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Compute the norm of each tensor in one call, which autograd does not see. It raises for some kinds of tensor."""
    with _C._AutoDispatchBelowAutograd():
        return torch._foreach_norm(tensors)


def inside_function_forward() -> bool:
    """Whether a Function's forward is running. `Function.apply` switches forward mode off for that long."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_being_recorded() -> bool:
    """Whether something else records ops, so that any of ours would end up in its graph or its counts."""
    return bool(_C._is_tracing() or _C._len_torch_dispatch_stack() or is_capturing())


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, during which no value may be read from the device."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_profiling() -> bool:
    return bool(_C._autograd._profiler_enabled())


def is_compiled_region() -> bool:
    """Whether this is Python code that torch.compile runs between two of its graphs."""
    return _C._dynamo.eval_frame.get_eval_frame_callback() is not None


def in_forward_mode() -> bool:
    """Whether a level of dual tensors is open. torch allows only one at a time."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


@contextlib.contextmanager
def outside_the_running_pass() -> Iterator[None]:
    """Set aside what is switched on around a call: a checkpoint's hooks, anomaly mode, a Function's forward."""
    with contextlib.ExitStack() as undo:
        while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
            _C._autograd._pop_saved_tensors_default_hooks()
            undo.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.enter_context(torch.autograd.forward_ad._set_fwd_grad_enabled(True))
        yield


@contextlib.contextmanager
def swapped(first: Tensor, second: Tensor) -> Iterator[bool]:
    """Let each Python object stand for the other's tensor. Yields False if torch refuses, as for a weakly held one."""
    try:
        _C._swap_tensor_impl(first, second)
    except RuntimeError:
        yield False
        return
    try:
        yield True
    finally:
        torch.clear_autocast_cache()  # it holds weights weakly
        _C._swap_tensor_impl(first, second)


def autocast_depth() -> int:
    """Return the number of open autocast blocks. Its cache of weights is emptied when the last one ends."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def clipping_functions() -> tuple[Sequence[tuple[object, str]], Sequence[tuple[object, str]]]:
    """Return where each half of `clip_grad_norm_` is looked up: the one that measures, and the one that clips."""
    public, private = torch.nn.utils, torch.nn.utils.clip_grad
    measuring, clipping = (
        [(public, name), (private, f"_{name}")] for name in ("get_total_norm", "clip_grads_with_norm_")
    )
    return measuring, clipping


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Whether a leaf has a hook that runs before or after its gradient is stored."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def hook_next_to_step(optimiser: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Add an optimiser's last step pre-hook and its first post-hook. Each is its own key, which spares a handle.

    A global pre-hook may call this for the step that is under way, since torch runs the optimiser's own hooks later.
    """
    unhook_next_to_step(optimiser, before, after)
    optimiser._optimizer_step_pre_hooks[before] = before
    optimiser._optimizer_step_post_hooks[after] = after
    optimiser._optimizer_step_post_hooks.move_to_end(after, last=False)


def unhook_next_to_step(optimiser: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    optimiser._optimizer_step_pre_hooks.pop(before, None)
    optimiser._optimizer_step_post_hooks.pop(after, None)


def in_autograd_engine() -> bool:
    """Whether this thread is running a node of a backward pass, or one of its hooks."""
    return bool(_C._current_graph_task_id() != -1)


@contextlib.contextmanager
def poisoned_memory() -> Iterator[None]:
    """Fill uninitialised tensors with NaN, in C++ too. The public switch would import the compiler."""
    enabled, lenient = _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()
    _C._set_deterministic_algorithms(True, warn_only=lenient or not enabled)
    try:
        yield
    finally:
        _C._set_deterministic_algorithms(enabled, warn_only=lenient)


def backward_hooks(attributes: dict[str, Any]) -> list[Any]:
    """Return the backward hooks of a module, given its `vars`."""
    return [hook for name in ("_backward_hooks", "_backward_pre_hooks") for hook in attributes.get(name, {}).values()]


def module_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class computes every op itself, as one that holds other tensors does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def as_subclass(cls: type, value: Tensor) -> Tensor:
    """Return the value as an instance of `cls`. Unlike the method of that name, this gives a leaf and no view."""
    made: Tensor = MAKE_SUBCLASS(cls, value)
    return made


@contextlib.contextmanager
def keeping_pending_cuda_seed() -> Iterator[None]:
    """Put back the seed that CUDA will start with. Until it starts, torch only remembers the last one."""
    tracker = torch.cuda._lazy_seed_tracker
    kept = dict(vars(tracker))
    try:
        yield
    finally:
        vars(tracker).update(kept)


def flags_unfrozen() -> contextlib.AbstractContextManager[None]:
    """Allow setting the flags of `torch.backends`. Importing torch's test helpers forbids that from then on."""
    unfrozen: Callable[[], contextlib.AbstractContextManager[None]] = torch.backends.__allow_nonbracketed_mutation
    return unfrozen()


def is_no_grad_decorator(frame: FrameType) -> bool:
    """Tell whether it is the frame in which `@torch.no_grad()` or `@torch.inference_mode()` calls its function."""
    if frame.f_code.co_name != "decorate_context":
        return False
    return isinstance(
        getattr(frame.f_locals.get("ctx_factory"), "__self__", None), torch.no_grad | torch.inference_mode
    )


def uncompiled(function: Any) -> Any:
    """Return the function that `torch.compile` was given, or else the function itself."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def module_called_by(frame: FrameType) -> torch.nn.Module | None:
    """Return the module, if this is the frame from which one calls its forward."""
    return frame.f_locals["self"] if frame.f_code is torch.nn.Module._call_impl.__code__ else None


def has_own_memory(tensor: Tensor) -> bool:
    """Whether its storage holds its values, as that of a fake or a batched tensor does not."""
    is_wrapped = _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    return not (is_wrapped or tensor._is_zerotensor() or _C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def storage_address(storage: torch.UntypedStorage) -> int:
    """The address of its StorageImpl."""
    return int(storage._cdata)
