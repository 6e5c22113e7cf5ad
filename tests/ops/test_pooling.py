"""Both paths of the three pooling ops, against their references and against torch's and torchvision's own."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional as F

from gradcheck_cli.cases import _references as references
from gradcheck_cli.ops import last_index_max_pool2d, psroi_pool, roi_pool
from tests.support.ops_strategies import (
    assert_same,
    differentiate,
    examples,
    maxpool_arguments,
    pairs,
    psroi_arguments,
    roi_arguments,
    tensors,
)


@pytest.fixture(scope="module")
def vision():
    return pytest.importorskip("torchvision.ops")


@examples(100)
@given(arguments=maxpool_arguments())
def test_maxpool_equals_its_reference(path, arguments):
    expected = differentiate(references.last_index_max_pool2d, arguments)
    assert_same(differentiate(last_index_max_pool2d, arguments), expected)


@examples(100)
@given(arguments=maxpool_arguments(channels=20, width=40))
def test_maxpool_has_the_values_of_torch(path, arguments):
    assume(arguments[0].shape[-3] > 0)
    assert_same(last_index_max_pool2d(*arguments)[:1], F.max_pool2d(*arguments)[:1])


@examples(60)
@given(arguments=maxpool_arguments(channels=20, width=40, fills=("normal",), dtypes=st.just(torch.float64)))
def test_maxpool_without_ties_has_the_indices_and_gradient_of_torch(path, arguments):
    arguments = (arguments[0] + torch.rand(arguments[0].shape, dtype=torch.float64), *arguments[1:])
    actual = differentiate(last_index_max_pool2d, arguments)
    # For a dilated window of nothing but padding, torch reports an index that is not in the window.
    assume(arguments[0].shape[-3] > 0 and (actual[1] >= 0).all())
    assert_same(actual, differentiate(F.max_pool2d, arguments))


@examples(40)
@given(arguments=maxpool_arguments(fills=("ties",), dtypes=st.sampled_from([torch.int8, torch.int32, torch.int64])))
def test_maxpool_takes_integers(arguments):
    assert_same(last_index_max_pool2d(*arguments), references.last_index_max_pool2d(*arguments))


def test_maxpool_keeps_every_bit_of_a_large_integer():
    image = torch.tensor([[[2**62 + 1, 2**62]]])
    assert last_index_max_pool2d(image, (1, 2)).item() == 2**62 + 1


@pytest.mark.parametrize(
    ("window", "winner"),
    [([2, 2, 2, 0], 2), ([math.nan, 9, math.nan, math.inf], 2), ([-math.inf] * 4, 3), ([0.0, -0.0, -1, -1], 1)],
)
def test_the_last_maximum_gets_the_gradient(path, window, winner):
    image = torch.tensor(window, dtype=torch.float32).view(1, 2, 2).requires_grad_()
    output, index = last_index_max_pool2d(image, 3, 3, 1, return_indices=True)
    output.backward()
    assert index.item() == winner
    assert image.grad.flatten().tolist() == [float(i == winner) for i in range(4)]


@pytest.mark.parametrize("width", [2**15 - 2, 2**15 - 1, 2**16 + 1])
def test_maxpool_indexes_long_rows(path, width):
    _, indices = last_index_max_pool2d(torch.zeros(1, 2, width), 2, 1, return_indices=True)
    assert torch.equal(indices.flatten(), torch.arange(width + 1, 2 * width))


def test_maxpool_keeps_channels_last(path):
    image = torch.randn(2, 5, 6, 6).contiguous(memory_format=torch.channels_last)
    assert last_index_max_pool2d(image, 2).stride() == F.max_pool2d(image, 2).stride()


@examples(100)
@given(arguments=roi_arguments())
def test_roi_equals_its_reference(path, arguments):
    assert_same(differentiate(roi_pool, arguments), differentiate(references.roi_pool, arguments))


@examples(120)
@given(arguments=roi_arguments(channels=20, side=30, bins=7, huge=False))
def test_roi_equals_torchvision(vision, path, arguments):
    arguments = (arguments[0], arguments[1].to(arguments[0].dtype), *arguments[2:])
    assume(arguments[0].numel() > 0)
    assert_same(differentiate(roi_pool, arguments), differentiate(vision.roi_pool, arguments))


@examples(100)
@given(arguments=psroi_arguments())
def test_psroi_equals_its_reference(path, arguments):
    assert_same(differentiate(psroi_pool, arguments), differentiate(references.psroi_pool, arguments), exact=False)


@examples(60)
@given(data=st.data(), size=st.integers(1, 7), plane=pairs(2, 29))
def test_psroi_equals_torchvision_away_from_the_border(vision, path, data, size, plane):
    """From 29 pixels on they can part, since 7 * (29 / 7) is just above 29 and torchvision adds the start later."""
    scores = data.draw(tensors((1, 2 * size * size, *plane), st.just(torch.float64), fills=("normal",)))
    (y1, y2), (x1, x2) = (sorted(data.draw(pairs(0, side - 2))) for side in plane)
    box = torch.tensor([[0, x1, y1, x2, y2]], dtype=torch.float64)
    expected = differentiate(vision.ps_roi_pool, (scores, box + torch.tensor([0, 0, 0, 1, 1]), size))
    assert_same(differentiate(psroi_pool, (scores, box, size)), expected, exact=False)


def test_psroi_reads_each_bin_from_its_own_map(path):
    scores = torch.arange(8.0).view(1, 8, 1, 1).expand(1, 8, 6, 6)
    assert psroi_pool(scores, torch.tensor([[0.0, 0, 0, 5, 5]]), 2).flatten().tolist() == list(range(8))


@pytest.mark.parametrize("pool", [roi_pool, psroi_pool])
def test_a_list_of_boxes_equals_their_table(path, pool):
    maps = torch.randn(3, 4, 6, 6)
    table = torch.tensor([[0, 0, 1, 4, 5], [2, 1, 1, 3, 3], [2, 2, 0, 5, 4]])
    assert torch.equal(pool(maps, [table[:1, 1:], table[:0, 1:], table[1:, 1:]], 2), pool(maps, table.float(), 2))


@pytest.mark.parametrize("pool", [roi_pool, psroi_pool])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_largest_finite_box_covers_the_map(path, pool, dtype):
    largest = torch.finfo(dtype).max
    box = torch.tensor([[0, 0, 0, largest, largest]], dtype=dtype)
    maps = torch.randn(1, 1, 5, 5, dtype=dtype)
    torch.testing.assert_close(pool(maps, box, 1, 4.0).squeeze(), maps.max() if pool is roi_pool else maps.mean())
