"""The Triton kernels on the device that OPS_DEVICE names. test_gpu.py runs this file in a process of its own."""

import contextlib
import math
import os
import warnings

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from gradcheck_cli import _engine
from gradcheck_cli._engine.compat.torch_private import poisoned_memory
from gradcheck_cli._engine.devices.kernels import Conditions, KernelLog, keeping
from gradcheck_cli._model.settings import Monitor, Settings
from gradcheck_cli.cases import _references as references
from gradcheck_cli.ops import kernel_path, last_index_max_pool2d, psroi_pool, roi_pool
from gradcheck_cli.ops._backends import gpu
from tests.support.ops_strategies import (
    ALL_FLOATS,
    LAYOUTS,
    SCALES,
    assert_same,
    boxes,
    differentiate,
    examples,
    maxpool_arguments,
    pairs,
    psroi_arguments,
    roi_arguments,
)

DEVICE = os.environ["OPS_DEVICE"]
_engine.prepare(Settings(device=DEVICE), Monitor())
simulated = pytest.mark.skipif(DEVICE != "sim", reason="it needs the simulated device")
pytestmark = pytest.mark.filterwarnings("error:gradcheck_cli.ops takes")

IS_THOROUGH = os.environ.get("OPS_EXAMPLES", "1") != "1"
MOST = 2**31 - 1
ROIS = torch.tensor([[0.0, 0, 1, 4, 3], [1, -2, 2, 9, 4], [0, 1, 1, 4, 4]])
POOLS = {last_index_max_pool2d: (3, 2, 1), roi_pool: (ROIS, 2), psroi_pool: (ROIS, 2)}
# The layout of the upstream gradient, whether bits must repeat, and whether offsets are 64-bit.
MANNERS = st.tuples(st.sampled_from(list(LAYOUTS)), st.booleans(), st.booleans())


def moved(value):
    """With its strides."""
    if not isinstance(value, torch.Tensor):
        return value
    memory = value.new_empty(0).set_(value.untyped_storage())
    return memory.cuda().as_strided(value.shape, value.stride(), value.storage_offset())


@contextlib.contextmanager
def watched(repeatable=False, wide=False):
    """Small blocks, so that small inputs take several programs."""
    kernel_log = KernelLog(Conditions())
    kernel_log.watches = True
    with pytest.MonkeyPatch.context() as patch, keeping(kernel_log):
        patch.setattr(gpu, "BLOCK", 32)
        patch.setattr(gpu, "TILE", (2, 32))
        patch.setattr(gpu, "NARROW_LIMIT", 0 if wide else gpu.NARROW_LIMIT)
        with poisoned_memory() if repeatable else contextlib.nullcontext():
            yield kernel_log
    assert [hazard for launch in kernel_log.launches.values() for hazard in launch.hazards.values()] == []


def on_device(op, arguments, layout="contiguous"):
    return [each.cpu() for each in differentiate(op, list(map(moved, arguments)), upstream_layout=layout)]


def assert_as_on_the_cpu(op, reference, arguments, cause, exact=True):
    with watched(*cause[1:]):
        actual = on_device(op, arguments, cause[0])
    oracle = op if arguments[0].element_size() == 2 else reference
    assert_same(actual, differentiate(oracle, arguments, upstream_layout=cause[0]), exact)


@examples(40)
@given(maxpool_arguments(dtypes=ALL_FLOATS), MANNERS)
def test_maxpool_equals_its_reference(arguments, cause):
    assert_as_on_the_cpu(last_index_max_pool2d, references.last_index_max_pool2d, arguments, cause)


@examples(40)
@given(roi_arguments(dtypes=ALL_FLOATS), MANNERS)
def test_roi_equals_its_reference(arguments, cause):
    assert_as_on_the_cpu(roi_pool, references.roi_pool, arguments, cause)


@examples(40)
@given(psroi_arguments(depth=3, dtypes=ALL_FLOATS), MANNERS)
def test_psroi_equals_its_reference(arguments, cause):
    assert_as_on_the_cpu(psroi_pool, references.psroi_pool, arguments, cause, exact=False)


@examples(15)
@given(boxes(2, 60, most=40), pairs(1, 9), SCALES, st.sampled_from([torch.float32, torch.float64]))
def test_every_bin_edge_is_the_cpus(rois, size, scale, dtype):
    whole = torch.tensor([[0, 0, 0, side, side] for side in range(62)])  # where i * (side / count) is nearly whole
    largest = torch.finfo(dtype).max
    rois = torch.cat((rois.to(dtype), whole, torch.tensor([[1, -largest, 0, largest, largest]], dtype=dtype)))
    for operator in (torch.ops.gradcheck_cli.roi_bins, torch.ops.gradcheck_cli.psroi_bins):
        arguments = [2, 1, 57, 64], size, scale
        assert_same([each.cpu() for each in operator(rois.cuda(), *arguments)], operator(rois, *arguments))


