"""Hearing of collectives, and the private parts of torch.distributed that the checks use."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..compat.capabilities import Feature, require
from ..compat.patching import wrapped
from ..compat.torch_modes import untraced
from ..util import source
from ..util.source import Site
from ..util.trees import tensors_in

_C: Any = torch._C
# The dispatcher's operators, by the names that users call them by.
_COLLECTIVES = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_"), "all_reduce"),
    **dict.fromkeys(
        ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"), "all_gather"
    ),
    **dict.fromkeys(("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"), "reduce_scatter"),
    **dict.fromkeys(("alltoall_", "alltoall_base_"), "all_to_all"),
    **dict.fromkeys(("gather_", "gather_into_tensor_"), "gather"),
    **dict.fromkeys(("recv_", "recv_any_source_"), "recv"),
    **dict.fromkeys(("barrier", "monitored_barrier_"), "barrier"),
    **{"broadcast_": "broadcast", "reduce_": "reduce", "scatter_": "scatter", "send": "send"},
}


@dataclass(frozen=True)
class CollectiveCall:
    """A collective that is about to run."""

    name: str
    ranks: tuple[int, ...]  # of its group, in the world's numbering
    given: list[Tensor]
    written: list[Tensor]
    site: Site | None


Hearer = Callable[[CollectiveCall], None]
_hearers: list[Hearer] = []
_guards: list[Hearer] = []


@contextlib.contextmanager
def hearing_collectives(hearer: Hearer, *, alone: bool = False, is_guard: bool = False) -> Iterator[None]:
    """Call `hearer` before each collective, also one that C++ launches, as DDP's are.

    An error that it raises takes the collective's place. With `alone`, earlier hearers but guards hear nothing.
    """
    library = None if _hearers or _guards else _route_collectives()
    own = _guards if is_guard else _hearers
    outer = own[:]
    own[:] = [hearer] if alone else [*outer, hearer]
    try:
        yield
    finally:
        own[:] = outer
        if library is not None:
            library._destroy()


def _route_collectives() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name, spoken in _COLLECTIVES.items():
        if packet := getattr(torch.ops.c10d, name, None):
            kernel = functools.partial(_heard, packet.default, spoken)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _heard(operator: Any, name: str, keys: Any, *args: Any) -> Any:
    with untraced():
        named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        ranks = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(named["process_group"])))
        given = next((value for key, value in named.items() if key.startswith("input")), args[0])
        written = [] if name == "send" else tensors_in(args[:1])
        launch = CollectiveCall(name, ranks, tensors_in([given]), written, source.here())
        for hearer in (*_guards, *_hearers):
            hearer(launch)
        return operator.redispatch(keys.remove(_C.DispatchKey.BackendSelect), *args)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def connect(store: Any, prefix: str) -> Any:
    """Open a connection of our own to a store, since a wait holds up every other use of one."""
    return _C._distributed_c10d.PrefixStore(prefix, store.clone())


def on_joining(joined: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    """Call `joined` whenever the process has a new default group, whichever way it made that."""

    def updating(update: Callable[[Any], None], group: Any) -> None:
        update(group)
        if group is not None:
            joined()

    return wrapped(dist.distributed_c10d, "_update_default_pg", lambda update: functools.partial(updating, update))


def backward_pass() -> int:
    """Return the number of the backward pass that this thread is running, or -1."""
    return int(_C._current_graph_task_id())


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def mesh_ranks(tensor: Any) -> tuple[int, ...]:
    return tuple(sorted(tensor.device_mesh.mesh.flatten().tolist()))


def local_shard(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this rank holds. An op on a DTensor itself may wait for the other ranks."""
    if is_dtensor(tensor):
        require(Feature.DTENSORS)
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def is_replicated_on(tensor: Any, rank: int) -> bool:
    return rank in mesh_ranks(tensor) and all(placement.is_replicate() for placement in tensor.placements)


def is_inside_ddp() -> bool:
    """Whether the forward of a DistributedDataParallel is running, or a backward pass that may repeat a part of it."""
    return DistributedDataParallel._active_ddp_module is not None or backward_pass() != -1
