"""CUDA's autocast on the simulated device. Code reads CUDA's own switch, and the device's follows it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...compat.patching import Patches

_C: Any = torch._C
# torch says which ops autocast handles on CUDA, but not how. These run in 16 bits or in their widest operand's dtype,
# and all the others in float32.
_NARROW = {
    *("mm", "bmm", "mv", "matmul", "addmm", "addbmm", "baddbmm", "addmv", "addr", "linear", "einsum", "prelu"),
    *("chain_matmul", "linalg_multi_dot", "linalg_vecdot", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "conv_tbc"),
    *("convolution", "_convolution", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
_WIDEST = {
    "addcdiv",
    "addcmul",
    "atan2",
    "bilinear",
    "cross",
    "dot",
    "vdot",
    "grid_sampler",
    "index_put",
    "scatter_add",
    "tensordot",
}
_REFUSED = "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.device.type == "sim" and tensor.is_floating_point() and tensor.dtype != torch.float64


def _cast(op: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if name == "binary_cross_entropy":
        raise RuntimeError(f"{_REFUSED} Use binary_cross_entropy_with_logits.")
    with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)):
        dtypes = {leaf.dtype for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and _is_eligible(leaf)}
        narrow = name in _NARROW or (name in _WIDEST and torch.float32 not in dtypes)
        dtype = torch.get_autocast_dtype("cuda") if narrow else torch.float32
        args, kwargs = tree_map_only(Tensor, lambda t: t.to(dtype) if _is_eligible(t) else t, (args, kwargs))
        return op(*args, **kwargs)


def register() -> list[torch.library.Library]:
    casts, rest = (torch.library.Library(namespace, "IMPL", "AutocastPrivateUse1") for namespace in ("aten", "_"))
    rest.fallback(torch.library.fallthrough_kernel)
    for qualified in _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        namespace, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            casts.impl(overloaded, functools.partial(_cast, op, name))
    return [casts, rest]


def _for_both(setter: Callable[..., None]) -> Callable[..., None]:
    def call(*args: Any) -> None:
        if len(args) == 2 and args[0] not in ("cuda", "sim"):
            return setter(*args)
        setter("cuda", args[-1])
        return setter("sim", args[-1])

    return call


@contextlib.contextmanager
def following_cuda() -> Iterator[None]:
    """Switch the simulated device's autocast whenever CUDA's is switched."""
    with Patches() as patches:
        patches.wrap(torch, "set_autocast_enabled", _for_both)
        patches.wrap(torch, "set_autocast_dtype", _for_both)
        patches.replace(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        yield
