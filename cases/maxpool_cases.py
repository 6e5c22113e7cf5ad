"""`last_index_max_pool2d` at its edges. Every case passes."""

import torch

from gradcheck_cli import Case
from gradcheck_cli.ops import last_index_max_pool2d

from . import _references as references
from ._inputs import distinct


def case_overlapping_windows() -> Case:
    arguments = (distinct(2, 2, 7, 6), 3, 2, 1)
    return Case(last_index_max_pool2d, arguments, reference=references.last_index_max_pool2d, order=2)


def case_ties() -> Case:
    """Finite differences cannot judge a tie, so the reference does: the last maximum gets the gradient."""
    image = torch.tensor([[[2.0, 2, 1, 1, 0, 3], [2, 0, 1, 1, 4, 2]]], requires_grad=True)
    options = {"return_indices": True}
    return Case(last_index_max_pool2d, (image, 2), kwargs=options, reference=references.last_index_max_pool2d)


def case_padding_around_negative_values() -> Case:
    image = (distinct(1, 2, 4, 5).detach() - 2).requires_grad_()
    return Case(last_index_max_pool2d, (image, 2, 2, 1), reference=references.last_index_max_pool2d)


def case_dilation_and_ceil_mode() -> Case:
    arguments = (distinct(1, 2, 8, 7), (3, 2))
    options = {"stride": (2, 3), "dilation": 2, "ceil_mode": True}
    return Case(last_index_max_pool2d, arguments, kwargs=options, reference=references.last_index_max_pool2d)


def case_channels_last() -> Case:
    image = distinct(1, 5, 5, 3).detach().permute(0, 3, 1, 2).requires_grad_()
    return Case(last_index_max_pool2d, (image, 3, 1), reference=references.last_index_max_pool2d)
