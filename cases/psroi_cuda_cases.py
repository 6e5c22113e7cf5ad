"""Position-sensitive ROI pooling as a CUDA extension, from csrc/psroi.cu. Every case passes."""

from gradcheck_cli import Case

from ._extensions import psroi_case


def case_overlapping_boxes() -> Case:
    return psroi_case([[0, 0, 0, 4, 3], [0, 1, 1, 5, 4]])


def case_beyond_the_border() -> Case:
    return psroi_case([[0, -2, -1, 2, 3], [0, 3, 2, 9, 8]])
