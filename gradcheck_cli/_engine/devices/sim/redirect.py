"""Sending what the user's code asks of CUDA to the simulated device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat import op_names, torch_modes
from ...compat.patching import Patches
from ...hooks import intercept
from ...util import source
from ...util.trees import map_tensors, tensors_in
from .. import native
from . import Unsimulated, autocast, hooks, ranks, runtime
from .tensor import SimTensor, become, mixed_devices

SIM = "sim:0"
# On a device, torch would pick a fused kernel for these, or keep some of their arguments on the CPU.
_THROUGH_CPU = {
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "lstm_cell",
    "gru_cell",
    "_pack_padded_sequence",
    "_pad_packed_sequence",
    "ctc_loss",
}


# The second argument of these has to stay on the CPU.
_CPU_ARGUMENTS = {
    "_pack_padded_sequence": "'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor",
    "tensor_split": "tensor_split expected tensor_indices_or_sections to be on cpu, but it's on cuda:0",
}


def _redirected(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device(SIM) if value.type == "cuda" else value
    return SIM if isinstance(value, str) and value.partition(":")[0] == "cuda" else value


def _through_cpu(func: Any, args: Any, kwargs: Any) -> Any:
    floating = [tensor for tensor in tensors_in(args, kwargs) if tensor.is_floating_point()]
    if not all(isinstance(tensor, SimTensor) for tensor in floating):
        raise mixed_devices()
    args, kwargs = map_tensors((args, kwargs), Tensor.cpu)
    return map_tensors(func(*args, **kwargs), lambda tensor: tensor.to(SIM) if tensor.is_floating_point() else tensor)


def _cuda_method(func: Any, args: Any, kwargs: Any) -> Any:
    """Return what `.cuda()`, `.pin_memory()` or `.type()` gives with a GPU, or None to leave the call to torch."""
    if func is Tensor.cuda:
        return args[0].to(SIM)
    if func is Tensor.pin_memory:
        return args[0]
    if func is not Tensor.type:
        return None
    if len(args) > 1:
        return args[0].to(SIM, args[1].dtype) if "cuda" in str(args[1]) else None
    if not kwargs and isinstance(args[0], SimTensor) and source.called_by_user():
        return args[0].host.type().replace("torch.", "torch.cuda.")
    return None


def _destination(value: Any) -> Any:
    """Redirect an argument that names a device, where a bare number is the ordinal of a GPU."""
    return SIM if type(value) is int else _redirected(value)


def _redirect_keywords(kwargs: dict[str, Any]) -> None:
    if (generator := kwargs.get("generator")) is not None and generator.device.type != "cpu":
        raise Unsimulated("it has no generator of its own")
    if "device" in kwargs:
        kwargs["device"] = _destination(kwargs["device"])


class Redirect(TorchFunctionMode):
    """Rewrites each call that names CUDA, and stands in for those that torch cannot run on the simulated device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), op_names.name_of(func)
        if name in ("cuda", "pin_memory", "type") and (result := _cuda_method(func, args, kwargs)) is not None:
            return result
        if func is Tensor.to:
            args = [args[0], *map(_destination, args[1:2]), *map(_redirected, args[2:])]
        if name in ("register_hook", "register_post_accumulate_grad_hook"):
            return func(args[0], hooks.guarded(*args[1:], *kwargs.values()))
        if kwargs:
            _redirect_keywords(kwargs)
        if name in _CPU_ARGUMENTS and any(isinstance(arg, SimTensor) for arg in args[1:2]):
            raise RuntimeError(_CPU_ARGUMENTS[name])
        if any(isinstance(tensor, SimTensor) for tensor in tensors_in(args[:3])):
            if func is torch._has_compatible_shallow_copy_type:
                return True
            if name == "set_data":
                return become(*args)
            if name in _THROUGH_CPU:
                return _through_cpu(func, args, kwargs)
        return func(*args, **kwargs)


def _loading(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def call(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not str(_redirected(map_location)).startswith("sim"):
            return load(file, map_location, *args, **kwargs)
        return map_tensors(load(file, "cpu", *args, **kwargs), lambda tensor: tensor.to(SIM))

    return call


_mode = Redirect()


@contextlib.contextmanager
def _redirecting() -> Iterator[None]:
    """Switch the redirection on if it is off.

    torch switches a mode off while it handles a call, which may be a whole backward pass or a custom op.
    """
    with contextlib.nullcontext() if torch_modes.is_active(_mode) else _mode:
        yield


@contextlib.contextmanager
def cuda_to_sim() -> Iterator[None]:
    """Send all that a block asks of CUDA to the simulated device."""
    with Patches() as undo:
        if not torch_modes.is_active(_mode):
            undo.enter_context(runtime.answering())
            undo.enter_context(ranks.over_gloo())
            undo.enter_context(native.building(is_sim=True))
            undo.enter_context(autocast.following_cuda())
            undo.enter_context(hooks.carried_out(_redirecting))
            undo.wrap(torch, "load", _loading)
            undo.replace(SimTensor, "kernel_scope", staticmethod(_redirecting))
            undo.replace(SimTensor, "is_redirected", staticmethod(lambda: torch_modes.is_active(_mode)))
            undo.enter_context(_mode)
            intercept.ambient.append(_mode)
            undo.callback(intercept.ambient.remove, _mode)
        yield
