"""A call of Square that failed in training."""

import sys
from pathlib import Path

import torch

from gradcheck_cli import Case

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str((HERE / '..').resolve()))

import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x)
        ctx.gain = gain
        return gain * x * x

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        return ctx.gain * x * upstream, None


def case_square():
    args, kwargs = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    return Case(Square.apply, args, kwargs=kwargs, order=1)
