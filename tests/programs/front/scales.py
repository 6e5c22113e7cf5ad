"""Cases whose wrong gradient, crash or hang needs other inputs than their example."""

import ctypes
import enum
import time

import torch


class Way(enum.Enum):
    PLAIN = 1
    TWICE = 2


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, g):
        x, gain = ctx.saved_tensors
        return g * gain, (g * x)[:32].sum_to_size(gain.shape)  # the fault


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(3))

    def forward(self, batch, way=Way.PLAIN):
        x = batch["x"]
        return Scale.apply(x, self.gain) if way is Way.TWICE else x * self.gain


def scale(x, gain):
    return Scale.apply(x, gain)


def case_module():
    return Layer(), ({"x": torch.randn(4, 3, requires_grad=True)},)


def case_already_wrong():
    x, gain = torch.randn(40, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    return (lambda x, gain: scale(x, gain).tanh()), (x, gain)


def case_crash_then_fault():
    def fn(x, gain):
        if len(x) == 1:
            ctypes.string_at(0)
        return scale(x, gain)

    return fn, (torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True))


def hanging(x, waits=False):
    while waits:
        time.sleep(0.1)
    return 2 * x
