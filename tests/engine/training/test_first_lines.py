"""Errors of a training script whose line to edit is not the line that raised."""

import pytest

HEAD = """\
import torch
from torch import nn
model, x = nn.Linear(4, 4), torch.randn(3, 4)
"""
SCRIPTS = {
    "a no_grad on a caller": """
class Descent(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure):
        return closure()  # <-
Descent(model.parameters(), {}).step(lambda: model(x).sum().backward())
""",
    "an eps that float16 cannot hold": """
table = nn.Embedding(9, 4).half()
optimiser = torch.optim.Adam(table.parameters())  # <-
for row in range(3):
    optimiser.zero_grad()
    table(torch.tensor(row)).float().sum().backward()
    optimiser.step()
""",
    "a detach beside a frozen critic": """
critic = nn.Linear(4, 1)
optimiser = torch.optim.SGD([*model.parameters(), *critic.parameters()], 0.1)
for _ in range(4):
    optimiser.zero_grad()
    critic(x).sum().backward()
    fake = model(x)
    critic.requires_grad_(False)
    fooled = critic(fake.detach()).mean()  # <-
    critic.requires_grad_(True)
    (fake.abs().mean() + fooled).backward()
    optimiser.step()
""",
    "a missing return": """
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, y: 2 * x)
    @staticmethod
    def backward(ctx, grad):
        twice = 2 * grad  # <-
Double.apply(model(x), 1).sum().backward()
""",
    "a gradient that DDP gets twice": """
from torch.utils.checkpoint import checkpoint
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
class Twice(nn.Sequential):
    def forward(self, x):
        x = self[1](x)
        return sum(checkpoint(self[0], x, use_reentrant=True) for _ in range(2))  # <-
wrapped = nn.parallel.DistributedDataParallel(Twice(model, nn.Linear(4, 4)))
wrapped(x.requires_grad_()).sum().backward()
""",
}


@pytest.mark.parametrize("fault", SCRIPTS)
def test_the_line_to_edit_comes_first(project, fault):
    project.variables["GLOO_SOCKET_IFNAME"] = "lo"
    project.write("train.py", HEAD + SCRIPTS[fault])
    (case,) = project.run("diagnose", "--format", "json", "train.py").cases.values()
    assert case["verdict"] == "fail" and case["findings"][0]["locations"][0]["source"].endswith("# <-"), case
