"""Cases with DTensors, named as in `programs_on_ranks`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from gradcheck_cli import Case


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(*shape):
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(torch.randn(shape), mesh(), [Shard(0)]).requires_grad_()


def case_sound_parallelized_mlp():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 3))
    parallelize_module(model, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return Case(model, (torch.randn(2, 3, requires_grad=True),), replicated=("input", "output"))


def case_sound_uneven_shards():
    return (lambda x: (x.sin().T @ x, x.exp())), (sharded(5, 2),)


def case_wrong_gradient_of_a_local_view():
    from torch.distributed.tensor import Replicate

    def local(x, weight):
        whole = x.redistribute(placements=[Replicate()])  # <- wrong_gradient_of_a_local_view
        return whole.to_local() * weight  # this needs grad_placements=[Partial()]

    return local, (sharded(4), torch.randn(4, requires_grad=True))


def case_wrong_gradient_of_a_function_of_shards():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

        @staticmethod
        def backward(ctx, grad):
            return 3 * grad  # <- wrong_gradient_of_a_function_of_shards

    return (lambda x: Doubled.apply(x).sin()), (sharded(4),)
