"""One `Backend` for each kind of device. The rest of the engine asks it, and never tests a device's type."""

import functools

import torch

from ..._model.settings import UsageError
from ..compat.torch_private import is_wrapper
from .backend import Backend
from .cpu import CPU
from .cuda import CUDA
from .mps import MPS
from .sim import SIM

__all__ = [
    "BACKENDS",
    "Backend",
    "any_is_broken",
    "autocast_types",
    "backend_of",
    "fits_in_memory",
    "in_use",
    "is_foreign",
    "resolve",
    "shown",
    "synchronise",
]

BACKENDS = {"cpu": CPU, "cuda": CUDA, "mps": MPS, "sim": SIM}
# A case may make tensors on a device that --device does not offer, such as meta.
_OTHER = Backend(find=CPU.find, is_host=True)

SURELY_FREE = 2**27  # bytes, which are not worth asking for
MEMORY_SHARE = 0.8  # of what is free


def resolve(name: str) -> torch.device:
    """Return the device of that name, or raise a UsageError that says why there is none. There is never a fallback."""
    kind, _, ordinal = name.partition(":")
    if kind not in BACKENDS:
        raise UsageError(f"unknown device {name!r}: choose cpu, cuda, cuda:N, mps or sim")
    return BACKENDS[kind].find(int(ordinal) if ordinal else None)


def backend_of(device: torch.device) -> Backend:
    return BACKENDS.get(_type_of(device), _OTHER)


@functools.cache
def _type_of(device: torch.device) -> str:
    """torch builds this string anew each time, and the trace asks for it with each op."""
    return device.type


def synchronise() -> None:
    """Wait for every device's kernels, so that an asynchronous error lands on the code that caused it."""
    for backend in BACKENDS.values():
        backend.synchronise()


def in_use() -> list[torch.device]:
    return [device for backend in BACKENDS.values() for device in backend.in_use()]


def shown(device: torch.device) -> torch.device:
    """The device as the user's code sees it."""
    return torch.device(backend_of(device).shown_as or device.type, device.index)


def fits_in_memory(needed: int, device: torch.device) -> bool:
    """Tell whether a check can take that many bytes there, and leave enough to everything else."""
    return needed < SURELY_FREE or needed <= MEMORY_SHARE * backend_of(device).free_bytes(device)


def any_is_broken() -> bool:
    return any(backend.is_broken() for backend in BACKENDS.values())


def autocast_types() -> list[str]:
    """Return the device types for which autocast is on."""
    kinds = dict.fromkeys(backend.autocast for backend in BACKENDS.values())
    return [kind for kind in kinds if kind and torch.is_autocast_enabled(kind)]


def is_foreign(tensor: torch.Tensor) -> bool:
    """Whether the tensor wraps other tensors, as a DTensor does. The simulated device's own do not count."""
    return is_wrapper(tensor) and not type(tensor).__module__.startswith(f"{__name__}.")
