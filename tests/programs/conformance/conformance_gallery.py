"""Faulty and sound Functions, each with the verdict that every way in has to give it.

An entry returns a program and its arguments. Its Function has the entry's name, and on ranks it communicates.
"""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist

ENTRIES = {}


@dataclass
class Entry:
    build: object
    verdict: str
    code: str | None
    assume: tuple = ()
    departs: dict = field(default_factory=dict)  # by way in: its verdict, and the row of exceptions that allows it


def entry(verdict, code=None, **options):
    def register(build):
        ENTRIES[build.__name__] = Entry(build, verdict, code, **options)
        return build

    return register


def function(name, forward, backward):
    """Make a Function from `forward(*args)` and `backward(*upstream, *args)`."""

    def run_forward(ctx, a, b=None):
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(torch.zeros(1))
        args = (a,) if b is None else (a, b)
        ctx.save_for_backward(*args)
        return forward(*args)

    def run_backward(ctx, *upstream):
        return backward(*upstream, *ctx.saved_tensors)

    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    return type(name, (torch.autograd.Function,), methods).apply


def leaf(*shape):
    return torch.randn(shape).requires_grad_()


def positive_definite():
    half = torch.randn(3, 3)
    return (half @ half.T + 3 * torch.eye(3)).requires_grad_()


@entry("pass")
def sound():
    return function("sound", torch.sin, lambda grad, x: grad * x.cos()), (leaf(3, 4),)


@entry("pass")
def sound_at_a_kink():
    x = torch.tensor([0.0, 1.0, -1.0, 0.0], requires_grad=True)
    return function("sound_at_a_kink", torch.relu, lambda grad, x: grad * (x > 0)), (x,)


@entry("pass")
def sound_at_equal_tensors():
    add = function("sound_at_equal_tensors", lambda a, b: a + 2 * b, lambda grad, a, b: (grad, 2 * grad))
    return add, (a := leaf(4), a.detach().clone().requires_grad_())


@entry("fail", "wrong-gradient")
def doubled():
    return function("doubled", torch.sin, lambda grad, x: 2 * grad * x.cos()), (leaf(3, 4),)


@entry("fail", "wrong-gradient")
def off_by_a_little():
    x = torch.randn(12, dtype=torch.float64).requires_grad_()
    return function("off_by_a_little", torch.sin, lambda grad, x: (1 + 2e-5) * grad * x.cos()), (x,)


@entry("fail", "wrong-gradient")
def swapped_at_equal_tensors():
    add = function("swapped_at_equal_tensors", lambda a, b: a + 2 * b, lambda grad, a, b: (2 * grad, grad))
    return add, (a := leaf(4), a.detach().clone().requires_grad_())


@entry("fail", "wrong-gradient")
def transposed_at_the_identity():
    linear = function("transposed_at_the_identity", torch.mm, lambda grad, x, w: (grad @ w.T, grad.T @ x))
    return linear, (leaf(4, 3), torch.eye(3).requires_grad_())


@entry("fail", "wrong-gradient")
def no_transpose_at_the_identity():
    linear = function("no_transpose_at_the_identity", torch.mm, lambda grad, x, w: (grad @ w, x.T @ grad))
    return linear, (leaf(4, 3), torch.eye(3).requires_grad_())


@entry("fail", "wrong-gradient")
def five_at_a_kink():
    def backward(grad, x):
        return grad * torch.where(x == 0, 5.0, (x > 0).to(x.dtype))

    return function("five_at_a_kink", torch.relu, backward), (torch.tensor([0.0, 1.0, -1.0, 0.0], requires_grad=True),)


@entry("fail", "backward-missing")
def no_gradient_for_one():
    return function("no_gradient_for_one", torch.mul, lambda grad, a, b: (grad * b, None)), (leaf(4), leaf(4))


@entry("fail", "mutates-upstream")
def overwrites_its_upstream():
    return function("overwrites_its_upstream", torch.sin, lambda grad, x: grad.mul_(x.cos())), (leaf(3, 4),)


@entry("fail", "layout-dependent")
def ignores_strides():
    def backward(grad, x):
        return grad * x.as_strided(x.shape, (x.shape[1], 1)).cos()

    return function("ignores_strides", torch.sin, backward), (leaf(3, 4),)


def with_norm(name):
    """A Function that also returns a statistic, and ignores that output's gradient."""
    return function(name, lambda x: (2 * x, x.norm()), lambda grad, of_norm, x: 2 * grad)


@entry("pass")
def ignores_an_unused_output():
    both = with_norm("ignores_an_unused_output")
    return lambda x: both(x)[0].sin(), (leaf(4),)


@entry("fail", "wrong-gradient")
def ignores_a_used_output():
    both = with_norm("ignores_a_used_output")
    return lambda x: torch.mul(*both(x)), (leaf(4),)


@entry("pass", departs={"pytest": ("fail", "cancelling pair")})
def right_only_together():
    shrink = function("right_only_together", torch.sin, lambda grad, x: grad * x.cos() / 8)
    grow = function("right_only_together", torch.clone, lambda grad, x: 8 * grad)
    return lambda x: grow(shrink(x)), (leaf(4),)


def log_determinant(name):
    """It symmetrises the gradient, which is right only for a matrix that has to stay symmetric."""

    def backward(grad, a, weights):
        whole = grad * (a.inverse().T + weights)
        return (whole + whole.T) / 2, None

    weights = torch.arange(9.0).reshape(3, 3)
    apply = function(name, lambda a, weights: a.logdet() + (a * weights).sum(), backward)
    return lambda a: apply(a, weights)


@entry("inconclusive")
def symmetric_by_chance():
    return log_determinant("symmetric_by_chance"), (positive_definite(),)


@entry("pass", assume=("symmetric:symmetric_as_declared.a",))
def symmetric_as_declared():
    return log_determinant("symmetric_as_declared"), (positive_definite(),)


@entry("pass")
def symmetric_as_forward_shows():
    def forward(a):
        return torch.linalg.cholesky(a).diagonal().log().sum()

    return function("symmetric_as_forward_shows", forward, lambda grad, a: grad * a.inverse() / 2), (
        positive_definite(),
    )


@entry("fail", "wrong-gradient", assume=("symmetric:wrong_although_declared.a",))
def wrong_although_declared():
    twice = function("wrong_although_declared", torch.logdet, lambda grad, a: 2 * grad * a.inverse())
    return twice, (positive_definite(),)


def train(name):
    """Run an entry as a training program does."""
    program, args = ENTRIES[name].build()
    optimiser = torch.optim.SGD(args, lr=0.01)
    output = program(*args)
    (output * torch.randn_like(output)).sum().backward()
    optimiser.step()
