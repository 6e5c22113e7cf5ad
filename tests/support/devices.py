"""Marks for tests that need a device besides the CPU."""

import importlib.util

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")

DEVICES = ["sim", pytest.param("cuda", marks=needs_cuda)]
