"""`select_mask_pairs` at its edges. Every case passes."""

import torch
from torch import Tensor

from gradcheck_cli import Case
from gradcheck_cli.ops import select_mask_pairs

from . import _references as references
from ._inputs import positives


def _case(weight_1: Tensor, weight_2: Tensor, order: int = 1) -> Case:
    samples, _, height, width = weight_1.shape
    mask_1, mask_2 = (torch.randn(samples, 9, height, width, requires_grad=True) for _ in range(2))
    arguments = (mask_1, weight_1, mask_2, weight_2, 5)
    return Case(select_mask_pairs, arguments, reference=references.select_mask_pairs, order=order)


def case_unequal_counts() -> Case:
    weight_1 = positives(3, 4, [(0, 1), (1, 3), (2, 0)], [(2, 3)])
    weight_2 = positives(3, 4, [(1, 1), (2, 2)], [(0, 0), (1, 2)])
    return _case(weight_1, weight_2, order=2)


def case_one_position() -> Case:
    return _case(positives(3, 3, [(1, 2)]), positives(3, 3, [(2, 0)]))


def case_a_sample_without_a_pair() -> Case:
    return _case(positives(2, 3, [(0, 0)], [(1, 1), (1, 2)]), positives(2, 3, [], [(0, 2), (1, 0)]))


def case_no_position() -> Case:
    return _case(positives(2, 2, [(0, 1)]), positives(2, 2, []))


def case_weights_other_than_one() -> Case:
    return _case(torch.tensor([[[[-1, 1], [0.5, 1]]]]), torch.tensor([[[[1.0, 2], [1, 1]]]]))
