"""Cases for a device that has no float64. Importing this file takes float64 away from the simulated one."""

from dataclasses import replace

import torch

from gradcheck_cli._engine import devices
from gradcheck_cli._engine.devices.sim.tensor import SimTensor


def refusing(cls, host, make=SimTensor.__new__):
    if host.dtype == torch.float64:
        raise TypeError("the device has no float64")
    return make(cls, host)


SimTensor.__new__ = staticmethod(refusing)
devices.BACKENDS["sim"] = replace(devices.BACKENDS["sim"], has_float64=False)


def cube(factor, x):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            return factor * g * ctx.saved_tensors[0] ** 2

    return lambda x: Cube.apply(x).sin(), (x.requires_grad_(),)


def case_right():
    return cube(3, torch.randn(3, 4).T)


def case_wrong():
    return cube(2, torch.randn(3, 4))


def case_half():
    return cube(3, torch.rand(3, 4).half())


def case_double():
    return cube(3, torch.randn(3, dtype=torch.float64))
