"""`with gradcheck_cli.watch()`, in a test and in a notebook."""

import re

import pytest
import torch
from torch import nn

from gradcheck_cli import watch
from tests.support.paths import DOCS, PROGRAMS, marked_line


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, claimed):
        ctx.claimed = claimed
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.claimed * grad, None


gain = Gain.apply


def trainer(claimed=2):
    """Everything is built before the block begins."""
    torch.manual_seed(0)
    model, losses = nn.Linear(3, 1), []
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(steps=3):
        for _ in range(steps):
            optimiser.zero_grad()
            loss = gain(model(torch.randn(4, 3)), claimed).square().mean()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return losses

    return train


def hooks():
    owners = (torch.optim.Optimizer, nn.Module, torch.autograd.Function, torch.autograd.function.BackwardCFunction)
    methods = [{name: value for name, value in vars(owner).items() if hasattr(value, "__get__")} for owner in owners]
    return methods, gain, torch.compile, torch.from_numpy, torch._C._len_torch_function_stack()


def test_it_sees_an_older_optimiser_and_alias_changes_no_loss_and_leaves_no_hook(capsys):
    plain, train = trainer()(), trainer()
    before = hooks()
    with watch() as watched:
        losses = train()
    assert watched.result.verdict == "pass" and "3 steps watched" in watched.result.notes and losses == plain
    assert hooks() == before and capsys.readouterr().out.startswith("PASS watch")


def test_a_finding_raises_nothing_and_can_be_waived():
    train = trainer(claimed=1)
    with watch() as watched:
        train()
    assert not watched and [finding.code for finding in watched.result.findings] == ["wrong-gradient"]
    with watch(ignore=["wrong-gradient:Gain"]) as waived:
        train()
    assert waived.result.verdict == "pass"


def test_steps_end_the_block_and_a_seed_repeats_it():
    train, drawn = trainer(), []
    for _ in range(2):
        with watch(steps=2, seed=7) as watched:
            drawn.append(torch.rand(1))
            train(1000)
        assert "2 steps watched" in watched.result.notes
    assert drawn[0] == drawn[1]


def test_an_error_of_the_block_is_diagnosed_and_goes_on_its_way():
    before = hooks()
    with pytest.raises(RuntimeError, match="inplace operation"), watch() as watched:
        torch.ones(2, requires_grad=True).exp().mul_(2).sum().backward()
    assert watched.result.findings[0].code == "inplace-modified" and hooks() == before


def test_misuse_is_named():
    with pytest.raises(ValueError, match="steps"):
        watch(steps=0)
    with watch() as watched, pytest.raises(RuntimeError, match="until the `with` block has ended"):
        assert watched.result
    assert watched.result.verdict == "inconclusive"


SETUP = PROGRAMS / "front" / "first_cell.py"


def test_the_example_of_the_manual_in_a_notebook(tmp_path):
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    manual = (DOCS / "diagnose.md").read_text(encoding="utf-8")
    (example,) = (block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "watch(" in block)
    cells = (SETUP.read_text(encoding="utf-8"), example, "print(watched.result.verdict, type(halved).__name__)")
    manager, messages = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json")), []
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=300)
        for cell in cells:
            assert (
                client.execute_interactive(cell, output_hook=messages.append, timeout=300)["content"]["status"] == "ok"
            )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    (shown,) = (message["content"]["data"] for message in messages if message["msg_type"] == "display_data")
    assert f"Cell In[1]:{marked_line(SETUP)}" in shown["text/plain"] and "return grad / 2" in shown["text/html"]
    assert [m["content"]["text"] for m in messages if m["msg_type"] == "stream"][-1].startswith("fail")
