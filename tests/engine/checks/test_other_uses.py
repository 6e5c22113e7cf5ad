"""A fault of a use that the program never makes is a warning, and an error once the program makes it."""

import pytest
import torch
from torch.autograd import Function

import gradcheck_cli
from tests.support.gallery import assert_clean, assert_found, examine, leaf, op, sound

uses = pytest.mark.parametrize(("is_used", "severity"), [(False, "warning"), (True, "error")], ids=["once", "twice"])


class Frugal(Function):
    """Its backward works in the tensor that forward kept."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope.mul_(grad).clone()


@uses
def test_a_second_backward_in_a_case(is_used, severity):
    def program(x):
        y = Frugal.apply(x)
        if is_used:
            torch.autograd.grad(y.sum(), x, retain_graph=True)
        return y

    result = examine(lambda: (program, (leaf(4),)))
    assert [(finding.code, finding.severity) for finding in result.findings] == [("nondeterministic", severity)]


@uses
def test_a_second_backward_in_a_program(is_used, severity):
    with gradcheck_cli.watch(seed=0) as watched:
        y = Frugal.apply(leaf(4))
        for _ in range(1 + is_used):
            (y * torch.randn(4)).sum().backward(retain_graph=True)
    assert_found(watched.result, "nondeterministic", None, cause="second-backward", severity=severity)


def test_a_generated_vmap_rule_that_raises():
    class Clipped(Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x if x.isfinite().all() else x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    assert_found(examine(lambda: (Clipped.apply, (leaf(4),))), "wrong-vmap", None, severity="warning")
    assert examine(lambda: (torch.vmap(Clipped.apply), (leaf(3, 4),))).verdict == "fail"


def by_memory_order():
    def forward(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).sin()

    return op(forward, lambda grad, x: grad * x.cos())


def made_contiguous_by_a_wrapper(kernel):
    return lambda *args: kernel(*(arg.contiguous() for arg in args))


@sound
def test_a_layout_that_the_calling_line_rules_out():
    kernel = by_memory_order()
    return lambda x: kernel(x.contiguous()), (leaf(3, 4),)


@sound
def test_a_layout_that_a_wrapper_rules_out():
    return made_contiguous_by_a_wrapper(by_memory_order()), (leaf(3, 4),)


def test_a_contiguous_copy_that_is_thrown_away_rules_out_nothing():
    kernel = by_memory_order()
    result = examine(lambda: (lambda x: [x.contiguous(), kernel(x)][1], (leaf(3, 4),)))
    assert_found(result, "layout-dependent", None)


def test_the_calling_line_counts_in_a_running_program_too():
    kernel = by_memory_order()
    with gradcheck_cli.watch(seed=0) as watched:
        kernel(leaf(3, 4).contiguous()).sum().backward()
    assert_clean(watched.result)


@pytest.mark.parametrize("factor", [torch.arange(4) % 2 == 0, 0.5], ids=["a mask", "a number"])
def test_an_argument_that_is_kept_on_the_class(factor):
    class Scale(Function):
        @staticmethod
        def forward(ctx, x, factor):
            Scale.factor = factor
            return x * factor

        backward = staticmethod(lambda ctx, grad: (grad * Scale.factor, None))

    assert_found(examine(lambda: (Scale.apply, (leaf(4), factor))), "shared-state", None)
