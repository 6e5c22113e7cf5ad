"""On the simulated device gloo stands in for NCCL, and each rank's own GPU is the one that there is."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...compat.patching import Patches
from ...util import source
from ...util.trees import tensors_in

dist: Any = torch.distributed
_gpu_only = weakref.WeakSet[Any]()  # the groups that would have no backend for the CPU
_COLLECTIVES = (
    *("all_reduce", "broadcast", "reduce", "gather", "scatter", "send", "recv", "all_to_all", "all_to_all_single"),
    *("all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor"),
)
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


def _noting_nccl(make: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that makes a group, to remember whether NCCL alone was asked for."""

    @functools.wraps(make)
    def call(*args: Any, **kwargs: Any) -> Any:
        backend = inspect.signature(make).bind(*args, **kwargs).arguments.get("backend")
        inherits = backend is None and dist.is_initialized() and dist.group.WORLD in _gpu_only
        group = make(*args, **kwargs)
        made = dist.group.WORLD if group is None else group
        if (inherits or str(backend).lower() in ("nccl", "cuda:nccl")) and isinstance(made, dist.ProcessGroup):
            _gpu_only.add(made)
        return group

    return call


def _refusing_the_cpu(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _gpu_only and source.called_by_user() and any(tensor.is_cpu for tensor in tensors_in(args, kwargs)):
            group = inspect.signature(collective).bind(*args, **kwargs).arguments.get("group")
            if (group or dist.group.WORLD) in _gpu_only:
                raise RuntimeError("No backend type associated with device type cpu")
        return collective(*args, **kwargs)

    return call


@contextlib.contextmanager
def over_gloo() -> Iterator[None]:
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
        for name in ("init_process_group", "new_group"):
            patches.wrap(dist, name, _noting_nccl)
        for name in _COLLECTIVES:
            patches.wrap(dist, name, _refusing_the_cpu)
        # DDP has no timer for this device, and would say so on stderr.
        patches.replace(dist.Logger, "set_runtime_stats_and_log", lambda _: None)
        yield
