# The start of each script that a test gives as text, which may use every name here.
# ruff: noqa: F401
import copy
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
BUG = "bug" in sys.argv
body, head = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 3)
model = nn.Sequential(body, head)
opt = torch.optim.SGD(model.parameters(), lr=0.1)


def batches(count=6):
    for _ in range(count):
        yield torch.randn(5, 4), torch.randint(3, (5,))


def update(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
