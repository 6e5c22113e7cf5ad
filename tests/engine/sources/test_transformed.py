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


@pytest.mark.thorough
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


def cube(*, is_right_twice=True, tangent_factor=3):
    class Cube(Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x**3)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return 3 * grad * x * (x if is_right_twice else x.detach())

        jvp = staticmethod(lambda ctx, tangent: tangent_factor * tangent * ctx.saved_tensors[0] ** 2)

    return Cube.apply


SECOND_ORDER = {
    "func": lambda f: torch.func.grad(lambda x: f(x).sum())(leaf(4)).sum().backward(),
    "autograd": lambda f: torch.autograd.grad(f(x := leaf(4)).sum(), x, create_graph=True),
}


def codes_in_a_test(body):
    with calls_in_tests(Settings()) as calls:
        body()
    assert calls.bug is None
    return [finding.code for record in calls.records() for finding in record.findings]


@pytest.mark.parametrize("use", SECOND_ORDER)
@pytest.mark.parametrize("is_right", [True, False])
def test_a_second_derivative_is_checked_once_a_test_takes_it(use, is_right):
    codes = codes_in_a_test(lambda: SECOND_ORDER[use](cube(is_right_twice=is_right)))
    assert codes == ([] if is_right else ["wrong-second-order"])


@pytest.mark.parametrize("factor", [3, 2])
def test_a_jvp_is_checked_where_it_is_used(factor):
    function = cube(tangent_factor=factor).__self__

    def program(x):
        return torch.func.jvp(function.apply, (x,), (torch.ones_like(x),))[1]

    expected = [] if factor == 3 else ["wrong-jvp"]
    assert [finding.code for finding in gradcheck_cli.check(program, leaf(4)).findings] == expected
    assert codes_in_a_test(lambda: program(leaf(4))) == expected


def test_samples_of_one_number_are_taken_from_all_over_the_batch():
    class Elu(Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: torch.nn.functional.elu(x))
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, grad: grad * (ctx.saved_tensors[0] > 0))

    assert codes_in_a_test(lambda: torch.vmap(Elu.apply)(torch.linspace(2, -2, 12).requires_grad_())) == [
        "wrong-gradient"
    ]
