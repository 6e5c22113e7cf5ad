"""A reference that is a model of its own has its parameters paired with the case's."""

import copy

import pytest
import torch
from torch import nn

from gradcheck_cli import Case
from tests.support.gallery import assert_clean, assert_found, examine, leaf, statuses, summary


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head, self.share = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False), 1.0
        self.register_buffer("offset", torch.arange(4.0))

    def forward(self, ids):
        hidden = self.embedding(ids)
        if self.share != 1:
            hidden = hidden * self.share + hidden.detach() * (1 - self.share)
        return self.head((hidden + self.offset).tanh())


def compared(change, *, alike=True):
    def build():
        old = Net()
        new = copy.deepcopy(old) if alike else Net()
        change(new, old)
        return Case(new, (torch.arange(6),), reference=old)

    return examine(build)


def tie(model):
    model.head.weight = model.embedding.weight


@pytest.mark.parametrize("alike", [True, False], ids=["a copy", "made apart"])
class TestRewrites:
    def test_no_change(self, alike):
        result = compared(lambda new, old: None, alike=alike)
        assert_clean(result)
        assert statuses(result)["reference-gradient"] == "pass"
        assert any("was given the values" in note for note in result.notes) != alike

    def test_a_factor_on_one_gradient(self, alike):
        result = compared(lambda new, old: setattr(old, "share", 0.1), alike=alike)
        assert_found(result, "wrong-gradient", None)
        assert result.findings[0].evidence["input"] == "embedding.weight"

    @pytest.mark.parametrize("side", [0, 1])
    def test_a_tie_on_one_side(self, alike, side):
        def change(*models):
            for model in models:
                model.head.weight.data.copy_(model.embedding.weight)
            tie(models[side])

        assert_found(compared(change, alike=alike), "wrong-gradient", None)

    def test_a_tie_on_both_sides(self, alike):
        assert_clean(compared(lambda new, old: (tie(new), tie(old)), alike=alike))

    def test_a_frozen_weight(self, alike):
        assert_found(compared(lambda new, old: new.embedding.requires_grad_(False), alike=alike), "graph-cut", None)

    def test_a_reference_that_is_frozen_as_a_whole_is_still_compared(self, alike):
        result = compared(lambda new, old: setattr(old.requires_grad_(False), "share", 0.1), alike=alike)
        assert_found(result, "wrong-gradient", None)

    def test_another_buffer_is_another_function(self, alike):
        assert_found(compared(lambda new, old: new.offset.add_(1), alike=alike), "wrong-output", None)


def test_a_weight_in_another_form_is_reported_as_not_paired():
    class Transposed(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.kernel, self.shift = (nn.Parameter(t.detach().clone()) for t in (linear.weight.T, linear.bias))

        def forward(self, x):
            return x @ self.kernel + self.shift

    def build():
        linear = nn.Linear(4, 3)
        return Case(Transposed(linear), (leaf(5, 4),), reference=linear)

    result = examine(build)
    assert_clean(result)
    assert any(note.startswith("kernel, reference.weight could not be paired") for note in result.notes), summary(
        result
    )


def test_a_fresh_reference_whose_last_layer_starts_at_zero():
    def adapter():
        model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4, bias=False))
        nn.init.zeros_(model[1].weight)
        return model

    assert_clean(examine(lambda: Case(adapter(), (leaf(3, 4),), reference=adapter())))


def test_a_reference_in_a_wider_dtype():
    def build():
        model = nn.Linear(4, 3)
        wide = copy.deepcopy(model).double()
        return Case(model, (leaf(3, 4),), reference=lambda x: wide(x.double()).to(x.dtype))

    assert_clean(examine(build))


@pytest.mark.parametrize("bug", [True, False], ids=["faulty", "mended"])
def test_a_gain_of_ones_does_not_hide_where_the_bias_is_added(bug):
    class Norm(nn.LayerNorm):
        def forward(self, x):
            normed = nn.functional.layer_norm(x, (4,))
            return (normed + self.bias) * self.weight if bug else normed * self.weight + self.bias

    result = examine(lambda: Case(Norm(4), (leaf(3, 4),), reference=nn.LayerNorm(4)))
    assert [finding.code for finding in result.findings] == (["wrong-output"] if bug else [])


def test_a_plain_tensor_where_the_reference_trains_a_parameter():
    def build():
        old = nn.Linear(4, 3)
        new = copy.deepcopy(old)
        del new.bias
        new.bias = old.bias.detach().clone()
        return Case(new, (leaf(3, 4),), reference=old)

    assert_found(examine(build), "graph-cut", None)
