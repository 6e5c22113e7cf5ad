"""A wrong backward, as a case, as a test and as a script."""

import torch


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def case_doubled():
    return Doubled.apply, (torch.ones(3, requires_grad=True),)


def test_doubled():
    assert Doubled.apply(torch.ones(1, requires_grad=True)).item() == 2


if __name__ == "__main__":
    Doubled.apply(torch.ones(3, requires_grad=True)).sum().backward()
