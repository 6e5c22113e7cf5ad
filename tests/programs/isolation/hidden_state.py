"""Trains through Functions that each keep another kind of state, beside a thread that draws the batches.

It takes the device, and prints the bits of its weights and of that state.
"""

import collections
import functools
import hashlib
import itertools
import queue
import random
import sys
import threading
import time

import numpy as np
import tally
import torch
from torch.autograd import Function

DEVICE, STEPS = sys.argv[1], 2
torch.manual_seed(0)
np.random.seed(0)
random.seed(0)

statistics = np.ones(3)
recent = collections.deque([1.0], maxlen=4)
seen = {0.0}
raw = bytearray(1)
large = torch.zeros(2**22 + 1)
tickets = itertools.count(1)
gains = iter([1.0, 1.5, 2.0, 2.5] * 4)
_calls = 0


class Slotted:
    __slots__ = ("total",)


slotted = Slotted()
slotted.total = 0.0


@functools.lru_cache(maxsize=1)
def cached():
    return torch.zeros(1)


class Observe(Function):
    """Its results depend on none of what it records."""

    @staticmethod
    def forward(ctx, x):
        global _calls
        size = float(x.detach().abs().sum())
        _calls += 1
        recent.append(size)
        seen.add(size)
        raw[0] = (raw[0] + 1) % 256
        large[0] += size
        slotted.total += size
        tally.total += size
        cached().add_(size)
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        statistics[:] += grad.abs().sum(0).cpu().numpy()
        return grad * ctx.slope


class Scale(Function):
    """Each call takes its factor from counters and an iterator."""

    _offset = 0

    @staticmethod
    def forward(ctx, x):
        Scale._offset += 1
        ctx.factor = next(gains) + 1 / next(tickets) + 1 / Scale._offset
        return x * ctx.factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor


def draw_batches():
    """Draw from the global generators all the time, so that a check which touched one would show."""
    for _ in range(400):
        batches.put(torch.randn(4, 8) + np.random.rand() + random.random())
        time.sleep(0.002)


model = torch.nn.Linear(8, 3).to(DEVICE)
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
batches = queue.Queue()
(thread := threading.Thread(target=draw_batches)).start()
for _ in range(STEPS):
    state = statistics.sum() + sum(recent) + len(seen) + raw[0] + slotted.total + tally.total + _calls
    weight = 1 / (state + float(large[0] + cached()))
    loss = weight * Scale.apply(Observe.apply(model(batches.get().to(DEVICE)))).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
thread.join()
tensors = [*(parameter.detach().cpu() for parameter in model.parameters()), *batches.queue]
print("bits", hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest())
print("bits", state, statistics, next(tickets), next(gains), Scale._offset)
