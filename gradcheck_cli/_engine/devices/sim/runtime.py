"""What `torch.cuda` answers on the simulated device: it is one small GPU of compute capability 9.0."""

import contextlib
import functools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...compat.patching import Patches
from ...util import source
from . import Unsimulated, stream

NAME = "simulated device"
CAPABILITY = 9, 0
# Kernels launch a program for each multiprocessor, and an interpreter runs those one by one.
PROPERTIES = types.SimpleNamespace(
    name=NAME,
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    multi_processor_count=4,
    total_memory=80 * 2**30,
    warp_size=32,
    L2_cache_size=50 * 2**20,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
)
_STREAM = types.SimpleNamespace(cuda_stream=0, device=torch.device("cuda", 0), synchronize=stream.synchronise)


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


_ANSWERS: dict[str, Callable[..., Any]] = {
    "is_available": _constant(True),
    "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    "current_device": _constant(0),
    "get_device_name": _constant(NAME),
    "get_device_capability": _constant(CAPABILITY),
    "get_device_properties": _constant(PROPERTIES),
    "current_stream": _constant(_STREAM),
    "is_current_stream_capturing": _constant(False),
    "mem_get_info": _constant((PROPERTIES.total_memory,) * 2),
    "synchronize": lambda device=None: stream.synchronise(),
    **dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats"), _constant(None)),
}


def _for_users(original: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that the user's code gets `answer`, while torch's own goes on getting the truth."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (answer if source.called_by_user() else original)(*args, **kwargs)

    return call


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise Unsimulated("the code uses the CUDA runtime")


@contextlib.contextmanager
def answering() -> Iterator[None]:
    """Make `torch.cuda` describe the simulated device to the user's code, and refuse to start CUDA."""
    with Patches() as patches:
        for name, answer in _ANSWERS.items():
            patches.wrap(torch.cuda, name, functools.partial(_for_users, answer=answer))
        # `with torch.cuda.device(...)` has nothing to switch.
        for name in ("_exchange_device", "_maybe_exchange_device", "_get_device_index"):
            patches.replace(torch.cuda, name, _constant(0))
        patches.replace(torch.cuda, "is_bf16_supported", _constant(True))
        patches.replace(torch.cuda, "_lazy_init", _refuse)
        yield
