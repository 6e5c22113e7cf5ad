"""What goes to compiled code keeps the dtype that the user asked for."""

import ctypes

import torch

from tests.support.gallery import fault, leaf, op, sound


def through_a_float_pointer(tensor):
    """Read a tensor's memory as a kernel does that takes a `float*`."""
    given = tensor.float().contiguous()
    floats = (ctypes.c_float * given.numel()).from_address(given.data_ptr())
    return torch.tensor(list(floats), dtype=torch.float32).view(tensor.shape)


@fault("wrong-gradient")
def test_a_backward_in_float32_behind_a_cast(bug):
    def backward(grad, x):
        return through_a_float_pointer(grad * x.cos() * (1 + bug)).to(grad.dtype)  # <-

    return op(torch.sin, backward), (leaf(3, 13),)


@sound
def test_a_mask_from_a_seed_is_another_in_another_dtype():
    def mask(like):
        return torch.rand(like.shape, generator=torch.Generator().manual_seed(3)) > 0.2

    return op(lambda x: x * mask(x), lambda grad, x: grad * mask(x)), (leaf(5, 4),)
