"""`sampled_cross_entropy3d` at its edges. Every case passes."""

import torch
from torch import Tensor

from gradcheck_cli import Case
from gradcheck_cli.ops import sampled_cross_entropy3d

from . import _references as references
from ._inputs import scene

CLASSES = 4


def _case(target: Tensor, order: int = 1, **options: object) -> Case:
    logits = torch.randn(len(target), CLASSES, *target.shape[1:], requires_grad=True)
    reference = references.sampled_cross_entropy3d
    return Case(sampled_cross_entropy3d, (logits, target), kwargs=options, reference=reference, order=order)


def case_sampled_empty_voxels() -> Case:
    return _case(scene(2, 2, 3, 4, classes=CLASSES), order=2)


def case_class_weights_and_ignored_labels() -> Case:
    target = scene(1, 3, 3, 4, classes=CLASSES).to(torch.uint8)
    target[0, 1] = 255
    return _case(target, weight=torch.tensor([0.25, 1, 2, 0.5]))


def case_fewer_empty_voxels_than_asked_for() -> Case:
    return _case(scene(1, 2, 2, 3, classes=CLASSES), empty_ratio=10.0, reduction="sum")


def case_one_occupied_voxel() -> Case:
    return _case(scene(1, 1, 2, 2, classes=CLASSES), empty_ratio=0.5)


def case_every_voxel_ignored() -> Case:
    return _case(torch.full((1, 2, 2, 2), 255))
