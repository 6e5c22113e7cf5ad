"""The test at start-up holds wherever the caller is, and changes nothing there."""

import contextlib

import pytest
import torch
from torch.autograd.function import BackwardCFunction, Function

from gradcheck_cli._engine.compat import capabilities
from gradcheck_cli._engine.hooks import canary


def refusing_to_save():
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: 1 / 0, lambda packed: packed)


@pytest.mark.parametrize(
    "surroundings",
    [
        contextlib.nullcontext,
        torch.inference_mode,
        torch.no_grad,
        torch.autograd.forward_ad.dual_level,
        torch._C.DisableTorchFunction,
        refusing_to_save,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        lambda: torch.autograd.set_detect_anomaly(True),
    ],
)
def test_it_passes_in_any_surroundings_and_leaves_no_patch(surroundings):
    for cached in (capabilities.refusal, canary._refusal, canary._refusal_by_canary):
        cached.cache_clear()
    before = vars(Function)["apply"], BackwardCFunction.apply, torch.from_numpy
    with surroundings():
        canary.require_support(capabilities.Feature.TRAINING)
    assert (vars(Function)["apply"], BackwardCFunction.apply, torch.from_numpy) == before


def test_a_hook_that_loses_the_gradient_is_noticed(monkeypatch):
    backward = canary._CanaryListener.function_backward
    monkeypatch.setattr(
        canary._CanaryListener,
        "function_backward",
        lambda self, proceed, node: backward(self, lambda: torch.zeros_like(proceed()), node),
    )
    assert canary._send_canary() == "the wrong gradient of a test Function was not seen"
