"""The first cell of a notebook, which defines what the manual's example of `watch` uses."""

import torch


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return grad / 2  # <-


model = torch.nn.Linear(3, 1)
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
halved, batches = Halved.apply, torch.randn(4, 2, 3)


def loss_of(batch):
    return halved(model(batch)).square().mean()
