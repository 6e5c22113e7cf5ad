"""Builds square.cu, launches it twice, and writes the CPU seconds of each to seconds.json."""

import json
import os
from pathlib import Path

import torch
from torch.utils.cpp_extension import load

THREADS = 2**20
seconds = {}


def timed(name, work):
    before = sum(os.times()[:4])
    result = work()
    seconds.setdefault(name, sum(os.times()[:4]) - before)
    Path("seconds.json").write_text(json.dumps(seconds))
    return result


extension = timed("build", lambda: load("square", ["square.cu"]))


def case_launch():
    def once(x):
        if "launch" not in seconds:  # the first call has every check on
            large = torch.ones(THREADS, device=x.device)
            for name in ("first launch", "launch"):
                timed(name, lambda: extension.product(large, large, 1.0))
        return x.sin()

    return once, (torch.randn(3, requires_grad=True),)
