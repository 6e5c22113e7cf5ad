"""A fault that the given values hide shows at an ordinary point near them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradcheck_cli import Case
from tests.support.gallery import assert_clean, assert_found, examine, fault, leaf, op, sound, summary


def trained(tensor):
    return tensor.requires_grad_()


@fault("graph-cut")
def test_a_cut_behind_a_matrix_of_zeros(bug):
    def adapter(x, down, up):
        hidden = (x @ down).detach() if bug else x @ down  # <-
        return x + hidden @ up

    return adapter, (torch.randn(5, 4), leaf(4, 2), trained(torch.zeros(2, 4)))


@fault("graph-cut")
def test_a_branch_under_no_grad_behind_a_gate_of_zero(bug):
    inner, gate = nn.Linear(4, 4), trained(torch.zeros(()))

    def block(x, gate, inner):
        with torch.set_grad_enabled(not bug):  # <-
            hidden = inner(x).tanh()
        return x + gate * hidden

    return block, (leaf(5, 4), gate, inner)


STARTS = {
    "ones": lambda: torch.ones(4, 4),
    "the identity": lambda: torch.eye(4),
    "zeros": lambda: torch.zeros(4, 4),
    "ones in bfloat16": lambda: torch.ones(4, 4, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("bug", [True, False], ids=["faulty", "mended"])
@pytest.mark.parametrize("start", STARTS)
def test_a_missing_transpose(start, bug, seed):
    product = op(torch.mm, lambda grad, x, w: (grad @ (w if bug else w.T), x.T @ grad))

    def build():
        weight = trained(STARTS[start]())
        return product, (leaf(3, 4, dtype=weight.dtype), weight)

    result = examine(build, seed=seed)
    if bug:
        assert_found(result, "wrong-gradient", None)
    else:
        assert_clean(result)


@fault("wrong-gradient")
def test_the_factors_of_a_product_swapped_while_they_are_equal(bug):
    def backward(grad, a, b):
        return (grad * a, grad * b) if bug else (grad * b, grad * a)  # <-

    return op(torch.mul, backward), (a := leaf(6), trained(a.detach().clone()))


@fault("wrong-gradient")
def test_a_temperature_of_one_that_backward_forgets(bug):
    def backward(grad, x, temperature):
        return grad if bug else grad / temperature, -(grad * x).sum() / temperature**2  # <-

    scaled = op(torch.div, backward)
    return lambda x, log_temperature: scaled(x, log_temperature.exp()).sin(), (leaf(6), trained(torch.zeros(())))


def unit_length_backward(grad, x):
    """It leaves out the division by the length."""
    return grad - x * (grad * x).sum(-1, keepdim=True)


def normalising(**declared):
    normalise = op(lambda x: x / x.norm(dim=-1, keepdim=True), unit_length_backward, "Normalise")
    return Case(normalise, (trained(F.normalize(torch.randn(3, 4), dim=-1)),), **declared)


def test_a_backward_that_needs_unit_lengths_is_a_doubt_that_names_its_declaration():
    result = examine(normalising)
    assert result.verdict == "inconclusive" and "--assume constrained:Normalise.args[0]" in result.reason, summary(
        result
    )


@pytest.mark.parametrize("declared", [{"assume": ["constrained:Normalise.args[0]"]}, {"keep": ["args[0]"]}], ids=str)
def test_a_declared_constraint_is_kept(declared):
    assert_clean(examine(lambda: normalising(**declared)))


@sound
def test_a_constraint_that_the_case_computes_holds_at_the_ordinary_point_too():
    normalise = op(lambda x: x / x.norm(dim=-1, keepdim=True), unit_length_backward)
    return lambda x: normalise(F.normalize(x, dim=-1)), (leaf(3, 4),)


@sound
def test_probabilities_stay_between_their_bounds():
    def forward(p):
        return p.clamp(1e-6, 1 - 1e-6).logit()

    p = torch.tensor([0.001, 0.999, 0.5, 0.5, 0.999, 0.001], dtype=torch.float64)
    return op(forward, lambda grad, p: grad / (p * (1 - p))), (trained(p),)


@fault("graph-cut")
def test_a_cut_behind_a_layer_scale(bug):
    def block(x, weight, scale):
        hidden = (x @ weight).tanh()
        return x + scale * (hidden.detach() if bug else hidden)  # <-

    return block, (leaf(5, 4), leaf(4, 4), trained(torch.full((4,), 1e-6)))


@pytest.mark.parametrize("weight", [0.0, 1e-5])
def test_an_ignored_output_with_a_small_weight_does_not_cancel(weight, seed):
    class Both(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (2 * x, x.square()))
        backward = staticmethod(lambda ctx, grad, of_square: 2 * grad)

    def program(x, a):
        doubled, square = Both.apply(x)
        return doubled + a * square

    assert_found(
        examine(lambda: (program, (leaf(6), trained(torch.tensor(weight)))), seed=seed), "wrong-gradient", None
    )


@sound
def test_an_embedding_that_has_a_padding_row_and_renormalises():
    return nn.Embedding(6, 4, max_norm=1.0, padding_idx=0), (torch.arange(6),)
