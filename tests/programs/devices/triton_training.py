"""Training with Triton kernels. With `faulty`, one gradient is wrong and one launch stores out of bounds."""

import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton_faults

is_faulty = sys.argv[1] == "faulty"
square, _ = triton_faults.square("wrong_factor" if is_faulty else "")
w = torch.randn(12, device="cuda", requires_grad=True)
for _ in range(3):
    square(w).sum().backward()
x = w.detach()
triton_faults.square_kernel[(2,)](x, x, x.clone(), 12, "store_past_the_end" if is_faulty else "", BLOCK=8)
