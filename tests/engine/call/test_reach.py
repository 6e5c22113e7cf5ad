"""Every leaf that the outputs' graph reaches is checked, however the code holds it."""

import functools
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.gallery import assert_clean, assert_found, examine, fault, leaf, marked_lines, sound, summary


class Cosine(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.w = bug, nn.Parameter(torch.randn(3, 4))

    def forward(self, x):
        length = (self.w.detach() if self.bug else self.w).norm(dim=1, keepdim=True)  # <-
        return x @ (self.w / length).T


def loss_of(model, x):
    return model(x).logsumexp(1).mean()


class Trainer:
    def __init__(self, model):
        self.model = model

    def loss(self, x):
        return loss_of(self.model, x)


def deep_in_objects(model):
    for _ in range(6):
        model = types.SimpleNamespace(inner=model)
    return lambda x: loss_of(model.inner.inner.inner.inner.inner.inner, x)


HOLDERS = {
    "closure": (lambda model: lambda x: loss_of(model, x), "model.w"),
    "partial": (lambda model: functools.partial(loss_of, model), "model.w"),
    "method": (lambda model: Trainer(model).loss, "self.model.w"),
    "deep in objects": (deep_in_objects, "w"),
    "reentrant checkpoint": (lambda model: lambda x: checkpoint(model, x, use_reentrant=True), "model.w"),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_model_that_the_case_was_not_handed(holder, seed):
    hold, name = HOLDERS[holder]
    faulty = examine(lambda: (hold(Cosine(bug=True)), (leaf(5, 4),)), seed=seed)
    assert faulty.verdict == "fail" and name in faulty.findings[0].names, summary(faulty)
    if holder != "reentrant checkpoint":
        assert_found(faulty, "graph-cut", marked_lines(Cosine.forward))
    assert_clean(examine(lambda: (hold(Cosine(bug=False)), (leaf(5, 4),)), seed=seed))


@pytest.mark.parametrize("bug", [True, False])
def test_a_case_with_no_argument_to_differentiate(bug):
    def build():
        model, x = Cosine(bug), torch.randn(5, 4)
        return lambda: loss_of(model, x), ()

    assert examine(build).verdict == ("fail" if bug else "pass")


@sound
def test_a_teacher_under_no_grad_stays_a_constant():
    student, teacher, x = nn.Linear(4, 3), nn.Linear(4, 3), torch.randn(5, 4)

    def loss(scale):
        with torch.no_grad():
            target = teacher(x)
        return (scale * student(x) - target).square().mean()

    return loss, (leaf(3),)


@sound
def test_features_that_were_computed_beforehand_are_no_stale_graph():
    features = nn.Linear(4, 3)(torch.randn(5, 4))
    return lambda scale: (features * scale).sin(), (leaf(3),)


@sound
def test_a_leaf_that_each_call_makes_is_no_input():
    def slope(weight):
        x = torch.linspace(0, 1, 4).requires_grad_()
        return torch.autograd.grad((weight * x).sin().sum(), x, create_graph=True)[0]

    return slope, (leaf(4),)


@fault("graph-cut")
def test_a_weight_that_was_scaled_after_it_was_made(bug):
    weight = 0.1 * leaf(4)

    def program(x):
        return x * weight * (weight.detach() if bug else weight)  # <-

    return program, (leaf(4),)


@pytest.mark.parametrize("bug", [True, False])
def test_a_layer_that_is_built_on_the_first_call(bug):
    class Lazy(nn.Module):
        def forward(self, x):
            if "built" not in self._modules:
                self.built = Cosine(bug)
            return self.built(x)

    assert examine(lambda: (Lazy(), (leaf(5, 4),))).verdict == ("fail" if bug else "pass")
