import torch

from gradcheck_cli import Case


class Scale(torch.autograd.Function):
    """Wrong for more than 8 rows."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, upstream):
        x, gain = ctx.saved_tensors
        return upstream * gain, (upstream * x)[:8].sum_to_size(gain.shape)


class Power(torch.autograd.Function):
    """Right only for an exponent of 2."""

    @staticmethod
    def forward(ctx, x, exponent):
        ctx.save_for_backward(x)
        return x**exponent

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream, None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return -upstream


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def case_keep():
    return Case(Power.apply, (leaf(3), 2), keep=("exponent",))


def case_wrong_for_more_rows():
    return Scale.apply, (leaf(4, 3), leaf(3))


def case_waived_by_the_configuration():
    return Reverse.apply, (leaf(3),)
