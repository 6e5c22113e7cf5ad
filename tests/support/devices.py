"""Marks for tests that need a device besides the CPU."""

import importlib.util

import pytest
import torch
from torch.utils import backend_registration

HAS_SIM = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

needs_sim = pytest.mark.skipif(not HAS_SIM, reason="this torch cannot simulate a device")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")

DEVICES = [pytest.param("sim", marks=needs_sim), pytest.param("cuda", marks=needs_cuda)]
