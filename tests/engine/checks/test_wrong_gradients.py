"""Hand-written backwards that are silently wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

from gradcheck_cli import Case
from tests.support.gallery import assert_found, examine, fault, leaf, line_of, only, op, opaque


@fault("wrong-gradient", cause="sign")
def test_sign(bug):
    return op(torch.cos, lambda g, x: g * x.sin() * (1 if bug else -1)), (leaf(5),)  # <-


@fault("wrong-gradient", cause="scaled")
def test_factor_on_a_single_number(bug):
    return op(torch.square, lambda g, x: g * x * (1 if bug else 2)), (leaf(),)  # <-


@fault("wrong-gradient", cause=None)
def test_other_formula_on_a_single_number_is_not_called_a_factor(bug):
    return op(torch.exp, lambda g, x: g * (x if bug else x.exp())), (leaf(),)  # <-


@fault("wrong-gradient", cause="zero")
def test_zeros(bug):
    return op(torch.mul, lambda g, a, b: (g * b, g * a * (not bug))), (leaf(4), leaf(4))  # <-


@fault("wrong-gradient", cause="swapped")
def test_swapped(bug):
    return op(torch.mul, lambda g, a, b: (g * a, g * b) if bug else (g * b, g * a)), (leaf(4), leaf(4))  # <-


@fault("wrong-gradient", cause="transposed")
def test_transposed_square(bug):
    return op(torch.mm, lambda g, a, b: (g @ b.T, g.T @ a if bug else a.T @ g)), (leaf(5, 3), leaf(3, 3))  # <-


@fault("wrong-gradient", cause="transposed")
def test_reshaped_where_a_transpose_is_needed(bug):
    return op(lambda x: x.T.clone(), lambda g, x: g.reshape(3, 5) if bug else g.T), (leaf(3, 5),)  # <-


@fault("wrong-gradient", cause="ignores-upstream")
def test_upstream_ignored(bug):
    return op(torch.exp, lambda g, x: x.exp() * (1 if bug else g)), (leaf(4),)  # <-


@fault("wrong-gradient", cause="overwrites")
def test_overlapping_windows_assigned_in_a_loop(bug):
    def backward(g, x):
        grad = torch.zeros_like(x)
        for i in range(len(g)):
            grad[i : i + 3] = g[i] + (0 if bug else grad[i : i + 3])  # <-
        return grad

    return op(lambda x: x.unfold(0, 3, 1).sum(1), backward), (leaf(8),)


@fault("wrong-gradient", cause=None)
def test_diagonal_of_softmax_alone_is_not_called_overwriting(bug):
    def backward(g, x):
        p = x.softmax(-1)
        return g * p * (1 - p) if bug else p * (g - (g * p).sum(-1, keepdim=True))  # <-

    return op(lambda x: x.softmax(-1), backward), (leaf(3, 4),)


@fault("wrong-gradient")
def test_negative_upstream_dropped(bug):
    return op(torch.relu, lambda g, x: (g.relu() if bug else g) * (x > 0)), (leaf(20),)  # <-


@fault("wrong-gradient")
def test_wrong_in_a_rare_branch_only(bug):
    x = torch.randn(200, 200)
    x[7, 9] = 30
    return op(F.softplus, lambda g, x: g * torch.where(x > 20, 0.9 if bug else 1, x.sigmoid())), (
        x.requires_grad_(),
    )  # <-


@fault("wrong-gradient")
def test_wrong_for_tiny_values_only(bug):
    x = torch.tensor([1e-7, 1e-6, 1.0, 2.0, 3.0, 1e3, 1e5], requires_grad=True)
    return op(lambda x: x * x, lambda g, x: 2 * g * (x.clamp(min=1e-5) if bug else x)), (x,)  # <-


@fault("wrong-gradient")
def test_wrong_in_an_input_that_hardly_matters(bug):
    backward = lambda g, x, y: (g * 1e3, g * 1e-3 * (1.01 if bug else 1))  # noqa: E731  # <-
    return op(lambda x, y: 1e3 * x + 1e-3 * y, backward), (leaf(9), leaf(9))


@fault("wrong-gradient")
def test_wrong_on_one_side_of_a_kink_that_every_input_is_on(bug):
    x = torch.zeros(12, requires_grad=True)
    return op(lambda x: F.leaky_relu(x, 0.1), lambda g, x: g * torch.where(x >= 0, 1, 0.2 if bug else 0.1)), (x,)  # <-


@fault("wrong-gradient")
def test_two_kinks_that_cancel_at_exactly_zero(bug):
    def loss(x):
        return (x.relu() + (-x.abs()).exp().log1p() if bug else F.softplus(x)).sum()  # <-

    return loss, (torch.zeros(4, requires_grad=True),)


@fault("wrong-gradient")
def test_wrong_beside_a_label_that_must_stay_exact(bug):
    scale = op(torch.clone, lambda g, x: g * (1.01 if bug else 1))  # <-
    labels = torch.tensor([1.0, -1, 1], requires_grad=True)
    return lambda x, y: F.hinge_embedding_loss(scale(x), y), (leaf(3), labels)


@fault("wrong-gradient")
def test_transposed_gradient_of_an_input_that_only_happens_to_be_symmetric(bug):
    def backward(g, a):
        grad = g @ a.T + a.T @ g
        return grad.T if bug else grad  # <-

    a = torch.randn(3, 3)
    return op(lambda a: a @ a, backward), ((a + a.T).requires_grad_(),)


@fault("wrong-gradient")
def test_wrong_in_front_of_a_cholesky_factor(bug):
    scale = op(torch.clone, lambda g, x: g * (2 if bug else 1))  # <-
    return lambda a: torch.linalg.cholesky(scale(a)), ((torch.eye(3) + 0.2).requires_grad_(),)


@fault("wrong-gradient")
def test_wrong_gradient_of_a_staircase(bug):
    forward = lambda x: (x.sqrt() * 2**16).round() / 2**16  # noqa: E731
    return op(forward, lambda g, x: g / x.sqrt() / (1 if bug else 2)), ((torch.rand(12) + 1).requires_grad_(),)  # <-


@fault("wrong-gradient")
def test_wrong_behind_dropout(bug):
    tanh = op(torch.tanh, lambda g, x: g * (1 - x.tanh() ** (1 if bug else 2)))  # <-
    return lambda x: F.dropout(tanh(x + torch.randn_like(x))), (leaf(30),)


@fault("wrong-gradient")
def test_wrong_in_a_kernel_that_narrows_in_secret(bug):
    forward = lambda x: x.float().sin().to(x.dtype)  # noqa: E731
    return op(forward, lambda g, x: g * x.cos() * (1.005 if bug else 1)), (leaf(50),)  # <-


@fault("wrong-gradient")
def test_tensor_hook_that_changes_the_gradient(bug):
    def fn(x):
        y = x.sin()
        y.register_hook(lambda g: g.clamp(-0.1, 0.1) if bug else g)  # <-
        return y * 3

    return fn, (leaf(5),)


@fault("precision-loss")
def test_branch_for_one_dtype(bug):
    backward = lambda g, x: g * x.cos() * (1.01 if bug and x.dtype == torch.float32 else 1)  # noqa: E731  # <-
    sine = op(torch.sin, backward)
    return lambda x: sine(x) + x, (leaf(9),)


@fault("precision-loss", severity="warning")
def test_cancellation_in_plain_code(bug):
    def spread(x):
        return ((x * x).mean() - x.mean() ** 2 if bug else x.var(correction=0)).abs().add(0.01).sqrt()  # <-

    return spread, ((torch.randn(64) + 2e4).requires_grad_(),)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("widens", [True, False], ids=["any-dtype", "one-dtype"])
def test_a_fifth_too_much_is_caught_in_every_dtype(dtype, widens, seed):
    def backward(g, x):
        return 1.2 * g * (1 - x.tanh() ** 2)

    fn = op(torch.tanh, backward)
    result = examine(lambda: (fn if widens else only(dtype, fn), (leaf(16, 16, dtype=dtype),)), seed=seed)
    assert_found(result, "wrong-gradient", line_of(backward), cause="scaled")


def test_a_failure_names_the_function_the_element_and_both_values():
    def backward(g, x):
        grad = g * 3 * x * x
        grad[40, 17] *= 2
        return grad

    cube = op(lambda x: x**3, backward, "Cube")
    x = (torch.rand(50, 30) + 1).requires_grad_()
    (finding,) = examine(lambda: (lambda x: cube(x).sum(), (x,))).findings
    assert (finding.evidence["index"], finding.evidence["function"]) == ([40, 17], "Cube")
    assert finding.evidence["analytic"] == pytest.approx(2 * finding.evidence["numeric"], rel=1e-5)
    assert 0 < finding.evidence["bound"] < 1e-4
    assert sum(map(sum, finding.picture.wrong)) == 1


def test_a_waived_function_does_not_hide_the_others():
    reverse = op(torch.clone, lambda g, x: -g, "Reverse")

    def case(factor):
        sine = op(torch.sin, lambda g, x: factor * g * x.cos(), "Sine")
        return Case(lambda x: reverse(sine(x)) + x.exp(), (leaf(5),), ignore=("wrong-gradient:Reverse",))

    right, wrong = examine(lambda: case(1)), examine(lambda: case(2))
    assert (right.verdict, [f.severity for f in right.findings]) == ("pass", ["waived"])
    assert (wrong.verdict, wrong.findings[0].names[0]) == ("fail", "Sine")


@fault("wrong-second-order", order=2)
def test_detached_factor_in_backward(bug):
    return op(torch.exp, lambda g, x: g * (x.detach() if bug else x).exp()), (leaf(4),)  # <-


@fault("wrong-second-order", order=2)
def test_backward_declared_differentiable_once(bug):
    def backward(ctx, g):
        return g * 2 * ctx.saved_tensors[0]  # <-

    class Square(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)

    Square.backward = staticmethod(once_differentiable(backward) if bug else backward)
    Square._backward_cls._forward_cls = Square
    model = nn.Linear(3, 3)
    return lambda x: Square.apply(model(x)), (leaf(2, 3),)


@fault("wrong-gradient")
def test_tie_settled_against_the_reference(bug):
    def pool(x):
        return x.max(0).values if bug else x.amax(0)  # <-

    return Case(pool, (torch.ones(3, requires_grad=True),), reference=lambda x: x.amax(0))


@fault("wrong-output")
def test_index_output_against_the_reference(bug):
    def best(x):
        return x.max(), x.argmax() + bug  # <-

    return Case(best, (leaf(4),), reference=lambda x: (x.max(), x.argmax()))


@fault("wrong-output")
def test_slightly_wrong_output(bug):
    def gelu(x):
        return F.gelu(x, approximate="tanh" if bug else "none")  # <-

    return Case(gelu, (leaf(50),), reference=F.gelu)


@fault("wrong-output")
def test_output_of_another_shape(bug):
    def total(x):
        return x.sum(1, keepdim=bug)  # <-

    return Case(total, (leaf(2, 3),), reference=lambda x: np.sum(x.detach().numpy(), 1))


def test_what_cannot_be_measured_is_inconclusive_and_says_why():
    kernel = op(only(torch.float32, opaque(lambda x: x.sin() + 1e9)), lambda g, x: g * x.cos())
    drowned = examine(lambda: (kernel, (leaf(4),)))
    sparse = examine(lambda: (torch.sparse.sum, (torch.eye(3).to_sparse().requires_grad_(),)))
    assert (drowned.verdict, sparse.verdict) == ("inconclusive", "inconclusive")
    assert "float64" in drowned.reason and "sparse" in sparse.reason


@fault("wrong-gradient", cause="scaled")
def test_float32_only_kernel_in_a_model_too_noisy_to_difference(bug):
    sine = op(only(torch.float32, torch.sin), lambda g, x: g * x.cos() * (1.05 if bug else 1))  # <-
    return lambda x: sine(x).mean() + 1e6, (leaf(30),)


@fault("wrong-gradient")
def test_wrong_only_once_a_gain_of_ones_has_moved(bug):
    scale = op(torch.mul, lambda g, x, gain: (g if bug else g * gain, (g * x).sum(0)))  # <-

    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return scale(x, self.gain)

    return Gain(), (leaf(3, 4),)


@fault("wrong-gradient")
def test_last_column_dropped_by_a_bfloat16_kernel(bug):
    kept = torch.arange(65) < 65 - bug
    kernel = op(only(torch.bfloat16, torch.tanh), lambda g, x: g * (1 - x.tanh() ** 2) * kept)  # <-
    return kernel, (leaf(64, 65, dtype=torch.bfloat16),)


@fault("precision-loss", severity="warning")
def test_norm_whose_squares_overflow_in_float16(bug):
    def normalise(x):
        squares = (x if bug else x.float()) * x  # <-
        return (x * squares.mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    return normalise, ((300 * torch.randn(4, 16)).half().requires_grad_(),)


@fault("wrong-gradient")
def test_an_error_of_the_fourth_order_at_zeros(bug):
    def backward(grad, x):
        return grad * (1 - (x if bug else x.tanh()) ** 2)  # <-

    return op(torch.tanh, backward), (torch.zeros(4, 5, requires_grad=True),)


@pytest.mark.parametrize("bug", [True, False])
def test_a_bare_module_whose_hook_is_right_only_at_zeros(bug):
    module = torch.nn.Tanh()
    module.register_full_backward_hook(lambda module, given, upstream: upstream if bug else given)
    result = examine(lambda: (module, (torch.zeros(4, 5, requires_grad=True),)))
    assert (result.verdict, [one.code for one in result.findings]) == (
        ("fail", ["wrong-gradient"]) if bug else ("pass", [])
    )
