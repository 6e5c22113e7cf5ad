"""Known ways to get the backward of csrc/psroi.cu wrong. Every case fails on purpose."""

from gradcheck_cli import Case

from ._extensions import psroi_case

OVERLAPPING: list[list[float]] = [[0, 0, 0, 4, 3], [0, 1, 1, 5, 4]]


def case_without_atomics() -> Case:
    return psroi_case(OVERLAPPING, "without_atomics")


def case_unclipped() -> Case:
    return psroi_case([[0, 3, 2, 9, 8]], "unclipped")


def case_not_zeroed() -> Case:
    return psroi_case(OVERLAPPING, "not_zeroed")


def case_undivided() -> Case:
    return psroi_case(OVERLAPPING, "undivided")
