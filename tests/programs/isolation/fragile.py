"""A Function that segfaults on every value but the program's own. It is a script, and a test."""

import ctypes

import torch

START = torch.linspace(-1, 1, 4)


class Fragile(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if not x.float().equal(START):
            ctypes.string_at(0)
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_it_runs():
    for _ in range(3):
        Fragile.apply(START.clone().requires_grad_()).sum().backward()
    print("reached the end")


if __name__ == "__main__":
    test_it_runs()
