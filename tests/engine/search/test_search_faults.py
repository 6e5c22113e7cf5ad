"""Faults that need another input than the example. Each is found, put in words, and placed."""

import enum
from dataclasses import dataclass
from typing import Literal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradcheck_cli import Case
from gradcheck_cli.cases import mask_pair_faults
from gradcheck_cli.cases._inputs import positives
from tests.support.gallery import leaf
from tests.support.search_gallery import hidden, op, searched


def doubling(backward):
    return op(lambda x: 2 * x, backward)


@hidden("axis 1 of x is above 128 and not a multiple of it")
def test_a_last_block_that_is_left_out(bug):
    def backward(g, x):
        done = g.shape[-1] // 128 * 128 if bug and g.shape[-1] > 128 else g.shape[-1]
        return F.pad(2 * g[..., :done], (0, g.shape[-1] - done))  # <-

    return doubling(backward), (leaf(3, 8),)


@hidden("width (axis 1 of x) is odd")
def test_an_odd_width(bug):
    def forward(x):
        _, width = x.shape
        return x.roll(width // 2, 1)

    def backward(g, x):
        return g.roll((1 if bug else -1) * (x.shape[1] // 2), 1)  # <-

    return op(forward, backward), (leaf(3, 4),)


@hidden("axis 0 of x is above 700")
def test_a_block_size_that_only_the_source_tells(bug):
    def backward(g, x):
        return 2 * g * (torch.arange(len(g)) < (700 if bug else len(g)))  # <-

    return doubling(backward), (leaf(6),)


@hidden("axis 0 of x differs from axis 1 of x")
def test_a_matrix_that_is_not_square(bug):
    def backward(g, x):
        return g.expand_as(x) / x.shape[1 if bug else 0]  # <-

    return op(lambda x: x.mean(0), backward), (leaf(4, 4),)


@hidden("axis 1 of h is above 32")
def test_sizes_that_are_multiples_of_one_another(bug):
    def backward(g, gates, h):
        a, b = gates.chunk(2, 1)
        return torch.cat([g * h * b, g * h * a], 1), g * a * b * (1 + (bug and h.shape[1] > 32))  # <-

    return op(lambda gates, h: gates[:, : h.shape[1]] * gates[:, h.shape[1] :] * h, backward), (leaf(2, 10), leaf(2, 5))


@hidden("dim is 0")
def test_an_omitted_dim(bug):
    def backward(g, x, dim):
        y = x.softmax(dim)
        return y * (g - (g * y).sum(-1 if bug else dim, keepdim=True)), None  # <-

    return (lambda x, dim=-1: op(torch.softmax, backward)(x, dim)), (leaf(3, 5),)


@hidden("how is 'cubic'")
def test_a_string_that_the_source_compares(bug):
    def backward(g, x, power):
        return g * (2 if bug else power) * x ** (power - 1), None  # <-

    def fn(x, how):
        return op(torch.pow, backward)(x, 3 if how == "cubic" else 2)

    return fn, (leaf(5), "square")


class Power(enum.IntEnum):
    SQUARE = 2
    CUBE = 3


@dataclass(frozen=True)
class Config:
    power: Power = Power.SQUARE


@hidden("batch['config'].power is Power.CUBE")
def test_an_enum_deep_in_an_argument(bug):
    def backward(g, x, power):
        return g * (2 if bug else power) * x ** (power - 1), None  # <-

    def fn(batch):
        return op(torch.pow, backward)(batch["x"], int(batch["config"].power))

    return fn, ({"x": leaf(5), "config": Config()},)


@hidden("power is 5")
def test_a_literal(bug):
    def backward(g, x, power):
        return g * (2 if bug and power == 5 else power) * x ** (power - 1), None  # <-

    def fn(x, *, power: "Literal[2, 5]" = 2):
        return op(torch.pow, backward)(x, power)

    return fn, (leaf(6),)


@hidden("temperature is 0.5")
def test_a_setting_of_a_module(bug):
    def backward(g, x, temperature):
        return g / (1 if bug else temperature), None  # <-

    class Cooled(nn.Module):
        def __init__(self, temperature=1.0):
            super().__init__()
            self.temperature, self.linear = temperature, nn.Linear(3, 2)

        def forward(self, x):
            return op(torch.div, backward)(self.linear(x), self.temperature)

    return Cooled(), (leaf(4, 3),)


@hidden("the module is in training mode")
def test_training_mode(bug):
    def backward(g, x, keep):
        return g * (1 if bug else keep), None  # <-

    class Drop(nn.Module):
        def forward(self, x):
            return op(torch.mul, backward)(x, F.dropout(torch.ones_like(x), 0.5, self.training))

    return Drop().eval(), (leaf(4, 6),)


@hidden("weight is a tensor of shape (4, 5)")
def test_an_optional_tensor(bug):
    def backward(g, x, weight):
        return g * (1 if weight is None else weight ** (1 + bug) / (weight if bug else 1) ** 2), None  # <-

    def fn(x, weight=None):
        return op(lambda x, w: x.clone() if w is None else x * w, backward)(x, weight)

    return fn, (leaf(4, 5),)


@hidden("index repeats a value")
def test_a_repeated_index(bug):
    def backward(g, x, index):
        return torch.zeros_like(x).index_put_((index,), g, accumulate=not bug), None  # <-

    return op(lambda x, index: x[index], backward), (leaf(7, 2), torch.tensor([5, 0, 3]))


@hidden("labels holds skip (-100)")
def test_a_label_that_is_ignored(bug):
    def backward(g, x, labels, skip):
        kept = (labels != skip)[:, None]
        gradient = (x.softmax(1) - F.one_hot(labels.clamp_min(0), x.shape[1])) * kept
        return g * gradient / (len(x) if bug else kept.sum()), None, None  # <-

    def fn(x, labels, skip=-100):
        return op(lambda x, y, skip: F.cross_entropy(x, y, ignore_index=skip), backward)(x, labels, skip)

    return fn, (leaf(6, 4), torch.tensor([1, 3, 0, 2, 2, 1]))


@hidden("x holds a zero", "non-finite")
def test_a_zero(bug):
    def backward(g, x):
        others = torch.stack([x.flatten().roll(-i)[1:].prod() for i in range(x.numel())]).view_as(x)
        return g * (x.prod() / x if bug else others)  # <-

    return op(lambda x: x.prod(), backward), (torch.tensor([0.8, -1.3, 1.1], requires_grad=True),)


@hidden("b does not require grad", "wrong-gradient")
def test_a_frozen_input(bug):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b if b.requires_grad or not bug else torch.ones_like(b))
            return a * b

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return g * b, g * a  # <-

    return Product.apply, (leaf(5), leaf(5))


@hidden("target requires grad")
def test_an_input_that_the_example_does_not_differentiate(bug):
    def backward(g, x, target):
        return 2 * g * (x - target), 2 * g * (x - target) * (1 if bug else -1)  # <-

    return op(lambda x, target: (x - target) ** 2, backward), (leaf(5), torch.randn(5))


@hidden("gain has size 1 along axis 0")
def test_broadcasting(bug):
    def backward(g, x, gain):
        whole = g * x
        return g * gain, whole[:1] if bug and whole.shape != gain.shape else whole  # <-

    return op(lambda x, gain: x * gain, backward), (leaf(3, 4), leaf(3, 4))


@hidden("axis 0 of q is twice axis 0 of k")
def test_keys_that_serve_groups_of_queries(bug):
    def forward(q, k):
        return q @ k.repeat_interleave(len(q) // len(k), 0).mT

    def backward(g, q, k):
        each, group = g.mT @ q, len(q) // len(k)
        summed = each.unflatten(0, (group, -1)).sum(0) if bug else each.unflatten(0, (-1, group)).sum(1)
        return g @ k.repeat_interleave(group, 0), summed  # <-

    return op(forward, backward), (leaf(2, 5, 3), leaf(2, 4, 3))


@hidden("x has one more axis in front")
def test_another_rank(bug):
    def backward(g, x):
        return g - g.mean(1 if bug else -1, keepdim=True)  # <-

    return op(lambda x: x - x.mean(-1, keepdim=True), backward), (leaf(3, 4),)


@hidden("axis 0 of x is above 64", "wrong-output")
def test_an_output_that_parts_from_the_reference(bug):
    def fn(x):
        return x[: 64 if bug else None].sum()  # <-

    return Case(fn, (leaf(6),), reference=torch.sum)


def test_the_mask_pair_fault_that_needs_one_positive_is_found_from_three():
    def build():
        case = mask_pair_faults.case_squeezed_index()
        return Case(case.fn, (case.args[0], positives(4, 4, [(0, 1), (2, 2), (3, 0)])), reference=case.reference)

    found = {finding.code: finding.evidence["needs"] for finding in searched(build, search=20).findings}
    assert found == {"index-rank": "fails when weight holds exactly one 1"}


@pytest.mark.thorough
@hidden("axis 0 of 0.weight is above 8")
def test_a_width_that_only_the_weights_have(bug):
    def backward(g, x):
        return g * x.cos() * (1 + (bug and x.shape[-1] > 8))  # <-

    class Sine(nn.Module):
        def forward(self, x):
            return op(torch.sin, backward)(x)

    return nn.Sequential(nn.Linear(3, 5, bias=False), Sine(), nn.Linear(5, 2, bias=False)), (leaf(4, 3),)


@hidden("axis 0 of index is not 1 and index repeats a value")
def test_a_repeat_that_only_growth_brings(bug):
    def backward(g, x, index):
        return torch.zeros_like(x).index_put((index,), g, accumulate=not bug), None  # <-

    return op(lambda x, index: x[index], backward), (leaf(6, 3), torch.tensor([2]))
