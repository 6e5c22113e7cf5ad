"""Known ways to get the backward of csrc/maxpool.cpp wrong. Every case fails on purpose."""

from gradcheck_cli import Case

from ._extensions import maxpool_case


def case_by_outputs() -> Case:
    return maxpool_case(3, 1, "backward_by_outputs")


def case_sized_like_the_indices() -> Case:
    return maxpool_case(2, 2, "backward_sized_like_the_indices")


def case_with_float_indices() -> Case:
    return maxpool_case(2, 2, "backward_with_float_indices")
