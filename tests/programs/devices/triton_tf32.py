"""Whether Triton's own launcher compiles a product in TF32: before, during and after a check. It needs no GPU."""

import torch
import triton
import triton.language as tl

from gradcheck_cli._engine.devices.cuda import without_tf32
from gradcheck_cli._engine.devices.sim.triton.driver import _driver


@triton.jit
def square(x_ptr):
    at = x_ptr + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))


def uses_tf32():
    return "tf32" in square.warmup(torch.float32, grid=(1,)).asm["ttir"].partition("tt.dot")[2].splitlines()[0]


triton.runtime.driver.set_active(_driver())
print(uses_tf32())
with without_tf32():
    print(uses_tf32())
print(uses_tf32())
