"""The simulated device. Its modules use private parts of torch, and are imported only when it is asked for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...compat import capabilities, torch_messages
from .. import native
from ..backend import Backend
from . import stream, triton

_BEYOND = f"{torch_messages.NO_SIM_KERNEL}|{torch_messages.NO_CUDA}"  # the code has reached for the real thing


class Unsimulated(RuntimeError):
    """What a real device could do, and this one cannot."""


class UnsupportedTriton(Unsimulated):
    """The installed Triton does not work as we assume. The message is the whole reason."""


def _find(ordinal: int | None) -> torch.device:
    capabilities.require(capabilities.Feature.SIM)
    from . import tensor

    tensor.register()
    tensor.check_engine()
    return torch.device("sim", 0)


@contextlib.contextmanager
def _scope(device: torch.device) -> Iterator[None]:
    from .redirect import cuda_to_sim

    with cuda_to_sim(), triton.when_imported():
        yield


def _refusal(error: BaseException) -> str | None:
    """Return why an error is due to the simulation and not to the code, if it is."""
    if isinstance(error, UnsupportedTriton):
        return str(error)
    if reason := triton.refusal(error) or native.refusal(error):
        return reason
    if torch_messages.says(error, torch_messages.NO_SIM_HOOKS):
        return "the simulated device has no from_blob and no pinned memory in C++; check it on a real one"
    if isinstance(error, Unsimulated) or torch_messages.says(error, _BEYOND):
        return f"the simulated device cannot run this ({str(error).splitlines()[0][:120]}); check it on a real one"
    return None


def _reduce_tensor(tensor: Any) -> Any:
    attributes = {name: value for name, value in vars(tensor).items() if name != "host"}
    return _rebuild_tensor, (tensor.host.detach(), tensor.requires_grad), attributes, None, None, _set_attributes


def _rebuild_tensor(host: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    from .tensor import SimTensor

    return SimTensor(host).requires_grad_(requires_grad)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


SIM = Backend(
    reduce_tensor=_reduce_tensor,
    find=_find,
    scope=_scope,
    refusal=_refusal,
    notes=("the device is simulated with CPU kernels: it finds placement faults, and nothing ran on a GPU",),
    synchronise=stream.synchronise,
    is_broken=stream.is_broken,
    survives_bad_kernels=True,
    autocast="cuda",
    shown_as="cuda",
    checks_gradient_devices=False,
)
