"""Cases that make the simulated device fail as a real one can, and sound ones that run after them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradcheck_cli._engine.devices.sim import stream


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def square(fails):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            y = x * x
            if x.is_cuda and fails("forward", x):
                stream.fail("an illegal memory access was encountered")
            return y

        @staticmethod
        def backward(ctx, g):
            dx = 2 * g * ctx.saved_tensors[0]
            if g.is_cuda and fails("backward", g):
                stream.fail("an illegal memory access was encountered")
            return dx

    return lambda x: Square.apply(x.sin()).cos()


def case_kernel_fails_in_forward():
    return square(lambda phase, x: phase == "forward"), (leaf(4),)


def case_kernel_fails_in_backward():
    return square(lambda phase, x: phase == "backward"), (leaf(4),)


def case_kernel_fails_on_a_probe():
    return square(lambda phase, x: x.dtype == torch.float64 or not x.is_contiguous()), (leaf(4),)


def case_probability_above_one():
    return lambda p: F.binary_cross_entropy(p.exp() + 1, torch.ones_like(p)), (leaf(4),)


def refuse(*args):
    raise ValueError("no")


def case_tensor_hook_raises():
    def hooked(x):
        y = x * 2
        y.register_hook(refuse)
        return y.sin()

    return hooked, (leaf(3),)


def case_module_hook_raises():
    layer = nn.Linear(3, 3)
    layer.register_full_backward_hook(refuse)
    return layer, (leaf(2, 3),)


def case_checkpoint_differs():
    def attend(x):
        cache = []

        def block(x):
            cache.append(x)
            return (x @ torch.cat(cache).T).softmax(-1) @ torch.cat(cache)

        return checkpoint(block, x, use_reentrant=False)

    return attend, (leaf(2, 3),)


def mixed(bias):
    def run(net, x):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return net(x) * (1 + bias * x.is_cuda)

    return run, (nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)), leaf(64, 32))


def case_differs_under_autocast():
    return mixed(0.01)


def case_fine_autocast():
    return mixed(0)


def case_fine_saturated_probabilities():
    p = (8 * torch.randn(64)).sigmoid().clamp(1e-7, 1 - 1e-7)
    return F.binary_cross_entropy, (p.requires_grad_(), (p > 0.5).float())


def case_fine_lengths():
    def pack(x, order, lengths):
        return nn.utils.rnn.pack_padded_sequence(x.index_select(0, order), lengths).data

    return pack, (leaf(3, 2, 2), torch.tensor([2, 1, 0]), torch.tensor([3, 2]))


def case_fine_reads_as_cuda():
    def asks(x):
        assert x.device.type == "cuda" and torch.cuda.get_device_capability(x.device) == (9, 0)
        with torch.cuda.device(x.device), torch.autocast(x.device.type):
            product = torch.ones(2, 2, device=x.device).float() @ torch.ones(2, 2, device="cuda").float()
            assert (product.dtype, product.softmax(0).dtype) == (torch.float16, torch.float32)
        return x.sin()

    return asks, (leaf(3),)
