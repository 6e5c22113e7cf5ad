"""`psroi_pool` at its edges. Every case passes."""

import torch

from gradcheck_cli import Case
from gradcheck_cli.ops import psroi_pool

from . import _references as references


def case_inner_boxes() -> Case:
    scores = torch.randn(2, 8, 6, 7, requires_grad=True)
    rois = torch.tensor([[0.0, 1, 1, 4, 4], [1, 0, 2, 4, 4]])
    return Case(psroi_pool, (scores, rois, 2), reference=references.psroi_pool, order=2)


def case_on_and_beyond_the_border() -> Case:
    scores = torch.randn(1, 4, 6, 6, requires_grad=True)
    rois = torch.tensor([[0.0, 0, 0, 5, 5], [0, -3, -2, 2, 3], [0, 4, 3, 11, 9], [0, 20, 20, 25, 25]])
    return Case(psroi_pool, (scores, rois, 2), reference=references.psroi_pool)


def case_overlapping_and_tiny_boxes() -> Case:
    """The second box has halves to round, and the last is reversed, so it takes the least extent."""
    scores = torch.randn(1, 4, 5, 6, requires_grad=True)
    rois = torch.tensor([[0.0, 2, 2, 17, 13], [0, 2.5, 0.5, 18.5, 14.5], [0, 9, 9, 9, 9], [0, 13, 13, 5, 5]])
    return Case(psroi_pool, (scores, rois, 2, 0.25), reference=references.psroi_pool)


def case_more_bins_than_groups() -> Case:
    scores = torch.randn(1, 4, 6, 8, requires_grad=True)
    rois = torch.tensor([[0.0, 0, 1, 6, 5]])
    return Case(psroi_pool, (scores, rois, (3, 4)), kwargs={"group_size": 2}, reference=references.psroi_pool)


def case_no_boxes() -> Case:
    scores = torch.randn(1, 4, 4, 4, requires_grad=True)
    return Case(psroi_pool, (scores, torch.zeros(0, 5), 2), reference=references.psroi_pool)
