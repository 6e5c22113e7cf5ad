"""Cases that pass, fail and are skipped, some of them generated."""

import torch

from gradcheck_cli import Case

DRAWN_AT_IMPORT = torch.randn(3, 4, requires_grad=True)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return -upstream  # <-


def case_reversed():
    return Reverse.apply, (torch.randn(3, 4, requires_grad=True),)


def case_later():
    return Case(torch.sin, (torch.randn(3, requires_grad=True),), skip="not yet")


for name in ("sin", "cos", "tanh", "exp"):
    globals()[f"case_{name}"] = lambda name=name: (getattr(torch, name), (DRAWN_AT_IMPORT,))
