"""Cases that crash when one axis of their input is empty."""

import ctypes

import torch


def unchecked(axis):
    return (lambda x: 2 * x if x.shape[axis] else ctypes.string_at(0)), (torch.ones(4, 3, requires_grad=True),)


def case_rows():
    return unchecked(0)


def case_columns():
    return unchecked(1)
