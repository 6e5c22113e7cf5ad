"""A wrong Function in a reentrant checkpoint, with steps taken from hooks. Both run on the device's thread."""

import threading

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]  # <-


def step(parameter):
    threads.add(threading.get_ident())
    optimisers[parameter].step()
    optimisers[parameter].zero_grad()


first, last, threads = nn.Linear(4, 4).cuda(), nn.Linear(4, 1).cuda(), set()
optimisers = {one: torch.optim.SGD([one], lr=0.01) for one in (*first.parameters(), *last.parameters())}
for parameter in optimisers:
    parameter.register_post_accumulate_grad_hook(step)
for x in torch.randn(4, 3, 4, device="cuda"):
    last(checkpoint(Square.apply, first(x), use_reentrant=True)).sum().backward()
assert threads and threading.get_ident() not in threads
