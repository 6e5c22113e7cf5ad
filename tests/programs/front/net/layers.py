"""A Function whose gradient is half of what it should be."""

import torch


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: grad.clone())
