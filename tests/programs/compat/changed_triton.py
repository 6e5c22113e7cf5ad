"""Prints what becomes of a kernel on the simulated device, under each of some changes to Triton.

It first notes what the test at start-up leaves behind, which only a fresh process can show.
"""

import json
import sys

import pytest
import torch
import triton
import triton.language as tl

import gradcheck_cli
from gradcheck_cli._engine.compat import capabilities
from gradcheck_cli._engine.hooks import canary


@triton.jit
def double_kernel(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at))


def doubled(x, **options):
    out = torch.empty_like(x)
    double_kernel[(1,)](x.contiguous(), out, BLOCK=len(x), **options)
    return out


def judged(size=4, **options):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: doubled(x, **options))
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    return judged_function(Doubled.apply, size)


def judged_function(fn, size=4):
    capabilities.refusal.cache_clear()
    result = gradcheck_cli.check(fn, torch.ones(size, requires_grad=True), device="sim")
    codes = [finding.code for finding in result.findings]
    return {"verdict": result.verdict, "reason": result.reason, "codes": codes, "notes": result.notes}


def asks_the_driver(x):
    return x * triton.runtime.driver.active.get_current_target().warp_size


def left_by_start_up():
    modules, generator = set(sys.modules), torch.get_rng_state()
    canary.require_support(capabilities.Feature.TRAINING, capabilities.Feature.RANKS)
    return {
        "imported": sorted(sys.modules.keys() - modules),
        "drew": not torch.equal(generator, torch.get_rng_state()),
        "started CUDA": torch.cuda.is_initialized(),
    }


def outcomes():
    yield "start-up", left_by_start_up()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(triton.JITFunction, "_pack_args")
        yield "_pack_args renamed", judged()
        yield "no kernel", judged_function(torch.sin)
        if not torch.cuda.is_available():
            yield "driver asked", judged_function(asks_the_driver)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "_pack_args", lambda kernel, arguments: None)
        yield "_pack_args takes other arguments", judged()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "_pack_args", lambda kernel, backend, *rest: backend.parse_options(None))
        yield "the compiler raises for any kernel", judged()
    yield "odd block", judged(size=3)
    yield "unknown option", judged(num_wraps=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton, "__version__", "3.99.0")
        yield "newer", judged()
        yield "newer, no kernel", judged_function(torch.sin)


if __name__ == "__main__":
    print(json.dumps(dict(outcomes())))
