"""The Functions around the example extensions in csrc/. Each is built for the first case that needs it."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli import Case

from . import _references as references
from ._inputs import distinct


@functools.cache
def _extension(source: str) -> Any:
    from torch.utils.cpp_extension import load

    path = Path(__file__).with_name("csrc") / source
    return load(f"gradcheck_example_{path.stem}", [str(path)], extra_cflags=["-fopenmp"])


def psroi_case(boxes: list[list[float]], fault: str = "") -> Case:
    extension = _extension("psroi.cu")

    class CudaPsRoiPool(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, scores: Tensor, rois: Tensor, size: int) -> Any:
            ctx.save_for_backward(scores, rois)
            return extension.forward(scores, rois, size)

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> Any:
            return extension.backward(upstream, *ctx.saved_tensors, fault), None, None

    scores, rois = torch.randn(1, 8, 6, 7, requires_grad=True), torch.tensor(boxes, dtype=torch.float32)
    return Case(CudaPsRoiPool.apply, (scores, rois, 2), reference=references.psroi_pool, keep=("rois",))


def maxpool_case(window: int, stride: int, backward: str = "backward") -> Case:
    extension = _extension("maxpool.cpp")

    class CppMaxPool(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, images: Tensor, window: int, stride: int) -> Any:
            maxima, ctx.indices = extension.forward(images, window, stride)
            ctx.shape = images.shape
            return maxima

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> Any:
            return getattr(extension, backward)(upstream, ctx.indices, ctx.shape), None, None

    return Case(CppMaxPool.apply, (distinct(1, 2, 5, 6), window, stride), reference=references.last_index_max_pool2d)
