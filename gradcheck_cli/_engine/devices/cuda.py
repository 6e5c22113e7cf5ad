"""NVIDIA's GPUs."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..._model.settings import UsageError
from ..compat.patching import Patches
from ..compat.torch_private import flags_unfrozen
from .backend import USE_SIM, Backend

_TRITON_DOT = "TRITON_F32_DEFAULT"  # the precision of a `tl.dot` that names none


def _find(ordinal: int | None) -> torch.device:
    if not torch.backends.cuda.is_built():
        raise UsageError(f"there is no CUDA device: torch {torch.__version__} is a CPU-only build. {USE_SIM}")
    if not torch.cuda.is_available():
        raise UsageError(f"there is no CUDA device: torch found no NVIDIA driver, or no visible GPU. {USE_SIM}")
    ordinal, count = torch.cuda.current_device() if ordinal is None else ordinal, torch.cuda.device_count()
    if ordinal >= count:
        raise UsageError(f"there is no cuda:{ordinal}: the ordinals here run from 0 to {count - 1}. {USE_SIM}")
    return torch.device("cuda", ordinal)


def _synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _warm_up(device: torch.device) -> None:
    """Start CUDA, cuBLAS and cuDNN. They take gigabytes of the host's memory, which must not count as the case's."""
    ones = torch.ones(1, 1, 2, 2, device=device)
    torch.nn.functional.conv2d(ones @ ones, ones).item()


def _in_use() -> list[torch.device]:
    return [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []


def _is_broken() -> bool:
    """Whether a kernel has failed. From then on every CUDA call in the process fails."""
    try:
        _synchronise()
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Switch off TF32, which keeps only 10 bits of a float32, in torch and in Triton.

    torch has an old and a new set of flags, and mixing them makes reads raise.
    """
    backends: Any = torch.backends
    owners = [
        backends,
        backends.cudnn,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.cuda.matmul,
        backends.mkldnn.matmul,
    ]
    new = [owner.fp32_precision for owner in owners]
    matmul, cudnn = "highest", True
    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch 2.9 warns once of the old flags
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32
    with flags_unfrozen():
        owners[0].fp32_precision = owners[1].fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
    try:
        with Patches() as patches:
            patches.set_item(os.environ, _TRITON_DOT, "ieee")
            yield
    finally:
        with flags_unfrozen():
            torch.set_float32_matmul_precision(matmul)
            backends.cudnn.allow_tf32 = cudnn
            for owner, value in zip(owners, new, strict=True):
                owner.fp32_precision = value


CUDA = Backend(
    find=_find,
    scope=torch.cuda.device,
    exact_arithmetic=without_tf32,
    synchronise=_synchronise,
    warm_up=_warm_up,
    in_use=_in_use,
    autocast="cuda",
    is_broken=_is_broken,
    environment=lambda device: {"gpu": torch.cuda.get_device_name(device)},
    notes_on_checks=("TF32 was switched off for the check, except where the code itself asks for it as it runs",),
)


def uses_tf32(*, in_cudnn: bool) -> bool:
    """Whether float32 products keep only 10 bits. `in_cudnn` says that the model has convolutions or RNNs."""
    backends: Any = torch.backends
    flags = [backends.cuda.matmul, *([backends.cudnn.conv, backends.cudnn.rnn] if in_cudnn else [])]
    return any(one.fp32_precision == "tf32" for one in flags)
