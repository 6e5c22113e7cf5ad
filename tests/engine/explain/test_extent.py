"""Which gradients of a call are said to be right, and which wrong."""

import cProfile

import torch

from tests.support.gallery import examine, leaf, op


def finding_of(fn, *args):
    (finding,) = examine(lambda: (fn, args)).findings
    return finding


def test_the_other_inputs_are_named():
    def backward(grad, x, gain, bias, shift):
        return grad * gain.abs(), grad * x, grad, 2 * grad

    finding = finding_of(
        op(lambda x, gain, bias, shift: x * gain + bias + shift, backward), *(leaf(9) for _ in range(4))
    )
    assert finding.message.endswith(f"; those of {' and '.join(finding.evidence['right for'])} are right")
    assert len(finding.evidence["wrong for"]) == len(finding.evidence["right for"]) == 2


class SineAndCosine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, share):
        ctx.save_for_backward(x)
        ctx.share = share
        return x.sin(), x.cos()

    @staticmethod
    def backward(ctx, first, second):
        (x,) = ctx.saved_tensors
        return first * x.cos() - ctx.share * second * x.sin(), None


def test_an_output_whose_gradient_is_ignored():
    finding = finding_of(SineAndCosine.apply, leaf(5), 0)
    assert "the backward of SineAndCosine ignores the gradient of its second output" in finding.message


def test_an_output_whose_gradient_is_only_wrong():
    finding = finding_of(SineAndCosine.apply, leaf(5), 3)
    assert "ignores" not in finding.message
    assert (finding.evidence["wrong through"], finding.evidence["right through"]) == (["output[1]"], ["output[0]"])


def test_a_profiler_that_is_running_goes_on():
    with cProfile.Profile() as profile:
        finding_of(SineAndCosine.apply, leaf(5), 0)
        sorted([])
    assert any("sorted" in str(entry.code) for entry in profile.getstats())
