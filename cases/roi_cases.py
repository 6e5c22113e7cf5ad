"""`roi_pool` at its edges. Every case passes."""

import torch

from gradcheck_cli import Case
from gradcheck_cli.ops import roi_pool

from . import _references as references
from ._inputs import distinct


def case_inner_boxes() -> Case:
    rois = torch.tensor([[0.0, 1, 1, 6, 4], [1, 2, 0, 7, 5]])
    return Case(roi_pool, (distinct(2, 2, 7, 9), rois, (2, 3)), reference=references.roi_pool, order=2)


def case_on_and_beyond_the_border() -> Case:
    rois = torch.tensor([[0.0, 0, 0, 6, 5], [0, -3, -2, 2, 3], [0, 5, 4, 12, 11], [0, 20, 20, 25, 25]])
    return Case(roi_pool, (distinct(1, 2, 6, 7), rois, 2), reference=references.roi_pool)


def case_tiny_and_reversed_boxes() -> Case:
    rois = torch.tensor([[0.0, 2, 3, 2, 3], [0, 4, 4, 1, 1]])
    return Case(roi_pool, (distinct(1, 2, 5, 6), rois, 2), reference=references.roi_pool)


def case_overlapping_boxes_in_a_list() -> Case:
    """At half scale the odd coordinates land on halves, which round away from zero."""
    rois = [torch.tensor([[1.0, 1, 9, 9], [1, 1, 9, 9]]), torch.tensor([[3.0, 0, 10, 5]])]
    return Case(roi_pool, (distinct(2, 2, 6, 6), rois, 2, 0.5), reference=references.roi_pool)


def case_ties() -> Case:
    """Finite differences cannot judge a tie, so the reference does: the first maximum gets the gradient."""
    features = torch.randint(0, 2, (1, 2, 4, 4)).float().requires_grad_()
    return Case(roi_pool, (features, torch.tensor([[0.0, 0, 0, 3, 3]]), 2), reference=references.roi_pool)


def case_no_boxes() -> Case:
    return Case(roi_pool, (distinct(1, 2, 4, 4), torch.zeros(0, 5), 2), reference=references.roi_pool)
