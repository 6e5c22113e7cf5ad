"""Times Triton launches on one interpreter, for kernels.py: `python -m benchmarks.launches stock|sim`."""

import json
import math
import sys
import time

import torch
import triton
import triton.language as tl

from gradcheck_cli import _engine
from gradcheck_cli._engine.devices import kernels
from gradcheck_cli._model.settings import Monitor, Settings

REPEATS = 3


@triton.jit
def silu_backward(x_ptr, dy_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n, other=0.0)
    s = 1 / (1 + tl.exp(-x))
    tl.store(out_ptr + at, tl.load(dy_ptr + at, mask=at < n, other=0.0) * s * (1 + x * (1 - s)), mask=at < n)


@triton.jit
def softmax_backward(y_ptr, dy_ptr, out_ptr, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + cols
    y = tl.load(y_ptr + at, mask=cols < width, other=0.0)
    dy = tl.load(dy_ptr + at, mask=cols < width, other=0.0)
    tl.store(out_ptr + at, y * (dy - tl.sum(y * dy, axis=0)), mask=cols < width)


@triton.jit
def gain_backward(x_ptr, dy_ptr, out_ptr, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + cols
    share = tl.load(x_ptr + at, mask=cols < width, other=0.0) * tl.load(dy_ptr + at, mask=cols < width, other=0.0)
    tl.atomic_add(out_ptr + cols, share, mask=cols < width)


@triton.jit
def matmul(a_ptr, b_ptr, out_ptr, n, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.full((BLOCK, BLOCK), 0, tl.float32)
    for start in range(0, n, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        a = tl.load(a_ptr + rows * n + inner[None, :], mask=(rows < n) & (inner[None, :] < n), other=0.0)
        b = tl.load(b_ptr + inner[:, None] * n + cols, mask=(inner[:, None] < n) & (cols < n), other=0.0)
        total += tl.dot(a, b)
    tl.store(out_ptr + rows * n + cols, total, mask=(rows < n) & (cols < n))


# Each on 100 × 100 matrices: the kernel, its grid, its size argument and its block.
LAUNCHES = {
    "SiLU backward": (silu_backward, (79,), 100 * 100, 128),
    "softmax backward": (softmax_backward, (100,), 100, 128),
    "weight gradient by atomics": (gain_backward, (100,), 100, 128),
    "matrix product": (matmul, (4, 4), 100, 32),
}


def main(interpreter: str) -> None:
    if interpreter == "sim":
        _engine.prepare(Settings(device="sim"), Monitor())
    device, results = "cuda" if interpreter == "sim" else "cpu", {}
    torch.manual_seed(0)
    a, b = (torch.randn(100, 100).to(device) for _ in range(2))
    for name, (kernel, grid, size, block) in LAUNCHES.items():
        times = []
        for _ in range(REPEATS):
            out, started = torch.zeros_like(a), time.process_time()
            with kernels.keeping(kernels.KernelLog(watches=True)):
                kernel[grid](a, b, out, size, BLOCK=block)
            times.append(time.process_time() - started)
        results[name] = {"seconds": min(times), "programs": math.prod(grid), "norm": out.norm().item()}
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
