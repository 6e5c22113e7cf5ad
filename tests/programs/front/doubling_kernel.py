"""A Triton kernel that forgets its mask in the last block, and an option that leaves a tensor on the CPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def double(source, target, n, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n if MASKED else at >= 0
    tl.store(target + at, 2 * tl.load(source + at, mask=at < n, other=0.0), mask=inside)


def doubled(x, masked):
    out = torch.empty_like(x := x.contiguous())
    double[(triton.cdiv(x.numel(), 16),)](x, out, x.numel(), masked, 16)
    return out


def make(masked):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: doubled(x, True))
        backward = staticmethod(lambda ctx, g: doubled(g, masked))

    return Double.apply, (torch.randn(32, requires_grad=True),)


def case_faulty():
    return make(False)


def case_mended():
    return make(True)


def case_option():
    def fn(x, shifted=False):
        return x + torch.arange(4.0) if shifted else 2 * x

    return fn, (torch.randn(4, requires_grad=True),)
