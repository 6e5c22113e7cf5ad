"""Cases that die, pass, fail and are skipped. pytest must leave their import to a worker."""

import os
import sys

import torch

from gradcheck_cli import Case

assert "_pytest" not in sys.modules


def point():
    return (torch.randn(3, requires_grad=True),)


def case_dies():
    os._exit(0)


def case_right():
    return torch.sin, point()


def case_cut():
    return (lambda x: x * x.detach()), point()


def case_later():
    return Case(torch.sin, point(), skip="not yet")
