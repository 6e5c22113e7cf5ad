"""NVIDIA's GPUs."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._model.settings import UsageError
from ..compat.patching import Patches
from ..compat.torch_private import flags_unfrozen
from .backend import USE_SIM, Backend

_TRITON_DOT = "TRITON_F32_DEFAULT"  # the precision of a `tl.dot` that names none


def _find(ordinal: int | None) -> torch.device:
    """It must not start CUDA, since a script may still set CUDA_VISIBLE_DEVICES, or fork."""
    if not torch.backends.cuda.is_built():
        raise UsageError(f"there is no CUDA device: torch {torch.__version__} is a CPU-only build. {USE_SIM}")
    if not (count := torch.cuda.device_count()):
        raise UsageError(f"there is no CUDA device: torch found no NVIDIA driver, or no visible GPU. {USE_SIM}")
    if ordinal is None:
        ordinal = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if ordinal >= count:
        raise UsageError(f"there is no cuda:{ordinal}: the ordinals here run from 0 to {count - 1}. {USE_SIM}")
    return torch.device("cuda", ordinal)


def _scope(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.index or torch.cuda.is_initialized() else contextlib.nullcontext()


def _environment(device: torch.device) -> dict[str, str]:
    return {"gpu": torch.cuda.get_device_name(device)} if torch.cuda.is_initialized() else {}


class SharedGpu(RuntimeError):
    """Ranks that share a GPU have only gloo, which cannot send a CUDA tensor."""


def _refusal(error: BaseException) -> str | None:
    is_ours = isinstance(error, SharedGpu)
    return "to send a CUDA tensor takes a GPU for each rank; use fewer ranks, or --device sim" if is_ours else None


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


def _with_a_cache_of_its_own(run: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel's cache in memory ignores that variable, so what is compiled without TF32 has to be kept apart."""

    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        with Patches() as patches:
            caches = vars(kernel).setdefault("gradcheck_cli_caches", defaultdict(kernel.create_binder))
            patches.replace(kernel, "device_caches", caches)
            return run(kernel, *args, **kwargs)

    return launch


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
    with contextlib.suppress(RuntimeError):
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
            if kernel_class := getattr(sys.modules.get("triton"), "JITFunction", None):
                patches.wrap(kernel_class, "run", _with_a_cache_of_its_own)
            yield
    finally:
        with flags_unfrozen():
            torch.set_float32_matmul_precision(matmul)
            backends.cudnn.allow_tf32 = cudnn
            for owner, value in zip(owners, new, strict=True):
                owner.fp32_precision = value


CUDA = Backend(
    free_bytes=lambda device: torch.cuda.mem_get_info(device)[0],
    give_back=lambda: torch.cuda.empty_cache(),
    find=_find,
    scope=_scope,
    refusal=_refusal,
    exact_arithmetic=without_tf32,
    synchronise=_synchronise,
    warm_up=_warm_up,
    in_use=_in_use,
    autocast="cuda",
    is_broken=_is_broken,
    environment=_environment,
    notes_on_checks=("TF32 was switched off for the check, except where the code itself asks for it as it runs",),
)


def uses_tf32(*, in_cudnn: bool) -> bool:
    """Whether float32 products keep only 10 bits. `in_cudnn` says that the model has convolutions or RNNs."""
    backends: Any = torch.backends
    flags = [backends.cuda.matmul, *([backends.cudnn.conv, backends.cudnn.rnn] if in_cudnn else [])]
    return any(one.fp32_precision == "tf32" for one in flags)
