"""Correct code whose state, structure or idioms could be mistaken for a fault."""

import collections
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradcheck_cli import Case
from tests.support.gallery import assert_clean, examine, leaf, op, sound


@sound
def test_transformer_layer_with_dropout_and_padding():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    return Case(layer, (leaf(2, 3, 8),), kwargs={"src_key_padding_mask": padding})


@sound
def test_lstm_on_a_packed_sequence():
    return nn.LSTM(3, 4, 2, dropout=0.2), (nn.utils.rnn.pack_padded_sequence(leaf(4, 2, 3), [4, 2]),)


@sound
def test_spectral_and_weight_norm():
    norms = nn.utils.parametrizations
    return nn.Sequential(norms.spectral_norm(nn.Linear(6, 6)), norms.weight_norm(nn.Linear(6, 3))), (leaf(4, 6),)


@sound
def test_sparse_embedding_gradient_and_padding_row():
    return nn.Embedding(6, 3, sparse=True), (torch.tensor([1, 1, 4]),)


@sound
def test_embedding_with_a_padding_row():
    return nn.Embedding(6, 3, padding_idx=0), (torch.tensor([[1, 1, 4, 0, 0]]),)


@sound
def test_lazy_module():
    return nn.LazyLinear(3), (leaf(2, 5),)


@sound
def test_constant_sparse_matrix():
    return torch.sparse.mm, (torch.eye(4).to_sparse(), leaf(4, 3))


@sound
def test_checkpointing_of_both_kinds():
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh())
    return lambda x: checkpoint(block, checkpoint(block, x, use_reentrant=True), use_reentrant=False), (leaf(3, 4),)


@sound
def test_gradient_penalty():
    critic = nn.Sequential(nn.Linear(3, 5), nn.Softplus(), nn.Linear(5, 1))

    def penalty(x):
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    return penalty, (leaf(4, 3),)


@sound
def test_coordinates_made_a_leaf_inside():
    class Field(nn.Linear):
        def forward(self, t):
            t = t.clone().requires_grad_()
            return torch.autograd.grad(super().forward(t).tanh().sum(), t, create_graph=True)[0]

    return Field(2, 3), (torch.randn(5, 2),)


@sound
def test_function_transforms_inside():
    return lambda x: torch.func.vmap(torch.func.grad(lambda row: row.sin().prod()))(x), (leaf(3, 4),)


@sound
def test_parameters_passed_beside_a_closure():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(6, 3)
    return lambda *parameters: model(x), tuple(model.parameters())


@sound
def test_bound_method_and_partial():
    return functools.partial(nn.Bilinear(2, 3, 2).forward, input2=torch.randn(4, 3)), (leaf(4, 2),)


@sound
def test_same_tensor_twice_and_views_of_it():
    x = leaf(3, 3)
    return lambda a, b, c, d: a * b + c @ d, (x, x, x.T, x[:1].expand(3, 3))


@sound
def test_arguments_in_dataclasses_tuples_and_objects():
    batch = dataclasses.make_dataclass("Batch", ["x"], frozen=True)(leaf(3))
    pair = collections.namedtuple("Pair", "a b")(leaf(3), 2)
    return lambda batch, pair, state: batch.x * pair.a**pair.b * state.h, (
        batch,
        pair,
        types.SimpleNamespace(h=leaf(3)),
    )


@sound
def test_function_that_empties_its_argument():
    return lambda features: features.pop("x").sin(), ({"x": leaf(3)},)


@sound
def test_generators_in_a_closure_and_in_the_arguments():
    ours, theirs = np.random.default_rng(), random.Random()
    return lambda x, g: x * ours.normal() * theirs.random() * torch.rand(3, generator=g), (leaf(3), torch.Generator())


@sound
def test_noise_that_differs_between_dtypes():
    return lambda mean, spread: mean + spread.exp() * torch.randn_like(mean), (leaf(40), leaf(40))


@sound
def test_module_with_a_counter_a_cache_and_a_history():
    class Warm(nn.Module):
        steps, cache = 0, None

        def __init__(self):
            super().__init__()
            self.history = []

        def forward(self, x):
            self.steps += 1
            self.cache = torch.eye(3, dtype=x.dtype) if self.cache is None else self.cache
            self.history.append(x.mean().item())
            return x @ self.cache * self.steps * len(self.history)

    return Warm(), (leaf(2, 3),)


@sound
def test_running_statistics_as_arguments():
    return lambda x, m, v: F.batch_norm(x, m, v, training=True), (leaf(6, 3), torch.zeros(3), torch.ones(3))


@sound
def test_function_that_updates_a_buffer_of_its_module():
    def forward(x, peak):
        peak.copy_(x.max())
        return x * 2

    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("peak", torch.zeros(()))

        def forward(self, x):
            return double.apply(x, self.peak)

    methods = {
        "forward": staticmethod(lambda ctx, *a: forward(*a)),
        "backward": staticmethod(lambda c, g: (2 * g, None)),
    }
    double = type("Double", (torch.autograd.Function,), methods)
    return Observer(), (leaf(4),)


@sound
def test_in_place_function_applied_to_the_argument_itself():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            ctx.save_for_backward(x.exp_())
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    return Exp, (leaf(4),)


