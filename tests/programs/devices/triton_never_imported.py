"""Calls `check` on code without a kernel, and prints whether that imported Triton."""

import sys

import torch

import gradcheck_cli

result = gradcheck_cli.check(torch.sin, torch.randn(3, requires_grad=True), device="sim")
print(result.verdict, "kernels" in [check.name for check in result.checks], "triton" in sys.modules)
