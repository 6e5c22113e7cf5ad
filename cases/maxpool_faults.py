"""Known ways to get the last-index max pool wrong. Every case fails on purpose."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcheck_cli import Case
from gradcheck_cli.ops import last_index_max_pool2d

from . import _references as references
from ._inputs import distinct


def case_int64_kernel_given_floats() -> Case:
    """Written and tested on integer images, with an output buffer to match."""

    def pool(image: Tensor, kernel: int) -> Tensor:
        _, indices = last_index_max_pool2d(image, kernel, return_indices=True)
        maxima = image.flatten(2).gather(2, indices.flatten(2)).flatten()
        output = torch.zeros(indices.numel(), dtype=torch.int64, device=image.device)
        output = output.index_copy(0, torch.arange(len(output), device=image.device), maxima)
        return output.view(indices.shape)

    return Case(pool, (distinct(1, 2, 4, 4), 2), reference=references.last_index_max_pool2d)


def case_first_index_kept() -> Case:
    """The values are right. Only the reference can tell that a tie's gradient went to the wrong pixel."""

    def pool(image: Tensor, kernel: int) -> Tensor:
        return F.max_pool2d(image, kernel)

    image = torch.tensor([[[[2.0, 2, 1, 3], [2, 0, 4, 2]]]], requires_grad=True)
    return Case(pool, (image, 2), reference=references.last_index_max_pool2d)


def case_running_maximum_starts_at_zero() -> Case:
    """Right after a ReLU, and wrong for a window of negative values."""

    def pool(image: Tensor, kernel: int) -> Tensor:
        best = torch.zeros_like(image[..., ::kernel, ::kernel])
        for i in range(kernel):
            for j in range(kernel):
                tap = image[..., i::kernel, j::kernel]
                best = torch.where(tap >= best, tap, best)
        return best

    image = torch.tensor([[[[1.0, 2, -4, -3], [3, -1, -2, -5]]]], requires_grad=True)
    return Case(pool, (image, 2), reference=references.last_index_max_pool2d)


class OutputShapedBuffer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, kernel: int) -> Tensor:
        output, indices = last_index_max_pool2d(image, kernel, return_indices=True)
        ctx.save_for_backward(indices)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (indices,) = ctx.saved_tensors
        gradient = upstream.new_zeros(upstream.shape)
        gradient.flatten(2).scatter_add_(2, indices.flatten(2), upstream.flatten(2))
        return gradient, None


def case_gradient_shaped_like_the_output() -> Case:
    """The indices point into the image, which is larger than the buffer."""
    return Case(OutputShapedBuffer.apply, (distinct(1, 2, 4, 4), 2), reference=references.last_index_max_pool2d)


class AssigningBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, kernel: int, stride: int) -> Tensor:
        output, indices = last_index_max_pool2d(image, kernel, stride, return_indices=True)
        ctx.save_for_backward(indices)
        ctx.shape = image.shape
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (indices,) = ctx.saved_tensors
        gradient = upstream.new_zeros(ctx.shape)
        gradient.flatten(2).scatter_(2, indices.flatten(2), upstream.flatten(2))
        return gradient, None, None


def case_assignment_where_windows_overlap() -> Case:
    """A pixel that wins several windows is owed the sum of their gradients."""
    return Case(AssigningBackward.apply, (distinct(1, 2, 5, 5), 3, 1), reference=references.last_index_max_pool2d)


class TwoByTwoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, kernel: int) -> Tensor:
        ctx.save_for_backward(image)
        ctx.kernel = kernel
        return last_index_max_pool2d(image, kernel)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (image,) = ctx.saved_tensors
        _, indices = last_index_max_pool2d(image, 2, stride=ctx.kernel, return_indices=True)
        gradient = upstream.new_zeros(image.shape)
        gradient.flatten(2).scatter_add_(2, indices.flatten(2), upstream.flatten(2))
        return gradient, None


def case_window_hard_coded_in_backward() -> Case:
    """Backward searches a 2×2 window, whatever forward used."""
    return Case(TwoByTwoBackward.apply, (distinct(1, 3, 6, 6), 3), reference=references.last_index_max_pool2d)
