"""Triton backwards that one edit mends."""

import torch
import triton
import triton.language as tl


@triton.jit
def cube_backward(x_ptr, dy_ptr, dx_ptr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    slope = 2 * tl.load(x_ptr + at) * tl.load(x_ptr + at)
    tl.store(dx_ptr + at, slope * tl.load(dy_ptr + at))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.contiguous())
        return x**3

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        cube_backward[(1,)](x, dy.contiguous(), dx, BLOCK=4)
        return dx


@triton.jit
def repeat_backward(dy_ptr, dx_ptr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(dx_ptr + at, tl.load(dy_ptr + tl.program_id(0) * BLOCK + at))


class Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.repeat(3, 1)

    @staticmethod
    def backward(ctx, dy):
        dx = dy.new_zeros(4)
        repeat_backward[(3,)](dy.contiguous(), dx, BLOCK=4)
        return dx


@triton.jit
def double(from_ptr, to_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(to_ptr + at, 2 * tl.load(from_ptr + at, mask=at < count, other=0), mask=at < count)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        dx = dy.new_zeros(dy.shape)
        double[(len(dy) // 8,)](dy.contiguous(), dx, len(dy), BLOCK=8)
        return dx


def case_grid():
    return Double.apply, (torch.randn(11, requires_grad=True),)


def case_constant():
    return Cube.apply, (torch.randn(4, requires_grad=True),)


def case_store():
    return Repeat.apply, (torch.randn(4, requires_grad=True),)
