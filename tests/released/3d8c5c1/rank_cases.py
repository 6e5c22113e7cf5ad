import torch
import torch.distributed as dist

from gradcheck_cli import Case

RANKS = 2


def summed(x):
    x = x.contiguous().clone()
    dist.all_reduce(x)
    return x


class Enter(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: summed(grad))


class Leave(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, grad: grad)


def mlp(x, up, down):
    return Leave.apply((Enter.apply(x) @ up).tanh() @ down)


def case_replicated():
    args = tuple(torch.randn(shape, requires_grad=True) for shape in ((2, 3), (3, 4), (4, 3)))
    return Case(mlp, args, replicated=("x", "output"))
