"""Correct code whose values, kinks or noise mislead plain finite differences."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradcheck_cli import Case
from tests.support.gallery import assert_clean, examine, leaf, only, op, sound

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
SMOOTH = {
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(-1),
    "layer-norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "gram": lambda x: x @ x.T,
    "relu": torch.relu,
    "logsumexp": lambda x: x.logsumexp(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "maximum": lambda x: x.amax(-1),
}


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("widens", [True, False], ids=["any-dtype", "one-dtype"])
def test_common_ops_in_every_dtype(name, dtype, widens, seed):
    fn = SMOOTH[name] if widens else only(dtype, SMOOTH[name])
    result = examine(lambda: (fn, (leaf(16, 24, dtype=dtype),)), seed=seed)
    if not widens and dtype.itemsize == 2 and name in ("logsumexp", "maximum"):  # few outputs, and few bits in each
        assert (result.verdict in ("pass", "inconclusive"), result.findings) == (True, ())
    else:
        assert_clean(result)


@pytest.mark.parametrize("scale", [1e-7, 1e-3, 1e3, 1e7])
@pytest.mark.parametrize("fn", [torch.log, torch.rsqrt, torch.square, torch.norm, lambda x: x / x.sum()])
@pytest.mark.parametrize("widens", [True, False], ids=["any-dtype", "float32-only"])
def test_every_magnitude(scale, fn, widens, seed):
    fn = fn if widens else only(torch.float32, fn)
    assert_clean(examine(lambda: (fn, ((scale * (torch.rand(20) + 0.1)).requires_grad_(),)), seed=seed))


@pytest.mark.parametrize("fn", [torch.log, torch.sin, torch.sqrt, lambda x: x.log().sum(), lambda x: (1 / x).mean()])
def test_magnitudes_mixed_in_one_tensor(fn, seed):
    assert_clean(examine(lambda: (fn, (torch.logspace(-7, 7, 29).requires_grad_(),)), seed=seed))


@sound
def test_target_that_must_stay_a_probability():
    target = torch.tensor([0.0, 1.0, 0.3, 1.0], requires_grad=True)
    return F.binary_cross_entropy, (torch.tensor([0.2, 0.9, 1e-6, 0.999999], requires_grad=True), target)


@sound
def test_power_at_the_edge():
    return lambda x: x**1.5, (torch.tensor([0.0, 0.0, 1.0, 2.0], requires_grad=True),)


@sound
def test_arccos_near_one():
    return torch.acos, (torch.tensor([0.9999999, -0.999999, 0.2], requires_grad=True),)


@sound
def test_median_of_ties():
    return torch.median, (torch.tensor([1.0, 2, 2, 2, 3], requires_grad=True),)


@sound
def test_all_zero_input_through_relu_and_pooling():
    return lambda x: F.max_pool2d(x.relu(), 2).sum(), (torch.zeros(1, 2, 4, 4, requires_grad=True),)


@sound
def test_norm_and_distances_at_zero():
    return lambda x: (x.norm(dim=1), torch.cdist(x, x)), (torch.zeros(3, 2, requires_grad=True),)


@sound
def test_clamp_and_hinge_on_their_corners():
    x = torch.tensor([-1.0, 0.0, 1.0, 0.5], requires_grad=True)
    return lambda x: x.clamp(-1, 1).sum() + (1 - x).relu().sum(), (x,)


@sound
def test_topk_of_quantised_scores():
    return lambda x: x.topk(3).values.softmax(-1), (torch.randint(3, (6, 8)).float().requires_grad_(),)


@sound
def test_sampling_on_pixel_centres():
    grid = F.affine_grid(torch.eye(2, 3)[None], (1, 1, 5, 5), align_corners=True).requires_grad_()
    return lambda x, grid: F.grid_sample(x, grid, align_corners=True), (leaf(1, 1, 5, 5), grid)


@sound
def test_mask_whose_size_depends_on_the_values():
    x = torch.randn(12)
    x[:3] = 0
    return lambda x: x[x > 0].exp(), (x.requires_grad_(),)


@sound
def test_saturated_activations():
    return lambda x: (x.tanh(), x.sigmoid(), F.softplus(-x)), ((torch.rand(8) * 20 + 25).requires_grad_(),)


@sound
def test_constant_output():
    return lambda x: x.softmax(-1).sum(), (leaf(4, 5),)


@sound
def test_constant_output_of_a_float32_kernel():
    return only(torch.float32, lambda x: (x.softmax(-1).sum(-1), x * 2)), (leaf(4, 5),)


@sound
def test_outputs_that_are_zero_but_for_rounding():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    return lambda x: (model(x), model(x).mean(0), x.softmax(-1).sum(-1) - 1), (leaf(4, 3),)


@sound
def test_the_only_output_is_zero_but_for_rounding():
    return lambda x: (x - x.mean()).sum(), (leaf(9),)


@sound
def test_second_order_of_a_bias_that_a_norm_cancels():
    return Case(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), (leaf(6, 3),), order=2)


@pytest.mark.parametrize("widens", [True, False], ids=["any-dtype", "float32-only"])
def test_tiny_outputs_beside_large_ones(widens, seed):
    fn = lambda x: (1e-9 * x.sin(), 1e-9 * x.relu(), 1e3 * x.cos())  # noqa: E731
    assert_clean(examine(lambda: (fn if widens else only(torch.float32, fn), (leaf(9),)), seed=seed))


@sound
def test_sharp_softmax():
    return lambda x: (x / 1e-3).softmax(-1), (leaf(6, 5),)


@sound
def test_badly_conditioned_solve():
    hilbert = 1 / (torch.arange(5.0, dtype=torch.float64)[:, None] + torch.arange(5) + 1)
    return torch.linalg.solve, (hilbert.requires_grad_(), leaf(5, dtype=torch.float64))


@sound
def test_chaotic_map():
    def logistic(x):
        for _ in range(25):
            x = 3.9 * x * (1 - x)
        return x

    return logistic, (torch.rand(4, dtype=torch.float64).requires_grad_(),)


@sound
def test_eigenvalues_of_a_symmetric_input():
    a = torch.randn(4, 4)
    return lambda a: torch.linalg.eigvalsh(a + torch.eye(4)), ((a + a.T).requires_grad_(),)


@sound
def test_symmetric_input_read_by_numpy():
    def backward(grad, a):
        vectors = torch.from_numpy(np.linalg.eigh(a.detach().numpy())[1])
        return vectors * grad @ vectors.T

    a = torch.randn(4, 4)
    return op(lambda a: torch.from_numpy(np.linalg.eigvalsh(a.detach().numpy())), backward), (
        (a + a.T).requires_grad_(),
    )


@sound
def test_fixed_point_stopped_at_a_tolerance():
    def solve(x):
        z = torch.zeros_like(x)
        while ((new := torch.tanh(0.5 * z + x)) - z).abs().max() > 1e-5:
            z = new
        return new

    def backward(grad, x):
        slope = 1 - solve(x) ** 2
        return grad * slope / (1 - 0.5 * slope)

    return op(solve, backward), (leaf(6),)


@sound
def test_polynomial_erf_with_the_exact_derivative():
    def erf(x):
        t = 1 / (1 + 0.3275911 * x.abs())
        series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
        return x.sign() * (1 - series * torch.exp(-x * x))

    return op(erf, lambda grad, x: grad * 2 / math.sqrt(math.pi) * torch.exp(-x * x)), (leaf(50),)


@sound
def test_half_precision_kernel_behind_a_float32_cast():
    return lambda x, w: (x.float() @ w.float()).tanh().to(x.dtype), (leaf(4, 8).half(), leaf(8, 3).half())


@sound
def test_kernel_that_always_computes_in_bfloat16():
    return lambda x: x.bfloat16().sigmoid().to(x.dtype), (leaf(64, 64, dtype=torch.bfloat16),)


@sound
def test_residual_around_a_float32_branch():
    return lambda x: (x + x.float().sin().to(x.dtype)).square().mean(), (leaf(300),)


@sound
def test_autocast():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    return forward, (leaf(5, 8),)


@sound
def test_float32_only_relu_network():
    class Net(nn.Sequential):
        def forward(self, x):
            return only(torch.float32, super().forward)(x)

    return Net(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)), (leaf(16, 8),)


@sound
def test_float32_only_mean_of_many():
    return only(torch.float32, lambda x: x.sin().square().mean()), (leaf(300, 300),)


@sound
def test_bfloat16_convolutional_network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    return nn.Sequential(*layers).bfloat16(), (leaf(4, 3, 8, 8, dtype=torch.bfloat16),)


@sound
def test_complex_inputs_and_real_outputs():
    return lambda z, x: ((z * x).abs(), z.conj().angle(), z.exp()), (leaf(5, dtype=torch.complex64), leaf(5))


@sound
def test_log_probabilities_that_keep_their_mask():
    return lambda x: x.masked_fill(torch.eye(4, dtype=torch.bool), -math.inf).log_softmax(-1), (leaf(4, 4),)


@sound
def test_logits_that_come_with_minus_infinity():
    x = torch.randn(3, 4)
    x[:, 0] = -math.inf
    return lambda x: (x.softmax(-1), x.logsumexp(-1)), (x.requires_grad_(),)


@sound
def test_mask_made_by_a_logarithm():
    return lambda x, keep: (x + keep.log()).log_softmax(-1), (leaf(2, 3), torch.tensor([1.0, 0, 1]))


@sound
def test_nan_labels_that_are_dropped_first():
    y = torch.tensor([1.0, math.nan, 2.0])
    return lambda x, y: F.mse_loss(x[~y.isnan()], y[~y.isnan()]), (leaf(3), y)


@sound
def test_pure_step_functions():
    return lambda x: (x.round(), (x > 0).float(), x.long().float()), (leaf(40),)


@sound
def test_scalar_input():
    return torch.exp, (torch.tensor(0.0, requires_grad=True),)


@sound
def test_bfloat16_bias_that_a_norm_cancels():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).bfloat16()
    return model, (leaf(4, 2, 8, 8, dtype=torch.bfloat16),)


@sound
def test_variance_far_from_zero():
    return lambda x: F.layer_norm(x, (16,)), ((torch.randn(4, 16) + 1e4).requires_grad_(),)


@sound
def test_sine_whose_period_divides_the_larger_steps():
    return lambda x: (2**12 * math.pi * x).sin(), ((torch.rand(20, dtype=torch.float64) + 1).requires_grad_(),)


def test_three_way_ties_pass_on_every_seed():
    for seed in range(60):
        assert_clean(
            examine(lambda: (lambda x: x.sort().values.square(), (torch.ones(3).requires_grad_(),)), seed=seed)
        )


@sound
def test_second_order_of_a_saturated_softmax():
    def softmax(x):
        e = (x - x.amax(1, keepdim=True).detach()).exp()
        return e / e.sum(1, keepdim=True)

    return Case(softmax, ((30 * torch.randn(4, 6)).requires_grad_(),), order=2)