def test_windows_far_larger_than_the_image():
    image = torch.randn(1, 2, 3, 5)
    for window in ((MOST, 1, MOST // 2), (MOST, MOST, MOST // 2, 1, True), (1, MOST, 0, MOST)):
        with watched():
            actual = on_device(last_index_max_pool2d, (image, *window))
        assert_same(actual, differentiate(last_index_max_pool2d, (image, *window)))


@pytest.mark.skipif(not IS_THOROUGH, reason="it takes 4 GiB")
@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("op", POOLS)
def test_pixels_more_than_two_billion_elements_apart(op, dim):
    """Each stride fits in 32 bits, and only its multiples do not."""
    maps = torch.randn(3, 4, 5, 6).bfloat16()
    strides = list(maps.stride())
    strides[dim] = 2**31 // (maps.shape[dim] - 1) + maps.numel()
    far = torch.empty_strided(maps.shape, strides, dtype=maps.dtype, device="cuda").copy_(maps)
    others = [ROIS + torch.tensor([1, 0, 0, 1, 1]) if each is ROIS else each for each in POOLS[op]]
    torch.testing.assert_close(op(far, *others).cpu(), op(maps, *others))


@pytest.mark.parametrize("repeatable", [False, True])
def test_bins_and_winners_outside_the_map_touch_nothing(repeatable):
    operators, maps = torch.ops.gradcheck_cli, torch.ones(1, 1, 3, 3).cuda()
    spans = torch.tensor([[[-4, 9]], [[2, 1]], [[0, 3]], [[0, 3]]]).cuda()
    bins = torch.tensor([0, 0, 1, -1]).cuda(), spans, spans
    with watched(repeatable):
        pooled, winners = operators.roi_pool(maps, *bins)
        assert pooled.flatten().tolist() == operators.psroi_pool(maps, *bins, [1, 1]).flatten().tolist() == [1, 0, 0, 0]
        assert not operators.roi_pool_backward(pooled + 1, winners + 10, *bins, maps.shape, False).any()
        assert math.isclose(operators.psroi_spread(pooled + 1, *bins, [1, 1], maps.shape).sum(), 2, rel_tol=1e-5)


@pytest.mark.parametrize("op", POOLS)
def test_nothing_is_read_back_or_added_in_no_fixed_order(op, monkeypatch):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            on_host = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_cpu]
            assert not on_host and func is not torch.ops.aten._local_scalar_dense.default, func
            return result

    launched, launch = [], gpu._launch
    monkeypatch.setattr(gpu, "_launch", lambda name, *a, **k: (launched.append(name), launch(name, *a, **k)))
    maps, *others = map(moved, (torch.randn(2, 4, 5, 6), *POOLS[op]))
    with poisoned_memory(), NoReads():
        output = op(maps.requires_grad_(), *others)
        torch.autograd.grad(output, maps, torch.ones_like(output))
    assert kernel_path(DEVICE, torch.half) == "native"
    assert launched[-1].endswith(("_gather", "_backward"))


@pytest.mark.parametrize("op", [roi_pool, psroi_pool])
def test_boxes_may_stay_on_the_cpu_or_come_in_a_list(op):
    maps, listed = torch.randn(2, 4, 5, 6), [ROIS[:2, 1:], ROIS[2:, 1:].long()]
    torch.testing.assert_close(op(maps.cuda(), ROIS, 2).cpu(), op(maps, ROIS, 2))
    for parts in ([part.cuda() for part in listed], [listed[0].cuda(), listed[1]]):
        torch.testing.assert_close(op(maps.cuda(), parts, 2).cpu(), op(maps, listed, 2))
    with pytest.raises(IndexError, match="batch index 7"):
        op(maps.cuda(), ROIS + 7, 2)


@simulated
@pytest.mark.parametrize(("column", "value"), [(0, 2), (0, -1), (0, 0.5), (0, math.nan), (1, math.nan), (4, math.inf)])
def test_a_bad_box_on_the_device_fails_an_assertion(column, value):
    rois = ROIS.clone()
    rois[1, column] = value
    with pytest.raises(torch.AcceleratorError, match="rois must be finite" if column else "batch index"):
        roi_pool(torch.zeros(2, 1, 3, 3).cuda(), rois.cuda(), 2)


@pytest.mark.parametrize("launches", range(3))
@pytest.mark.parametrize("op", POOLS)
def test_a_kernel_that_does_not_compile_warns_once_and_is_done_without(op, launches, monkeypatch):
    run, left = triton.JITFunction.run, iter(range(launches - (op is last_index_max_pool2d and launches > 1)))

    def failing(*args, **kwargs):
        if next(left, None) is None:
            raise RuntimeError("no such architecture")
        return run(*args, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", failing)
    monkeypatch.setattr(gpu, "_failures", [])
    arguments = torch.randn(2, 4, 5, 6), *POOLS[op]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(on_device(op, arguments), differentiate(op, arguments), exact=False)
    assert ["no such architecture" in str(each.message) for each in said] == [True]
    assert kernel_path(DEVICE, torch.float32) == "portable"


# Between them: each architecture, width of offsets and kind of backward. With OPS_EXAMPLES set, all are crossed.
TARGETS = [(80, torch.bfloat16, False, True), (90, torch.float64, True, False)]
if IS_THOROUGH:
    dtypes, both = (torch.half, torch.bfloat16, torch.float32, torch.float64), (False, True)
    TARGETS = [(arch, dtype, a, b) for arch in (80, 90) for dtype in dtypes for a in both for b in both]


@simulated
@pytest.mark.parametrize(("architecture", "dtype", "repeatable", "wide"), TARGETS)
def test_the_kernels_compile(architecture, dtype, repeatable, wide, monkeypatch):
    from gradcheck_cli._engine.devices.sim.triton import compiler

    monkeypatch.setattr(compiler, "TARGET", GPUTarget("cuda", architecture, 32))
    with watched(repeatable, wide) as kernel_log:
        for op, others in POOLS.items():
            on_device(op, (torch.randn(2, 4, 5, 6).to(dtype), *others))
    assert [launch.compile(True) for launch in kernel_log.launches.values()] == [None] * 8
