"""Has no main guard, and saves its model however it ends."""

import atexit
import subprocess
import sys
from pathlib import Path

import torch


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


model = torch.nn.Linear(4, 4)
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
atexit.register(Path("best.pt").write_text, "at exit")
viewer = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
with open("log.txt", "w") as log:
    try:
        for step in range(20):
            print(step, file=log)
            optimiser.zero_grad()
            loss = Sine.apply(model(torch.randn(3, 4))).square().mean()
            (loss * float("nan") if "nan" in sys.argv else loss).backward()
            optimiser.step()
    finally:
        torch.save(model.state_dict(), "best.pt")


def late(x):
    return x.cos()
