"""The native kernels on inputs wide enough to fill their vectors. Other builds of them repeat these tests."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradcheck_cli.ops import last_index_max_pool2d, psroi_pool, roi_pool
from gradcheck_cli.ops._backends import build, cpu
from tests.support.ops_strategies import (
    ALL_FLOATS,
    LAYOUTS,
    PATIENCE_SECONDS,
    assert_same,
    differentiate,
    examples,
    maxpool_arguments,
    psroi_arguments,
    roi_arguments,
)

pytestmark = pytest.mark.usefixtures("native")
operators = torch.ops.gradcheck_cli
UPSTREAM_LAYOUTS = st.sampled_from(list(LAYOUTS))
MOST = 2**31 - 1


def assert_paths_agree(op, arguments, layout, exact=True):
    actual = differentiate(op, arguments, upstream_layout=layout)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADCHECK_CLI_NATIVE", "0")
        expected = differentiate(op, arguments, upstream_layout=layout)
    assert_same(actual, expected, exact)


@examples(120)
@given(maxpool_arguments(channels=35, height=80, width=70, dtypes=ALL_FLOATS), UPSTREAM_LAYOUTS)
def test_maxpool_paths_agree(arguments, layout):
    assert_paths_agree(last_index_max_pool2d, arguments, layout)


@examples(80)
@given(roi_arguments(channels=35, side=40, bins=7, dtypes=ALL_FLOATS), UPSTREAM_LAYOUTS)
def test_roi_paths_agree(arguments, layout):
    assert_paths_agree(roi_pool, arguments, layout)


@examples(80)
@given(psroi_arguments(depth=19, side=40, bins=5, dtypes=ALL_FLOATS), UPSTREAM_LAYOUTS)
def test_psroi_paths_agree(arguments, layout):
    assert_paths_agree(psroi_pool, arguments, layout, exact=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_and_every_sum_rounded_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    image = torch.stack((every, every.new_full(every.shape, -math.inf)), dim=1).view(1, 1, -1, 2)
    assert_same([last_index_max_pool2d(image, (1, 2)).flatten()], [every])
    # Both windows of a row take its middle pixel, whose gradient is then the sum of two values.
    image = torch.tensor([0, 1, 0], dtype=dtype).repeat(1, 1, len(every), 1).requires_grad_()
    for shift in (0, 1, 700, 2**15 + 3):
        upstream = torch.stack((every, every.roll(shift)), dim=1).view(1, 1, -1, 2)
        (gradient,) = torch.autograd.grad(last_index_max_pool2d(image, (1, 2), 1), image, upstream)
        assert_same([gradient[..., 1]], [upstream.float().sum(3).to(dtype)])


@pytest.mark.parametrize("capability", ["AVX2", pytest.param("DEFAULT", marks=pytest.mark.thorough)])
def test_paths_agree_with_narrower_vectors(capability, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() not in {"AVX512", "AVX2"} - {capability}:
        pytest.skip("this processor has no wider instruction set to step down from")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(cpu, "_loader", build.Loader(PATIENCE_SECONDS))
    assert cpu.is_ready()
    for dtype in (torch.float16, torch.bfloat16):
        test_every_16_bit_value_is_read_and_every_sum_rounded_as_torch_does(dtype)
    test_maxpool_paths_agree()
    test_roi_paths_agree()
    test_psroi_paths_agree()


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_windows_far_larger_than_the_image(layout):
    image = LAYOUTS[layout](torch.randn(1, 3, 5, 19))
    whole = image.amax(dim=(2, 3), keepdim=True)
    assert torch.equal(last_index_max_pool2d(image, MOST, 1, MOST // 2), whole.expand_as(image))
    assert torch.equal(last_index_max_pool2d(image, MOST, MOST, MOST // 2, ceil_mode=True), whole)
    assert torch.equal(last_index_max_pool2d(image, 1, MOST, 0, MOST), image[..., :1, :1])


@pytest.mark.parametrize("openmp", [True, False], ids=["torch's threads", "own threads"])
@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("op", [last_index_max_pool2d, roi_pool, psroi_pool])
def test_the_number_of_threads_changes_no_bit(op, layout, openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(cpu, "_openmp_entry", lambda: 0)
    torch.manual_seed(0)
    maps = LAYOUTS[layout](torch.randn(2, 45, 67, 41)).requires_grad_()
    corners = torch.rand(120, 2) * 30
    rois = torch.cat((torch.randint(2, (120, 1)), corners, corners + torch.rand(120, 2) * 30), dim=1)
    arguments = (maps, 3, 1, 1) if op is last_index_max_pool2d else (maps, rois, 3)
    upstream = torch.randn_like(op(*arguments))
    results, original = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            output = op(*arguments)
            results.append((output, *torch.autograd.grad(output, maps, upstream)))
    finally:
        torch.set_num_threads(original)
    for result in results[1:]:
        assert_same(result, results[0])


@pytest.mark.parametrize("pool", [roi_pool, psroi_pool])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [0, 1, 4])
def test_a_non_finite_box_is_refused(pool, value, column):
    rois = torch.ones(2, 5)
    rois[1, column] = value
    with pytest.raises(ValueError, match="rois must be finite, but box 1"):
        pool(torch.zeros(2, 4, 3, 3), rois, 2)


@pytest.mark.parametrize(
    ("image", "span", "message"),
    [
        (1, (0, 2), "batch index outside"),
        (-1, (0, 2), "batch index outside"),
        (0, (0, 4), "bin outside"),
        (0, (-1, 2), "bin outside"),
        (0, (2, 1), "bin outside"),
    ],
)
def test_operators_check_the_bins_that_they_are_given(image, span, message):
    maps, sound = torch.zeros(1, 1, 3, 3), torch.tensor([[[0, 3]]])
    for spans in ((torch.tensor([[span]]), sound), (sound, torch.tensor([[span]]))):
        bins = (torch.tensor([image]), *spans)
        with pytest.raises(IndexError, match=message):
            operators.roi_pool(maps, *bins)
        with pytest.raises(IndexError, match=message):
            operators.psroi_pool(maps, *bins, [1, 1])
        with pytest.raises(IndexError, match=message):
            operators.psroi_spread(torch.zeros(1, 1, 1, 1), *bins, [1, 1], maps.shape)


def test_operators_check_shapes_and_dtypes():
    maps, images, spans = torch.zeros(1, 2, 3, 3), torch.tensor([0]), torch.tensor([[[0, 3]]])
    axis = [2, 1, 0, 1, 2]
    calls = {
        "input must be a cpu tensor": lambda: operators.maxpool(maps.long(), axis, axis, False),
        "across must be": lambda: operators.maxpool(maps, axis, [2, 0, 0, 1, 2], False),
        "1 to 2147483647 pixels": lambda: operators.roi_pool(maps[:, :, :0], images, spans, spans),
        "rows must be": lambda: operators.roi_pool(maps, images, spans.int(), spans),
        "columns must be": lambda: operators.roi_pool(maps, images, spans, spans[:0]),
        "groups must be": lambda: operators.psroi_pool(maps, images, spans, spans, [2, 2]),
        "upstream must be": lambda: operators.psroi_spread(maps, images, spans, spans, [1, 1], maps.shape),
        "winners must be": lambda: operators.maxpool_backward(
            maps[..., :2, :2], maps.int(), axis, axis, maps.shape, False
        ),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_winner_outside_the_plane_gets_nothing(channels_last):
    winners = torch.tensor([[[[-1, 4, MOST, -MOST, 3]]] * 2], dtype=torch.int32)
    winners = LAYOUTS["channels-last" if channels_last else "contiguous"](winners)
    bins = torch.tensor([0]), torch.tensor([[[0, 2]]]), torch.tensor([[[0, 2]] * 5])
    gradient = operators.roi_pool_backward(torch.ones(winners.shape), winners, *bins, [1, 2, 2, 2], channels_last)
    assert gradient.flatten().tolist() == [0, 0, 0, 1] * 2


@pytest.mark.parametrize("channels_last", [False, True])
def test_windows_beyond_the_image_read_nothing(channels_last):
    axis = [1, 1, 0, 1, 70]
    output, winners = operators.maxpool(torch.ones(1, 2, 3, 3), axis, axis, channels_last)
    assert (winners >= 0).sum() == (output == 1).sum() == 18
