"""Where ranks find each other. Whatever is opened here listens on the loopback interface alone."""

import contextlib
import os
import socket
import sys
from typing import Any

import torch
import torch.distributed

from ..._model.settings import UsageError
from ..devices.cuda import SharedGpu
from ..hooks import distributed
from .link import PATIENCE, Link

dist: Any = torch.distributed  # which has no TCPStore in a build without it
LOOPBACK = "127.0.0.1"
_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_stores: list[Any] = []  # a store serves for as long as it lives
_for_good = contextlib.ExitStack()


def open_store() -> int:
    """Returns its port. Left to itself, a TCPStore would listen on every interface."""
    if not dist.is_available():
        raise UsageError(f"several ranks need torch.distributed, and torch {torch.__version__} was built without it")
    listener = socket.create_server((LOOPBACK, 0))
    port: int = listener.getsockname()[1]
    _stores.append(
        dist.TCPStore(LOOPBACK, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
    )
    return port


def pose_as_launched(rank: int, size: int, port: int) -> None:
    """Set the variables that `torchrun --standalone` would, with that store in the place of its agent's."""
    numbers = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
        **{"GROUP_WORLD_SIZE": 1, "MASTER_PORT": port},
    }
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(MASTER_ADDR=LOOPBACK, GLOO_SOCKET_IFNAME=_INTERFACE, NCCL_SOCKET_IFNAME=_INTERFACE)
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RUN_ID=f"gradcheck-{port}", ROLE_NAME="default")
    wait_in_collectives()


def wait_in_collectives() -> None:
    """NCCL returns before a collective completes. A rank that only waits would then seem stuck at some later line."""
    os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")


def launchers_store() -> Any:
    """A new connection to the store of whatever started this rank."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), None, False, PATIENCE)


def join(rank: int, size: int, port: int, device: str) -> tuple[Link, str]:
    """Make the process group of a case file. Returns this rank's link to the others, and its device."""
    pose_as_launched(rank, size, port)
    backend = "gloo"
    if device == "cuda" and torch.cuda.device_count() >= size and dist.is_nccl_available():
        backend, device = "cpu:gloo,cuda:nccl", f"cuda:{rank}"
        torch.cuda.set_device(device)
    elif device.startswith("cuda"):
        _for_good.enter_context(distributed.hearing_collectives(_refuse_to_send_from_a_gpu, is_guard=True))
    dist.init_process_group(backend, store=launchers_store(), rank=rank, world_size=size, timeout=PATIENCE)
    return Link(launchers_store(), "gradcheck", rank, range(size)), device


def _refuse_to_send_from_a_gpu(call: distributed.CollectiveCall) -> None:
    if call.name in ("send", "recv") and any(tensor.is_cuda for tensor in call.given):
        raise SharedGpu
