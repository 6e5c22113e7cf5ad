"""Marks for tests that need a device besides the CPU."""

import importlib.util

import pytest
import torch

from gradcheck_cli._engine.devices.native import compiler
from gradcheck_cli._engine.devices.native.errors import NoCompiler

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")

DEVICES = ["sim", pytest.param("cuda", marks=needs_cuda)]


def _can_build():
    try:
        return bool(compiler.find())
    except NoCompiler:
        return False


needs_compiler = pytest.mark.skipif(not _can_build(), reason="checked builds need g++ on x86-64 Linux")
