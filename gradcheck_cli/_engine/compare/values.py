"""Storing a tensor's values, and giving them to a tensor of another run, whatever its dtype, device or sharding."""

import hashlib
import zlib

import numpy as np
import torch
from torch import Tensor

from ..._runs.logs import Array
from ..hooks.distributed import is_dtensor, local_shard
from ..parting.sketches import as_real
from ..util.precision import dtype_name

HEADROOM = 2.0**14  # the largest element of a gradient, once it is scaled for float16


def whole(tensor: Tensor) -> Tensor:
    """Every rank has to call this for a sharded tensor."""
    return as_real(tensor.detach().full_tensor() if is_dtensor(tensor) else tensor).cpu()  # type: ignore[attr-defined]


def assign(target: Tensor, values: Tensor) -> None:
    """Write to a tensor unseen by autograd. A sparse one keeps its pattern."""
    values = values.reshape(*target.shape, *[2] * target.is_complex())
    values = (torch.view_as_complex(values.float()) if target.is_complex() else values).to(target.device, target.dtype)
    if is_dtensor(target):
        from torch.distributed.tensor import distribute_tensor

        shard = distribute_tensor(values, target.device_mesh, target.placements, src_data_rank=None)  # type: ignore[attr-defined]
        local_shard(target).data.copy_(local_shard(shard))
    else:
        target.data.copy_(values.sparse_mask(target.coalesce()) if target.is_sparse else values)


def exactly(values: Tensor) -> dict[str, Array]:
    """NumPy has no bfloat16, so the key is the dtype and the array holds the bytes."""
    return {dtype_name(values.dtype): values.contiguous().flatten().view(torch.uint8).numpy()}


def from_exact(stored: dict[str, Array]) -> Tensor:
    ((dtype, data),) = stored.items()
    return torch.from_numpy(data.copy()).view(getattr(torch, dtype))


def digest(values: Tensor) -> str | None:
    if not values.numel() or bool((values == values.flatten()[0]).all()):
        return None
    (data,) = exactly(values).values()
    return hashlib.sha1(data.data, usedforsecurity=False).hexdigest()[:16]


def roughly(gradient: Tensor, loss_scale: float) -> dict[str, Array]:
    """Keep one byte of each element: the sign, the exponent and two more bits of a float16."""
    scale = float(torch.linalg.vector_norm(gradient, torch.inf)) / HEADROOM or 1.0
    bits = (gradient.flatten().to(torch.promote_types(gradient.dtype, torch.float32)) / scale).half().view(torch.int16)
    return {
        "bytes": bits.add_(128).bitwise_right_shift_(8).to(torch.int8).numpy(),
        "scale": np.array([scale / loss_scale]),
    }


def from_rough(stored: dict[str, Array], loss_scale: float) -> Tensor:
    bits = torch.from_numpy(stored["bytes"].astype(np.int16)).bitwise_left_shift_(8)
    return bits.view(torch.float16).float().mul_(float(stored["scale"][0]) * loss_scale)


def disturbance(shape: torch.Size, size: float, key: str) -> Tensor:
    """Return factors near 1 that differ from it by `size` in the mean square. A checkpoint gets the same ones again."""
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    spread = size * 3**0.5
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(1 - spread, 1 + spread, generator=generator)
