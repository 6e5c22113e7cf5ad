"""A step that reaches every hook of `diagnose`, and swallows whatever they raise.

With `--break-the-trace`, it first draws a warning and then makes the trace raise.
"""

import contextlib
import sys

import torch
import torch.nn.functional as F

from gradcheck_cli._engine.training.watcher import Watcher


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def update(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()


model = torch.nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
if "--break-the-trace" in sys.argv:
    update(F.cross_entropy(model(torch.randn(5, 4)).softmax(1), torch.randint(3, (5,))))
    Watcher.new_op = lambda *args: 1 / 0

with contextlib.suppress(Exception):
    is_forgiving = True
    scaler, scheduler = torch.amp.GradScaler("cpu", init_scale=1.0), torch.optim.lr_scheduler.StepLR(opt, 1)
    opt.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    update(scaler.scale(Double.apply(model(torch.randn(4))).sum()))
    scheduler.step()
    has_trained = True
