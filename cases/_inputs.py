"""Inputs that several case files share."""

import math

import torch
from torch import Tensor


def distinct(*shape: int) -> Tensor:
    """Shuffled multiples of 1/32 around 0. No small step changes which is largest, and up to 512 fit in bfloat16."""
    count = math.prod(shape)
    return ((torch.randperm(count) - count // 2) / 32).view(shape).requires_grad_()


def positives(height: int, width: int, *samples: list[tuple[int, int]]) -> Tensor:
    """A (B, 1, H, W) weight that is 1 at each sample's listed positions and 0 elsewhere."""
    weight = torch.zeros(len(samples), 1, height, width)
    for sample, positions in enumerate(samples):
        for y, x in positions:
            weight[sample, 0, y, x] = 1
    return weight


def scene(*shape: int, classes: int) -> Tensor:
    """Voxel labels in which every fifth voxel is occupied, by each class in turn, and the rest are empty."""
    labels = torch.zeros(math.prod(shape), dtype=torch.int64)
    occupied = labels[::5]
    occupied += torch.arange(len(occupied)) % (classes - 1) + 1
    return labels.view(shape)
