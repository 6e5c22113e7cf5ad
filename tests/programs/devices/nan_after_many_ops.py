"""A NaN after 200 ops, in `forward` or in `backward` as the argument says. It fails if the device is read too often."""

import sys

import torch

from gradcheck_cli._engine.devices.sim.tensor import SimTensor

reads = []
for name in ("item", "tolist"):
    read = getattr(SimTensor, name)
    setattr(SimTensor, name, lambda self, read=read: reads.append(None) or read(self))

w = torch.ones(3, device="cuda", requires_grad=True)
for step in range(2):
    x = w
    for _ in range(200):
        x = x.sin()
    if step:
        x = (x * 0).sqrt() if sys.argv[1] == "backward" else (x * 0 - 1).log()  # <-
    x.sum().backward()
    assert 0 < len(reads) < 20, len(reads)
