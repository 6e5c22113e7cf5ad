"""The `float32` loop of `training.py` under DistributedDataParallel: `ranks.py RANKS STEPS`. Rank 0 prints its step."""

import sys
import tempfile

import torch
import torch.distributed as dist
from training import batches, by_hand, mean_step, transformer


def train(rank: int, size: int, steps: int, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    by_hand(torch.nn.parallel.DistributedDataParallel(transformer()), batches(steps, 8, 16, 64))
    if rank == 0:
        print("step", mean_step(steps // 2, steps - 1))
    dist.destroy_process_group()


if __name__ == "__main__":
    size, steps = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (size, steps, folder), nprocs=size)
