"""train.py WAY [bug]: trains a column through one way to sum rows."""

import sys

import torch
from row_sums import on_the_device

WAY, BUG = sys.argv[1], "bug" in sys.argv


class Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx, column):
        return column[:, None].repeat(1, 37)

    @staticmethod
    def backward(ctx, upstream):
        return on_the_device(upstream, WAY, BUG)


model = torch.nn.Linear(4, 1).cuda()
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimiser.zero_grad()
    (Repeat.apply(model(torch.randn(3, 4).cuda())[:, 0]) - torch.randn(3, 37).cuda()).square().mean().backward()
    optimiser.step()
