"""Known ways to get the voxel cross-entropy wrong. Every case fails on purpose."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcheck_cli import Case

from . import _references as references
from ._inputs import scene

CLASSES = 4
IGNORED = 255


def _case(loss: Callable[[Tensor, Tensor], Tensor], ignored_layers: int = 1) -> Case:
    """No fault here is in the sampling, so these losses and their reference keep every empty voxel."""

    def reference(logits: Tensor, target: Tensor) -> Tensor:
        return references.sampled_cross_entropy3d(logits, target, empty_ratio=target.numel())

    target = scene(1, 3, 2, 4, classes=CLASSES)
    target[:, :ignored_layers] = IGNORED
    return Case(loss, (torch.randn(1, CLASSES, 3, 2, 4, requires_grad=True), target), reference=reference)


def case_mask_repeated_the_wrong_way() -> Case:
    """The scores are (voxels, classes), and `repeat` makes the mask (classes, voxels)."""

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        scores, labels = logits.permute(0, 2, 3, 4, 1).reshape(-1, CLASSES), target.flatten()
        kept = labels != IGNORED
        mask = kept.repeat(CLASSES, 1)
        return F.cross_entropy(scores[mask].view(-1, CLASSES), labels[kept])

    return _case(loss)


def case_mask_merely_reshaped() -> Case:
    """Reshaping that mask stops the error, and picks the wrong scores. Finite differences cannot tell."""

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        scores, labels = logits.permute(0, 2, 3, 4, 1).reshape(-1, CLASSES), target.flatten()
        kept = labels != IGNORED
        mask = kept.repeat(CLASSES, 1).view(-1, CLASSES)
        return F.cross_entropy(scores[mask].view(-1, CLASSES), labels[kept])

    return _case(loss)


def case_logits_permuted_but_not_the_target() -> Case:
    """The scores are listed in (W, H, D) order and the labels in (D, H, W) order. Finite differences cannot tell."""

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        scores = logits.permute(0, 4, 3, 2, 1).reshape(-1, CLASSES)
        return F.cross_entropy(scores, target.flatten(), ignore_index=IGNORED)

    return _case(loss)


def case_ignored_label_reaches_the_loss() -> Case:
    """torch's own `ignore_index` is -100 unless it is told otherwise."""

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        scores = logits.permute(0, 2, 3, 4, 1).reshape(-1, CLASSES)
        return F.cross_entropy(scores, target.flatten())

    return _case(loss)


def case_every_voxel_ignored() -> Case:
    """The mean of no voxels is 0 / 0."""

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        total = F.cross_entropy(logits, target, ignore_index=IGNORED, reduction="sum")
        return total / (target != IGNORED).sum()

    return _case(loss, ignored_layers=3)
