"""Loops under FSDP, in a group of one rank."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.programs.training.common import batches, faulty, network


@contextlib.contextmanager
def sharded_classifier():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, mesh = network(), init_device_mesh("cpu", (1,))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
        yield model, torch.optim.SGD(model.parameters(), lr=0.1)
    finally:
        dist.destroy_process_group()


@faulty("stale-gradient")
def never_cleared(bug, period=1, reshards=True):
    with sharded_classifier() as (model, opt):
        for step, (x, y) in enumerate(batches(10), 1):
            model.set_requires_gradient_sync(step % period == 0)
            model.set_reshard_after_backward(reshards or step % period == 0)
            F.cross_entropy(model(x), y).backward()  # <-
            if step % period == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                opt.step()
                if not bug:
                    opt.zero_grad(set_to_none=period == 1)


@faulty("stale-gradient")
def never_cleared_after_accumulating(bug):
    never_cleared(bug, period=2)


@faulty("stale-gradient")
def never_cleared_after_accumulating_on_gathered_weights(bug):
    never_cleared(bug, period=2, reshards=False)


@faulty("discarded-gradient")
def cleared_before_the_step(bug):
    with sharded_classifier() as (model, opt):
        for x, y in batches():
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if bug:
                opt.zero_grad()  # <-
            opt.step()


@faulty("misplaced-clip")
def clipped_after_the_step(bug):
    with sharded_classifier() as (model, opt):
        for x, y in batches():
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if bug:
                opt.step()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # <-
            if not bug:
                opt.step()
