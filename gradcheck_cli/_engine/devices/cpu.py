"""The host."""

import contextlib
import os
import traceback

import torch

from ..compat import torch_messages
from . import native
from .backend import Backend
from .cuda import without_tf32

_CUDA_PACKAGE = os.path.join(os.path.dirname(torch.cuda.__file__), "")


def _refusal(error: BaseException) -> str | None:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    wants_cuda = files and (files[-1].startswith(_CUDA_PACKAGE) or torch_messages.says(error, torch_messages.NO_CUDA))
    if wants_cuda and not torch.cuda.is_available():
        return "the code asks for CUDA, and this machine has no GPU; run it with --device sim, which stands in for one"
    return native.refusal(error)


def _exact_arithmetic() -> contextlib.AbstractContextManager[None]:
    """Switch TF32 off if torch has CUDA, since a case on the CPU may make CUDA tensors of its own."""
    return without_tf32() if torch.backends.cuda.is_built() else contextlib.nullcontext()


CPU = Backend(
    find=lambda ordinal: torch.device("cpu"),
    refusal=_refusal,
    exact_arithmetic=_exact_arithmetic,
    is_host=True,
    survives_bad_kernels=True,
    autocast="cpu",
)
