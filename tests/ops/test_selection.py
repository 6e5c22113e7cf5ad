"""The two ops that select before they compute, against their references."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gradcheck_cli.cases import _references as references
from gradcheck_cli.ops import sampled_cross_entropy3d, select_mask_pairs
from tests.support.ops_strategies import FLOATS, assert_same, differentiate, examples, pairs, sizes, tensors


def choices(draw, values, shape, dtype):
    count = torch.Size(shape).numel()
    drawn = draw(st.lists(st.sampled_from(values), min_size=count, max_size=count))
    return torch.tensor(drawn, dtype=dtype).view(shape)


@st.composite
def mask_pair_arguments(draw):
    samples, dtype, arguments = draw(sizes(3)), st.just(draw(FLOATS)), []
    for _ in range(2):
        plane = draw(pairs(1, 3))
        arguments.append(draw(tensors((samples, draw(st.integers(1, 4)) ** 2, *plane), dtype, fills=("normal",))))
        arguments.append(choices(draw, [1, 1, 0, -1, 0.5], (samples, 1, *plane), torch.float32))
    return (*arguments, draw(st.integers(1, 5)))


@examples(100)
@given(mask_pair_arguments())
def test_mask_pairs_equal_their_reference(arguments):
    expected = differentiate(references.select_mask_pairs, arguments, wrt=(0, 2))
    assert_same(differentiate(select_mask_pairs, arguments, wrt=(0, 2)), expected, exact=False)


def test_selection_never_copies_a_whole_mask():
    mask, weight = torch.randn(2, 49, 6, 6), torch.zeros(2, 1, 6, 6)
    weight[:, :, 2, 3] = 1
    allocated = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not function.is_view:
                allocated.append(result.numel())
            return result

    with Allocations():
        select_mask_pairs(mask, weight, mask, weight, 7)
    assert 0 < max(allocated) < mask[0].numel()


@st.composite
def ce3d_arguments(draw):
    samples, classes, grid = draw(sizes(2)), draw(st.integers(1, 4)), [draw(sizes(3)) for _ in range(3)]
    logits = draw(tensors((samples, classes, *grid), fills=("normal", "ties")))
    ignored = draw(st.sampled_from([255, 255, 0, 1]))
    labels = [0, 0, 0, *range(classes), ignored]
    target = choices(draw, labels, (samples, *grid), draw(st.sampled_from([torch.uint8, torch.int64])))
    weight = choices(draw, [0.5, 0, 3], (classes,), logits.dtype) if draw(st.booleans()) else None
    options = {
        "ignore_index": ignored,
        "empty_ratio": draw(st.sampled_from([2.0, 0.0, 0.7, 1e30])),
        "reduction": draw(st.sampled_from(["mean", "sum", "none"])),
    }
    return (logits, target, weight), options


@examples(200)
@given(ce3d_arguments())
def test_ce3d_equals_its_reference(drawn):
    arguments, options = drawn
    expected = differentiate(references.sampled_cross_entropy3d, arguments, **options)
    assert_same(differentiate(sampled_cross_entropy3d, arguments, **options), expected, exact=False)


def test_ce3d_is_cross_entropy_on_the_sample_that_the_generator_draws():
    logits, weight = torch.randn(2, 3, 4, 5, 6), torch.tensor([0.5, 1, 2])
    target = torch.zeros(240, dtype=torch.int64)
    target[:10], target[10:20] = 2, 255
    relabelled = target.clone()
    relabelled[20 + torch.randperm(220, generator=torch.Generator().manual_seed(5))[20:]] = 255
    state = torch.get_rng_state()
    loss = sampled_cross_entropy3d(logits, target.view(2, 4, 5, 6), weight, generator=torch.Generator().manual_seed(5))
    torch.testing.assert_close(loss, F.cross_entropy(logits, relabelled.view(2, 4, 5, 6), weight, ignore_index=255))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("label", [0, 255])
def test_ce3d_with_nothing_kept_is_zero_whatever_the_logits(label):
    logits = torch.full((1, 3, 2, 2, 2), torch.nan)
    loss, gradient = differentiate(sampled_cross_entropy3d, (logits, torch.full((1, 2, 2, 2), label)))
    assert loss == 0
    assert not gradient.any()
