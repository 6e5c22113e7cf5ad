"""On the simulated device gloo stands in for NCCL, and each rank's own GPU is the one that there is."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...compat.patching import Patches

# By the name of the argument, which means the same in each of the functions that are adapted.
_CHANGES: dict[str, Callable[[Any], Any]] = {
    "backend": lambda backend: "gloo" if "nccl" in str(backend).lower() else backend,
    "device_type": lambda name: "sim" if name == "cuda" else name,
    "device_ids": lambda ids: ids and [0],
    **dict.fromkeys(("device_id", "output_device", "pg_options"), lambda _: None),
}


def _adapted(original: Callable[..., Any], **defaults: Any) -> Callable[..., Any]:
    """Wrap a function of torch.distributed so that it gets gloo and the simulated device in place of NCCL and CUDA.

    `defaults` replace arguments that are None or left out.
    """

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        given = bound.arguments
        given.update({name: _CHANGES[name](given[name]) for name in _CHANGES.keys() & given.keys()})
        given.update({name: value for name, value in defaults.items() if given.get(name) is None})
        return original(*bound.args, **bound.kwargs)

    return call


@contextlib.contextmanager
def over_gloo() -> Iterator[None]:
    dist: Any = torch.distributed
    if not dist.is_available():
        yield
        return
    places: list[tuple[Any, str, dict[str, Any]]] = [
        (dist, "init_process_group", {"backend": "gloo"}),
        (dist.device_mesh, "init_process_group", {"backend": "gloo"}),
        (dist, "new_group", {}),
        (dist.device_mesh.DeviceMesh, "__init__", {}),
        (DistributedDataParallel, "__init__", {}),
    ]
    with Patches() as patches:
        for owner, name, defaults in places:
            patches.wrap(owner, name, functools.partial(_adapted, **defaults))
        # DDP has no timer for this device, and would say so on stderr.
        patches.replace(dist.Logger, "set_runtime_stats_and_log", lambda _: None)
        yield
