"""A kernel whose output is too coarse for differences is judged by summing its backward along a path."""

import pytest
import torch

from tests.support.gallery import assert_clean, examine, leaf, only, op, opaque, summary

BACKWARDS = {
    "right": lambda slope: slope,
    "a fifth too large": lambda slope: 1.2 * slope,
    "rolled": lambda slope: slope.roll(1, -1),
    "without its last columns": lambda slope: slope * (torch.arange(9) < 6),
    "zero": torch.zeros_like,
}


def mean_loss(change):
    """A mean of many terms in bfloat16, on top of a constant."""

    def backward(grad, x):
        return change(grad.double() * x.double().cos() / x.numel()).to(x.dtype)

    return op(only(torch.bfloat16, opaque(lambda x: (3 + x.double().sin().mean()).bfloat16())), backward)


@pytest.mark.parametrize("backward", BACKWARDS)
def test_only_the_right_backward_passes(backward, seed):
    result = examine(lambda: (mean_loss(BACKWARDS[backward]), (leaf(8, 9, dtype=torch.bfloat16),)), seed=seed)
    assert (result.verdict == "pass") == (backward == "right"), summary(result)
    if backward == "right":
        (sensitivity,) = (check.sensitivity for check in result.checks if check.name == "gradient")
        assert sensitivity < 0.2 and any("along paths" in note for note in result.notes)


def test_an_output_that_does_not_depend_on_its_input(seed):
    total = op(opaque(lambda x: x.double().softmax(-1).sum(-1).half()), lambda grad, x: torch.zeros_like(x))
    assert_clean(examine(lambda: (total, (leaf(4, 5),)), seed=seed))
