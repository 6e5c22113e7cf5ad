"""The Triton kernels. The simulated device must be set up before its process's first backward."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradcheck_cli.ops import kernel_path
from gradcheck_cli.ops._backends import gpu
from tests.support.devices import DEVICES, needs_triton


@needs_triton
@pytest.mark.parametrize("device", DEVICES)
def test_the_kernels_properties(device):
    tests = str(Path(__file__).with_name("triton_properties.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    environment = {**os.environ, "OPS_DEVICE": device, "GRADCHECK_CLI_NATIVE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def test_without_triton_it_is_said_once(monkeypatch):
    monkeypatch.delenv("GRADCHECK_CLI_NATIVE", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(gpu, "_has_triton", functools.cache(gpu._has_triton.__wrapped__))
    with pytest.warns(RuntimeWarning, match="need Triton") as said:
        assert [kernel_path(device, torch.half) for device in ("cuda", "cuda:1")] == ["portable"] * 2
    assert len(said) == 1


def test_offsets_are_widened_by_a_tensors_reach_and_not_by_its_size():
    far = torch.empty_strided((2, 3), (2**31, 1), device="meta")
    assert gpu._extent(far) >= gpu.NARROW_LIMIT > gpu._extent(far[0])
    assert gpu._extent(far[0, :1].expand(2**31)) >= gpu.NARROW_LIMIT
