"""The ops among torch's other features: dtypes, devices, autocast, higher derivatives and the compiler."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from gradcheck_cli import ops
from gradcheck_cli.cases._inputs import distinct, positives, scene
from tests.support.ops_strategies import assert_same, differentiate

operators = torch.ops.gradcheck_cli
ROIS = torch.tensor([[0.0, 0, 1, 4, 3], [1, -2, 2, 9, 4], [0, 20, 20, 30, 30]])
WEIGHT = positives(5, 6, [(0, 1), (3, 2)], [(4, 4)])
TARGET = scene(2, 1, 5, 6, classes=4)
POOLS = {
    "maxpool": lambda maps: ops.last_index_max_pool2d(maps, 3, 2, 1),
    "roi": lambda maps: ops.roi_pool(maps, ROIS, 2),
    "psroi": lambda maps: ops.psroi_pool(maps, ROIS, 2),
}
OPS = {
    **POOLS,
    "mask-pair": lambda maps: sum(
        ops.select_mask_pairs(maps, WEIGHT.to(maps.device), -maps / 2, WEIGHT.to(maps.device).flip(3), 3)
    ),
    "ce3d": lambda maps: ops.sampled_cross_entropy3d(maps[:, :, None], TARGET.to(maps.device), empty_ratio=10.0),
}


@pytest.fixture
def maps():
    torch.manual_seed(0)
    return distinct(2, 4, 5, 6).detach()


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats(name, dtype, maps):
    for got, wanted in zip(differentiate(OPS[name], [maps.to(dtype)]), differentiate(OPS[name], [maps]), strict=True):
        assert got.dtype == dtype
        assert (got - wanted).abs().max() <= 2 * torch.finfo(dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("name", OPS)
def test_autocast_changes_no_result(path, name, maps):
    with torch.autocast("cpu", torch.bfloat16):
        actual = differentiate(OPS[name], [maps])
        narrow = OPS[name](maps.bfloat16())
    assert_same(actual, differentiate(OPS[name], [maps]))
    assert narrow.dtype == (torch.float32 if name == "ce3d" else torch.bfloat16)


@pytest.mark.parametrize("name", OPS)
def test_arguments_are_left_alone(path, name, maps):
    before = [each.clone() for each in (maps, ROIS, WEIGHT, TARGET)]
    differentiate(OPS[name], [maps])
    assert_same((maps, ROIS, WEIGHT, TARGET), before)


@pytest.mark.parametrize("name", OPS)
def test_first_and_second_derivatives(path, name, maps):
    def squared(maps):
        return OPS[name](maps) ** 2

    point = [maps.double().requires_grad_()]
    assert torch.autograd.gradcheck(squared, point, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(squared, point, fast_mode=True)


@pytest.mark.parametrize("name", POOLS)
def test_the_output_may_be_changed_in_place(path, name, maps):
    expected = differentiate(lambda maps: POOLS[name](maps).relu(), [maps])
    assert_same(differentiate(lambda maps: POOLS[name](maps).relu_(), [maps]), expected)


@pytest.mark.parametrize("name", POOLS)
def test_torch_func_agrees_with_autograd(native, name, maps):
    torch.testing.assert_close(
        torch.func.jacrev(POOLS[name])(maps), torch.autograd.functional.jacobian(POOLS[name], maps)
    )


class Wrapped(torch.Tensor):
    """Holds its values in another tensor, so that its own data pointer is of no use to a kernel."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function.namespace == "aten"
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


@pytest.mark.parametrize("name", POOLS)
def test_a_tensor_subclass_takes_the_portable_path(native, name, maps):
    torch.testing.assert_close(POOLS[name](Wrapped(maps)).inner, POOLS[name](maps))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("name", OPS)
def test_cuda_agrees_with_the_cpu(name, maps):
    actual = [each.cpu() for each in differentiate(OPS[name], [maps.cuda()])]
    assert_same(actual, differentiate(OPS[name], [maps]), exact=False)


@pytest.mark.parametrize("name", POOLS)
def test_the_native_path_is_the_one_that_runs(path, name, maps):
    output = POOLS[name](maps.requires_grad_())
    assert ops.kernel_path(maps.device, maps.dtype) == path
    assert ("gradcheck_cli" in type(output.grad_fn).__name__) == (path == "native")


@pytest.mark.parametrize(("device", "dtype"), [("mps", torch.float32), ("cuda:1", torch.int32), ("cpu", torch.int8)])
def test_other_devices_and_dtypes_are_portable(device, dtype):
    assert ops.kernel_path(device, dtype) == "portable"


def operator_arguments(name, maps):
    boxes = (ROIS.double(), maps.shape, [2, 2], 1.0)
    bins, upstream = operators.roi_bins(*boxes), torch.randn(3, 4, 2, 2, requires_grad=True)
    winners = operators.roi_pool(maps, *bins)[1]
    maps = maps.contiguous(memory_format=torch.channels_last).requires_grad_()
    return {
        "roi_bins": boxes,
        "psroi_bins": boxes,
        "maxpool": (maps, [3, 2, 1, 1, 3], [2, 1, 0, 1, 5], True),
        "roi_pool": (maps, *bins),
        "maxpool_backward": (upstream, winners % 4, [1, 1, 0, 1, 2], [1, 1, 0, 1, 2], [3, 4, 2, 2], True),
        "roi_pool_backward": (upstream, winners, *bins, maps.shape, True),
        "psroi_pool": (maps, *bins, [2, 2]),
        "psroi_spread": (upstream, *bins, [1, 1], maps.shape),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        *("roi_bins", "psroi_bins", "maxpool", "maxpool_backward"),
        *("roi_pool", "roi_pool_backward", "psroi_pool", "psroi_spread"),
    ],
)
def test_opcheck(native, name, maps):
    results = torch.library.opcheck(getattr(operators, name).default, operator_arguments(name, maps))
    assert set(results.values()) == {"SUCCESS"}


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_native_pools_compile_to_one_graph(native, fresh_compiler, name, dynamic, maps):
    compiled = torch.compile(POOLS[name], backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for input in (maps, maps.repeat(1, 2, 2, 1)):
        assert_same(differentiate(compiled, [input]), differentiate(POOLS[name], [input]))


def test_native_pools_export(native, maps):
    class Head(torch.nn.Module):
        def forward(self, maps, rois):
            maps = ops.last_index_max_pool2d(maps, 2, 1)
            return ops.roi_pool(maps, rois, 2) + ops.psroi_pool(maps, rois, 2)

    exported = torch.export.export(Head(), (maps, ROIS), strict=False).module()
    assert torch.equal(exported(-maps, ROIS.flip(0)), Head()(-maps, ROIS.flip(0)))


@pytest.mark.parametrize("name", OPS)
def test_portable_ops_compile(fresh_compiler, name, maps, monkeypatch):
    monkeypatch.setenv("GRADCHECK_CLI_NATIVE", "0")
    compiled = torch.compile(OPS[name], backend="aot_eager")
    assert_same(differentiate(compiled, [maps]), differentiate(OPS[name], [maps]), exact=False)
