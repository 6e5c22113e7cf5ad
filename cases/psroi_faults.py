"""Known ways to get position-sensitive ROI pooling wrong. Every case fails or warns on purpose."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli import Case
from gradcheck_cli.ops import psroi_pool, roi_pool

from . import _references as references
from ._inputs import distinct


def _case(pool: Callable[..., Tensor], dtype: torch.dtype = torch.float32) -> Case:
    scores = torch.randn(1, 8, 6, 6, dtype=dtype, requires_grad=True)
    rois = torch.tensor([[0, 0, 0, 3, 3], [0, 2, 1, 5, 4], [0, 1, 2, 4, 5]], dtype=dtype)
    return Case(pool, (scores, rois, 2), reference=references.psroi_pool)


class ForwardOnlyPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, rois: Tensor, size: int) -> Tensor:
        return psroi_pool(scores, rois, size)


def case_no_backward() -> Case:
    """Autograd records nothing inside a Function's forward, so the Function needs a backward of its own."""
    return _case(ForwardOnlyPool.apply)


class StatefulPool(torch.autograd.Function):
    def __init__(self, size: int) -> None:
        self.size = size

    def forward(self, scores: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        self.rois, self.shape = rois, scores.shape
        return psroi_pool(scores, rois, self.size)

    def backward(self, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        with torch.enable_grad():
            scores = upstream.new_zeros(self.shape).requires_grad_()
            return torch.autograd.grad(psroi_pool(scores, self.rois, self.size), scores, upstream)[0], None


def case_state_on_self() -> Case:
    """An old-style Function: constructed, then called, with its state on the instance."""

    def pool(scores: Tensor, rois: Tensor, size: int) -> Tensor:
        output: Tensor = StatefulPool(size)(scores, rois)
        return output

    return _case(pool)


def case_returns_data() -> Case:
    """`.data` has the output's values and none of its history."""

    def pool(scores: Tensor, rois: Tensor, size: int) -> Tensor:
        output = psroi_pool(scores, rois, size)
        return output.data

    return _case(pool)


def case_not_position_sensitive() -> Case:
    """Each bin should average its own channel of the group. This is differentiable, and a different op."""

    def pool(scores: Tensor, rois: Tensor, size: int) -> Tensor:
        pooled = roi_pool(scores, rois, size)
        return pooled.view(len(rois), -1, size * size, size, size).mean(dim=2)

    rois = torch.tensor([[0.0, 0, 0, 3, 3], [0, 2, 1, 5, 4]])
    return Case(pool, (distinct(1, 8, 6, 6), rois, 2), reference=references.psroi_pool)


def case_keepdim_mean_into_a_slice() -> Case:
    """Assignment drops leading dimensions of size 1, so this works for one ROI only."""

    def pool(scores: Tensor, rois: Tensor, size: int) -> Tensor:
        crops = torch.stack([scores[n, :, y : y + 4, x : x + 4] for n, x, y, _, _ in rois.long().cpu().tolist()])
        output = scores.new_zeros(len(rois), scores.shape[1] // size**2, size, size)
        for i, j in itertools.product(range(size), repeat=2):
            cell = crops[:, i * size + j :: size**2, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2]
            output[:, :, i, j] = cell.flatten(2).transpose(1, 2).mean(dim=1, keepdim=True)
        return output

    return _case(pool)


def case_float32_output_buffer() -> Case:
    """The buffer takes the default dtype, whatever the scores have."""

    def pool(scores: Tensor, rois: Tensor, size: int) -> Tensor:
        output = torch.zeros(len(rois), scores.shape[1] // size**2, size, size, device=scores.device)
        for k in range(len(rois)):
            output[k] = psroi_pool(scores, rois[k : k + 1], size)[0]
        return output

    return _case(pool, torch.float64)
