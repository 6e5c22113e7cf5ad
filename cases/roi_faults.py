"""Known ways to get ROI pooling wrong. Every case fails on purpose."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcheck_cli import Case
from gradcheck_cli.ops import roi_pool

from . import _references as references
from ._inputs import distinct


class ThnnMaxPool(torch.autograd.Function):
    def __init__(self, size: int) -> None:
        self.size = size

    def forward(self, crop: Tensor) -> Tensor:  # type: ignore[override]
        backend: Any = torch._thnn.type2backend[crop.type()]  # type: ignore[attr-defined]
        output, indices = crop.new(), crop.new().long()
        backend.SpatialAdaptiveMaxPooling_updateOutput(backend.library_state, crop, output, indices, self.size)
        return output


def case_thnn_back_end() -> Case:
    """An old-style Function, built on a back end that torch has removed."""

    def pool(features: Tensor, rois: Tensor, size: int) -> Tensor:
        crops = [features[n, :, y1 : y2 + 1, x1 : x2 + 1] for n, x1, y1, x2, y2 in rois.long().cpu().tolist()]
        return torch.stack([ThnnMaxPool(size)(crop) for crop in crops])

    rois = torch.tensor([[0.0, 1, 1, 4, 4]])
    return Case(pool, (distinct(1, 2, 6, 6), rois, 2), reference=references.roi_pool)


def case_boxes_scaled_in_place() -> Case:
    """`.float()` makes no copy of a tensor that is float32 already."""

    def pool(features: Tensor, rois: Tensor, size: int, scale: float) -> Tensor:
        boxes = rois.data.float()
        boxes[:, 1:].mul_(scale)
        return roi_pool(features, boxes, size)

    rois = torch.tensor([[0.0, 2, 2, 8, 8], [0, 0, 4, 10, 10]])
    return Case(pool, (distinct(1, 2, 6, 6), rois, 2, 0.5), reference=references.roi_pool)


def case_height_and_width_exchanged() -> Case:
    """Boxes are (x, y), and feature maps are (row, column). The gradient is right for the wrong pixels."""

    def pool(features: Tensor, rois: Tensor, size: int) -> Tensor:
        boxes = rois.long().cpu().tolist()
        crops = [features[n, :, x1 : x2 + 1, y1 : y2 + 1] for n, x1, y1, x2, y2 in boxes]
        return torch.stack([F.adaptive_max_pool2d(crop, size) for crop in crops])

    rois = torch.tensor([[0.0, 0, 2, 3, 5], [0, 1, 0, 4, 1]])
    return Case(pool, (distinct(1, 2, 6, 6), rois, 2), reference=references.roi_pool)


def case_box_outside_the_map() -> Case:
    """Slicing beyond the map raises nothing, and gives a crop with no pixels."""

    def pool(features: Tensor, rois: Tensor, size: int) -> Tensor:
        pooled = []
        for n, x1, y1, x2, y2 in rois.long().cpu().tolist():
            crop = features[n, :, y1 : y2 + 1, x1 : x2 + 1]
            pooled.append(F.adaptive_max_pool2d(crop, size))
        return torch.stack(pooled)

    rois = torch.tensor([[0.0, 1, 1, 4, 4], [0, 8, 1, 11, 4]])
    return Case(pool, (distinct(1, 2, 6, 6), rois, 2), reference=references.roi_pool)
