"""A case file and a script in which rank 1 says that it is ready, and then keeps rank 0 waiting."""

import pathlib
import time

import torch.distributed as dist

RANKS = 2


def case_idle():
    if dist.get_rank():
        pathlib.Path("ready").touch()
        time.sleep(1000)
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group()
    case_idle()