@sound
def test_outputs_declared_non_differentiable():
    class Sort(torch.autograd.Function):
        @staticmethod
        def forward(x):
            values, order = x.sort()
            return values, order, x.mean()

        @staticmethod
        def setup_context(ctx, inputs, outputs):
            ctx.mark_non_differentiable(*outputs[1:])
            ctx.save_for_backward(outputs[1])

        @staticmethod
        def backward(ctx, grad, *_):
            return torch.zeros_like(grad).scatter(0, ctx.saved_tensors[0], grad)

    return Sort.apply, (leaf(6),)


@sound
def test_two_functions_that_are_right_only_together():
    softmax = op(lambda x: x.softmax(-1), lambda grad, x: grad, "Softmax")
    loss = op(lambda p: -p[:, 0].log().sum(), lambda grad, p: grad * (p - torch.eye(4, dtype=p.dtype)[0]), "Loss")
    return lambda x: loss(softmax(x)), (leaf(3, 4),)


@sound
def test_assignment_found_without_gradient():
    def matched(a, b):
        with torch.no_grad():
            nearest = torch.cdist(a, b).argmin(1)
        return (a - b[nearest]).square().sum() * len(a.tolist())

    return matched, (leaf(5, 2), leaf(6, 2))


@sound
def test_solution_found_without_gradient_and_then_refined():
    def root(x):
        with torch.no_grad():
            guess = x.sqrt()
        return (guess + x / guess) / 2

    return root, ((torch.rand(5) + 1).requires_grad_(),)


@sound
def test_buffer_from_empty_that_is_filled():
    def rows(x):
        out = torch.empty_like(x)
        for i in range(len(x)):
            out[i] = x[i].cumsum(0)
        return out

    return rows, (leaf(3, 4),)


@sound
def test_gradient_that_torch_sums_over_a_broadcast():
    return op(lambda x, bias: x + bias, lambda grad, x, bias: (grad, grad)), (leaf(3, 4), leaf(4))


@sound
def test_narrow_copy_used_only_for_an_index():
    return lambda x: x[x.float().argsort()], (leaf(5, dtype=torch.float64),)


@sound
def test_reference_in_numpy():
    return Case(lambda x: x.sin().sum(0), (leaf(3, 4),), reference=lambda x: np.sin(x.numpy()).sum(0))


@sound
def test_reference_that_is_a_module_of_its_own():
    ours, theirs = nn.Linear(3, 2), nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    return Case(ours, (leaf(4, 3),), reference=theirs)


@sound
def test_reference_that_sums_in_another_order():
    x = (torch.randn(2000) + 100).requires_grad_()
    return Case(lambda x: x.var(), (x,), reference=lambda x: (x - x.flip(0).cumsum(0)[-1] / 2000).square().sum() / 1999)


@sound
def test_second_order_of_kinked_linear_and_random_code():
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Dropout(0.3), nn.Linear(6, 2), nn.Softplus())
    return Case(model, (leaf(4, 3),), order=2)


@sound
def test_second_order_of_a_linear_function():
    return Case(op(lambda x: 2 * x, lambda grad, x: 2 * grad), (leaf(4),), order=2)


@sound
def test_reparameterised_gamma_and_dirichlet_samples():
    def draw(a):
        return torch.distributions.Gamma(a, 2.0).rsample() + torch.distributions.Dirichlet(a).rsample()

    return draw, ((torch.rand(4) + 1).requires_grad_(),)


@sound
def test_distribution_as_the_result():
    return lambda mean, spread: torch.distributions.Normal(mean.tanh(), spread.exp()), (leaf(3), leaf(3))


@sound
def test_detached_alias_of_the_loss_for_logging():
    def step(x):
        loss = x.square().mean()
        return {"loss": loss, "log": loss.detach()}

    return step, (leaf(5),)


@sound
def test_layer_that_masks_its_own_weights():
    class Masked(nn.Linear):
        def forward(self, x):
            self.weight.data *= torch.ones(3, 3).tril()
            return super().forward(x)

    return Masked(3, 3), (leaf(4, 3),)


@sound
def test_embedding_that_renormalises_its_rows():
    return nn.Embedding(6, 4, max_norm=1.0), (torch.tensor([0, 2, 2, 5]),)


@pytest.mark.filterwarnings("ignore")
def test_scripted_module():
    assert_clean(examine(lambda: (torch.jit.script(nn.Sequential(nn.Linear(3, 4), nn.Tanh())), (leaf(2, 3),))))


def test_a_module_that_keeps_its_graph_passes_with_a_note():
    class Recurrent(nn.Linear):
        state = 0

        def forward(self, x):
            self.state = super().forward(x + self.state).tanh()
            return self.state

    result = examine(lambda: (Recurrent(3, 3), (leaf(2, 3),)))
    assert_clean(result)
    assert any("state keeps this call's graph" in note for note in result.notes)


@sound
def test_structured_branch():
    return lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (leaf(4),)


@sound
def test_cache_buffer_that_joins_the_graph():
    class Cached(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.register_buffer("cache", torch.zeros(4, 3))

        def forward(self, x):
            self.cache[:2] = super().forward(x)
            return self.cache.softmax(0)

    return Cached(), (leaf(2, 3),)
