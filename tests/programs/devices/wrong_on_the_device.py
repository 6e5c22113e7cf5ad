"""A script with a Function whose gradient is right only on the CPU."""

import torch


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, g: g * (1 if g.is_cuda else 2))


Double.apply(torch.randn(3, device="cuda", requires_grad=True)).sum().backward()
