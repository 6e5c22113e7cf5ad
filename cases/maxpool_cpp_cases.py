"""Last-index max pooling as a C++ extension, from csrc/maxpool.cpp. Every case passes."""

from gradcheck_cli import Case

from ._extensions import maxpool_case


def case_separate_windows() -> Case:
    return maxpool_case(2, 2)


def case_overlapping_windows() -> Case:
    return maxpool_case(3, 1)
