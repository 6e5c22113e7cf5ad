"""A Function that a program or a test calls only inside a transform is checked too."""

import pytest
import torch
from torch.autograd import Function

import gradcheck_cli
from gradcheck_cli._engine import calls_in_tests
from gradcheck_cli._model.settings import Settings
from tests.support.gallery import leaf

USES = {
    "vmap": lambda f: torch.vmap(f, in_dims=1)(leaf(3, 4)).sum().backward(),
    "nested vmap": lambda f: torch.vmap(torch.vmap(f))(leaf(2, 3, 4)).sum().backward(),
    "grad": lambda f: torch.func.grad(lambda x: f(x).sum())(torch.randn(4)),
    "vmap of grad": lambda f: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(torch.randn(3, 4)),
    "jacrev": lambda f: torch.func.jacrev(f)(torch.randn(4)),
}
each_use = pytest.mark.parametrize("use", USES)
both_ways = pytest.mark.parametrize(("power", "verdict"), [(2, "pass"), (1, "fail")], ids=["sound", "faulty"])


def tanh(power):
    class Tanh(Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.tanh())
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(output))
        backward = staticmethod(lambda ctx, grad: grad * (1 - ctx.saved_tensors[0] ** power))

    return Tanh.apply


@each_use
@both_ways
def test_in_a_program(use, power, verdict):
    with gradcheck_cli.watch(seed=0) as watched:
        USES[use](tanh(power))
    assert {check.name: check.status for check in watched.result.checks}["Tanh"] == verdict


@each_use
@both_ways
def test_in_a_test(use, power, verdict):
    with calls_in_tests(Settings()) as calls:
        USES[use](tanh(power))
    assert calls.bug is None
    assert [record.settled().status.status for record in calls.records() if record.calls] == [verdict]
