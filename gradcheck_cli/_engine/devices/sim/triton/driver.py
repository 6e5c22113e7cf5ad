"""Standing in for Triton's GPU driver, and taking over its launches."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import triton

from ....compat.patching import Patches
from ... import blanks
from .. import Unsimulated, UnsupportedTriton

MULTIPROCESSORS = 4  # time follows the number of programs, and many kernels launch some for each


def _refuse(reason: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsimulated(reason)

    return refuse


def _driver() -> SimpleNamespace:
    from .compiler import MAX_SHARED_BYTES, TARGET

    properties = {
        "max_shared_mem": MAX_SHARED_BYTES,
        "max_num_regs": 2**16,
        "multiprocessor_count": MULTIPROCESSORS,
        "warpSize": TARGET.warp_size,
    }
    return SimpleNamespace(
        get_current_target=lambda: TARGET,
        get_current_device=lambda: 0,
        set_current_device=lambda device: None,
        get_current_stream=lambda device=None: 0,
        get_device_capability=lambda device=None: divmod(TARGET.arch, 10),
        get_active_torch_device=lambda: torch.device("cuda", 0),
        get_device_interface=lambda: torch.cuda,
        get_benchmarker=lambda: _refuse("it cannot time a kernel"),
        get_empty_cache_for_benchmark=_refuse("it cannot time a kernel"),
        is_active=lambda: True,
        utils=SimpleNamespace(get_device_properties=lambda device=None: dict(properties)),
    )


@contextlib.contextmanager
def attached() -> Iterator[None]:
    """Send every launch to the interpreter, and answer for the GPU's driver."""
    from triton.runtime.interpreter import InterpretedFunction

    from . import autotune, launch

    with Patches() as patches, blanks.marking():
        patches.replace(triton.runtime.driver, "_active", _driver())
        patches.set_item(vars(triton.knobs.runtime), "interpret", False)  # its setter would write to the environment
        patches.replace(InterpretedFunction, "run", _refuse("the kernel was defined under TRITON_INTERPRET=1"))
        patches.replace(triton.JITFunction, "run", launch.run)
        patches.replace(triton.runtime.Autotuner, "run", autotune.run)
        yield


@contextlib.contextmanager
def refusing(reason: str) -> Iterator[None]:
    """Refuse every launch, by whichever of its two ways in this version of Triton still has."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedTriton(reason)

    with Patches() as patches:
        for name in ("__getitem__", "run"):
            if hasattr(triton.JITFunction, name):
                patches.replace(triton.JITFunction, name, refuse)
        yield
