"""Whether a program keeps a symmetric matrix symmetric, and what becomes of a backward that counts on it."""

import pytest
import torch

from gradcheck_cli import Case
from gradcheck_cli._engine.trace.symmetry import stays_symmetric
from tests.support.gallery import assert_clean, examine, leaf, op, summary


def symmetric_leaf():
    half = torch.randn(3, 3)
    return (half @ half.T + torch.eye(3)).requires_grad_()


KEPT = {
    "a Gram matrix": lambda: (x := leaf(3, 5)) @ x.T + torch.eye(3),
    "a symmetric part": lambda: ((x := leaf(3, 3)) + x.T).exp(),
    "a kernel matrix": lambda: (-((x := leaf(3))[:, None] - x).square()).exp(),
}
FREE = {
    "a leaf": symmetric_leaf,
    "a multiple of a leaf": lambda: 2 * symmetric_leaf(),
    "a product of equal leaves": lambda: (x := leaf(3, 5)) @ x.detach().clone().requires_grad_().T,
    "a leaf behind a factor of zero": lambda: torch.eye(3) + 0 * leaf(3, 3),
}


@pytest.mark.parametrize("name", [*KEPT, *FREE])
def test_the_graph_shows_it(name):
    assert stays_symmetric((KEPT | FREE)[name]()) is (name in KEPT)


def symmetrising():
    weights = torch.arange(9.0).reshape(3, 3)
    return op(lambda a: (a * weights.to(a)).sum(), lambda grad, a: grad * (weights + weights.T).to(a) / 2, "Weighted")


def test_a_symmetrised_gradient_of_a_leaf_needs_declaring():
    result = examine(lambda: (symmetrising(), (symmetric_leaf(),)))
    assert result.verdict == "inconclusive" and "--assume symmetric:Weighted.args[0]" in result.reason, summary(result)
    assert_clean(examine(lambda: Case(symmetrising(), (symmetric_leaf(),), assume=["symmetric:Weighted.args[0]"])))


def test_a_symmetrised_gradient_of_a_gram_matrix_does_not():
    weighted = symmetrising()
    assert_clean(examine(lambda: (lambda x: weighted(x @ x.T), (leaf(3, 5),))))


def test_a_forward_that_symmetrises_before_it_factorises_assumes_nothing():
    def forward(a):
        return torch.linalg.cholesky((a + a.T) / 2).diagonal().log().sum() + a[0, 1]

    def transposed(grad, a):
        return grad * ((a + a.T).inverse() + torch.eye(3).to(a)[:, [1]] @ torch.eye(3).to(a)[[0]])

    assert examine(lambda: (op(forward, transposed), (symmetric_leaf(),))).verdict == "fail"
