"""The simulated device. Its modules use private parts of torch, and are imported only when it is asked for."""

import contextlib
from collections.abc import Iterator

import torch

from ...compat import torch_messages
from ..backend import Backend
from . import stream

_BEYOND = f"{torch_messages.NO_SIM_KERNEL}|{torch_messages.NO_CUDA}"  # the code has reached for the real thing


class Unsimulated(RuntimeError):
    """What a real device could do, and this one cannot."""


def _find(ordinal: int | None) -> torch.device:
    from . import tensor

    tensor.register()
    tensor.check_engine()
    return torch.device("sim", 0)


@contextlib.contextmanager
def _scope(device: torch.device) -> Iterator[None]:
    from .redirect import cuda_to_sim
    from .triton import when_imported

    with cuda_to_sim(), when_imported():
        yield


def _refusal(error: BaseException) -> str | None:
    if isinstance(error, Unsimulated) or torch_messages.says(error, _BEYOND):
        return f"the simulated device cannot run this ({str(error).splitlines()[0][:120]}); check it on a real one"
    return None


SIM = Backend(
    find=_find,
    scope=_scope,
    refusal=_refusal,
    notes=("the device is simulated with CPU kernels: it finds placement faults, and no CUDA kernel ran",),
    synchronise=stream.synchronise,
    is_broken=stream.is_broken,
    autocast="cuda",
    shown_as="cuda",
    checks_gradient_devices=False,
)
