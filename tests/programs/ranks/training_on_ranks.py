"""Training on several ranks: `training_on_ranks.py LAUNCH LOOP...`. `# <-` marks the line of each faulty loop."""

import contextlib
import ctypes
import multiprocessing
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from programs_on_ranks import Enter, Gather, GatherOwn, Leave, OffOnOne, is_last, summed
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

off_on_one = OffOnOne.apply


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    torch.manual_seed(1 + dist.get_rank())
    return model


def train(model, loss=None, steps=3, before_step=lambda step: None, lr=0.1):
    optimiser = torch.optim.SGD(model.parameters(), lr=lr)
    for step in range(steps):
        optimiser.zero_grad()
        x = torch.randn(4, 3)
        (loss(x, step) if loss else model(x).square().mean()).backward()  # <- never_reduced
        before_step(step)
        optimiser.step()  # <- own_rate


def contrasting(gather):
    model = DDP(network())
    train(model, lambda x, step: (model(x) @ gather.apply(model(x.flip(0))).flatten(0, 1).T).logsumexp(1).mean(), 2)


def ddp():
    contrasting(Gather)


def with_a_loader():
    """The last batch is shorter, and only rank 0 evaluates."""
    model, data = DDP(network()), torch.arange(15.0).view(5, 3) / 9
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = torch.utils.data.DistributedSampler(data)
    for x in torch.utils.data.DataLoader(data, 2, sampler=sampler, num_workers=1, multiprocessing_context="fork"):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    if not dist.get_rank():
        with torch.no_grad():
            model.module(data)


def on_gpus():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    local = int(os.environ["LOCAL_RANK"])
    assert local < torch.cuda.device_count()
    torch.cuda.set_device(local)
    model = DDP(network().to(local), device_ids=[local], process_group=dist.new_group(backend="nccl"))
    train(model, lambda x, step: model(x.cuda()).square().mean(), 2)
    mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
    split = parallelize_module(network().cuda(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(split, lambda x, step: split(summed(x.cuda())).square().mean(), 2)


def accumulation_and_uneven_inputs():
    model = DDP(network())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            for _ in range(2 + is_last()):
                model(torch.randn(3 + is_last(), 3)).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimiser.step()
                optimiser.zero_grad()
    for step in range(4):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(torch.randn(4, 3)).square().mean().backward()
        if step % 2:
            optimiser.step()
            optimiser.zero_grad()


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    train(model, before_step=lambda step: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


def tensor_parallel():
    shared, rounding = network()[2], 1 + 2e-7 * is_last()  # as from a kernel that sums in another order
    own = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 4, bias=False))
    nn.init.zeros_(own[0].bias)

    def loss(x, step):
        return shared(Leave.apply(own(Enter.apply((rounding * summed(x)).requires_grad_())))).square().mean()

    train(nn.ModuleList([own, shared]), loss, 2)


def wrong_on_one_rank():
    model = DDP(network())
    train(model, lambda x, step: off_on_one(model(x)).square().mean(), 1)


def wrong_gather():
    contrasting(GatherOwn)


def nan_in_backward():
    model = DDP(network())
    train(model, lambda x, step: (model(x).abs() * (step < 1 or not is_last())).sqrt().mean())  # <- nan_in_backward


def nan_before_a_collective():
    model = network()
    train(model, lambda x, step: summed((x.abs() - 9 * is_last()).log()).sum() * model(x).sum())  # <- nan_before_a


def bypass():
    model = DDP(network())
    train(model, lambda x, step: (model if step < 2 else model.module)(x).square().mean())  # <- bypass


def never_synced():
    model = DDP(network())
    with model.no_sync():
        train(model, lambda x, step: model(x).square().mean())  # <- never_synced


def never_reduced():
    train(network())


def local_clip():
    model = DDP(network())

    def clip(step):
        for parameter in model.parameters():
            parameter.grad.div_(torch.randn(4).norm())  # <- local_clip

    train(model, before_step=clip)


def clip_by_own_shards():
    """The Functions are sound, and must not be blamed once the ranks give them different values."""
    shared, own = network()[0], nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2, bias=False))
    model = nn.ModuleList([shared, own])

    def clip(step):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # <- clip_by_own_shards

    train(model, lambda x, step: Leave.apply(own(Enter.apply(shared(summed(x))))).square().mean(), 2, clip, lr=10)


def own_rate():
    train(DDP(network()), lr=0.1 + is_last())


def own_noise():
    model = DDP(network())

    @torch.no_grad()
    def shake(step):
        model.module[2].bias.add_(step * torch.randn(2))  # <- own_noise

    train(model, before_step=shake)


def breaking(breakdown):
    train(DDP(network()), before_step=lambda step: is_last() and breakdown())


def crash():
    breaking(lambda: ctypes.string_at(0))  # <- crash


def hang():
    breaking(lambda: (print("stuck", os.getpid(), flush=True), time.sleep(1000)))  # <- hang


def skip():
    train(network(), steps=1)
    if not is_last():
        dist.barrier()  # <- skip


def main(rank, store, loops):
    dist.init_process_group(
        "gloo", **({"init_method": f"file://{store}", "rank": rank, "world_size": 2} if store else {})
    )
    for loop in loops:
        globals()[loop]()
    dist.destroy_process_group()


if __name__ == "__main__":
    launch, *loops = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        if launch == "spawn":
            torch.multiprocessing.spawn(main, (f"{folder}/store", loops), nprocs=2)
        elif launch == "fork":  # a new pair for each loop
            torch.optim.SGD(nn.Linear(1, 1).parameters())  # its imports are slow
            list(torch.utils.data.DataLoader(range(2), num_workers=1))
            for loop in loops:
                fork = multiprocessing.get_context("fork").Process
                pair = [fork(target=main, args=(rank, f"{folder}/{loop}", [loop])) for rank in range(2)]
                for method in (fork.start, fork.join):
                    list(map(method, pair))
        else:
            main(None, None, loops)
