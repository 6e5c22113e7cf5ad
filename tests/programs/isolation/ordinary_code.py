"""Functions that are hard to copy to another process. Each is right with the argument `sound`, and wrong otherwise."""

import os
import sys
import threading

import settings
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

settings.factor = FACTOR = 2 if sys.argv[1] == "sound" else 3
LOCK = threading.Lock()


class Doubling(Function):
    forward = staticmethod(lambda ctx, x: 2 * x)


class Once(Doubling):
    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        with LOCK:
            return torch.ops.aten.mul(grad, FACTOR)


class Importing(Doubling):
    @staticmethod
    def backward(ctx, grad):
        import settings

        return grad * settings.factor


class Environment(Doubling):
    backward = staticmethod(lambda ctx, grad: grad * int(os.environ["FACTOR"]))


x = torch.randn(4, device="cuda", requires_grad=True)
for function in (Once, Importing, Environment):
    function.apply(x).sum().backward()
    os.environ["FACTOR"] = str(FACTOR)
