"""Loops with a fused layer that writes its weight's `.grad` itself, inside backward or after it."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, faulty


class Delayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer, weight):
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        return layer.product(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        ctx.layer.hand_over(grad.T @ x)
        return grad @ weight, None, None


class Layer(nn.Module):
    """A sound layer, which keeps each share of its gradient until backward has ended."""

    def __init__(self, weight):
        super().__init__()
        self.weight, self.pending = weight, []

    def forward(self, x):
        return Delayed.apply(x, self, self.weight)

    def product(self, x, weight):
        return x @ weight.T

    def hand_over(self, share):
        self.pending.append(share)

    def write(self, share):
        self.weight.grad = share + (0 if self.weight.grad is None else self.weight.grad)


def train(model, opt, layer):
    body, head = model
    for step, (x, y) in enumerate(batches(12)):
        h = body(x)
        (F.cross_entropy(layer(h) + layer(h.square()), y) + head.weight.square().sum()).backward()
        while layer.pending:
            layer.write(layer.pending.pop())
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
            opt.zero_grad()


@faulty("wrong-gradient")
def assigned_inside_backward(bug):
    class Assigning(Layer):
        def hand_over(self, share):
            self.write(share)

        def write(self, share):
            self.weight.grad = share + (0 if bug or self.weight.grad is None else self.weight.grad)  # <-

    model, opt = classifier()
    layer = Assigning(model[1].weight)
    train(model, opt, layer)


@faulty("wrong-gradient")
def assigned_after_backward(bug):
    class Assigning(Layer):
        def write(self, share):
            self.weight.grad = share + (0 if bug else self.weight.grad)  # <-

    model, opt = classifier()
    layer = Assigning(model[1].weight)
    train(model, opt, layer)


@faulty("wrong-gradient")
def halved_inside_backward(bug):
    class Halving(Layer):
        def hand_over(self, share):
            self.write(share)

        def write(self, share):
            self.weight.grad = share * (0.5 if bug else 1) + (0 if self.weight.grad is None else self.weight.grad)  # <-

    model, opt = classifier()
    layer = Halving(model[1].weight)
    train(model, opt, layer)


@faulty("backward-missing")
def never_written(bug):
    class Delayed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer, weight):
            ctx.save_for_backward(x, weight)
            ctx.layer = layer
            return x @ weight.T

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            if not bug:
                ctx.layer.hand_over(grad.T @ x)
            return grad @ weight, None, None  # <-

    class Forgetting(Layer):
        def forward(self, x):
            return Delayed.apply(x, self, self.weight)

    model, opt = classifier()
    layer = Forgetting(model[1].weight)
    train(model, opt, layer)
