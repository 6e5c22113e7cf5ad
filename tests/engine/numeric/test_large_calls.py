"""Calls that are large enough for the look with two samples, which must not pass what the full measurement fails."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradcheck_cli
from gradcheck_cli._engine.call.repeatable import Meter, RepeatableCall
from gradcheck_cli._engine.numeric import large
from gradcheck_cli._engine.numeric.points import Points
from gradcheck_cli._engine.sources import sampler
from gradcheck_cli._engine.trace import live
from tests.support.gallery import assert_clean, examine, leaf, op

SHAPE = (260, 256)


def in_numpy(forward):
    """So that autograd cannot answer for the differences."""
    return lambda *args: torch.from_numpy(forward(*(arg.detach().numpy() for arg in args)))


def changed(gradient, place, factor):
    gradient[place] *= factor
    return gradient


@pytest.fixture
def looks(monkeypatch):
    found, agreement = [], large.agreement
    monkeypatch.setattr(large, "agreement", lambda *args: found.append(agreement(*args)) or found[-1])
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sound_call_passes_at_the_first_look_with_the_usual_sensitivity(looks, dtype):
    sine = op(in_numpy(np.sin), lambda grad, x: grad * x.cos())
    result = examine(lambda: (sine, (leaf(*SHAPE, dtype=dtype),)))
    assert_clean(result)
    assert looks and None not in looks
    assert next(check for check in result.checks if check.name == "gradient").sensitivity <= 2e-4


@pytest.mark.parametrize(
    ("place", "factor"),
    [(..., 1.0003), ((-1, -1), 0), (0, -1), ((..., -1), 1.05)],
    ids=["all by 0.03%", "the last element", "a row's sign", "a column by 5%"],
)
def test_a_small_or_local_error_is_caught(looks, place, factor):
    sine = op(in_numpy(np.sin), lambda grad, x: changed(grad * x.cos(), place, factor))
    result = examine(lambda: (sine, (leaf(*SHAPE, dtype=torch.float64),)))
    assert [finding.code for finding in result.findings] == ["wrong-gradient"] and looks[0] is None


@pytest.mark.parametrize("factor", [1, 1.001, 0])
def test_a_small_input_is_not_drowned_by_a_large_one(factor):
    shifted = op(in_numpy(lambda x, b: np.sin(x) + 1e-3 * b), lambda g, x, b: (g * x.cos(), factor * 1e-3 * g.sum(0)))
    result = examine(lambda: (shifted, (leaf(*SHAPE, dtype=torch.float64), leaf(SHAPE[1], dtype=torch.float64))))
    assert result.verdict == ("pass" if factor == 1 else "fail")


def test_kinks_are_left_to_the_full_measurement():
    relu = op(in_numpy(lambda x: np.maximum(x, 0)), lambda grad, x: grad * (x > 0))
    assert_clean(examine(lambda: (relu, (torch.randn(SHAPE).round().requires_grad_(),))))


@pytest.mark.parametrize("has_room", [True, False])
def test_a_watched_call_that_would_not_fit_is_inconclusive(monkeypatch, has_room):
    monkeypatch.setattr(sampler, "fits_in_memory", lambda needed, device: has_room)
    x = leaf(*SHAPE)
    with gradcheck_cli.watch() as watched:
        op(torch.sin, lambda grad, x: grad * x.cos())(x).sum().backward()
    assert watched.result.verdict == ("pass" if has_room else "inconclusive")
    assert has_room or "not free" in watched.result.reason
    assert x.grad.equal(x.detach().cos())


@pytest.mark.parametrize("bug", [True, False])
@pytest.mark.parametrize(
    ("forward", "slope"),
    [
        (lambda x: np.sqrt(x + 1e-4), lambda x: 0.5 * (x + 1e-4).rsqrt()),
        (lambda x: np.where(x > 0, x, 0.2 * x), lambda x: torch.where(x > 0, 1, 0.2)),
    ],
    ids=["a sharp curve", "a kink"],
)
def test_a_few_zeros_among_many_elements_are_judged(forward, slope, bug):
    def build():
        x = torch.rand(SHAPE) + 0.1
        x[0, :3] = 0
        return op(in_numpy(forward), lambda g, x: g * slope(x) * (x > 0 if bug else 1)), (x.requires_grad_(),)

    assert examine(build).verdict == ("fail" if bug else "pass")


@pytest.mark.parametrize("shape", [SHAPE, (3, 4)])
@pytest.mark.parametrize("seed", range(4))
def test_a_loss_gets_upstream_gradients_of_both_signs(shape, seed):
    loss = op(in_numpy(lambda x: np.asarray(np.square(x).mean())), lambda g, x: g.abs() * 2 * x / x.numel())
    assert examine(lambda: (loss, (leaf(*shape),)), seed=seed).verdict == "fail"


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_fault_that_comes_with_later_values_shows_after_a_costly_check(monkeypatch, is_faulty):
    monkeypatch.setattr(sampler, "COSTLY", 0.0)
    capped = op(lambda x: x.clamp(max=1.0), lambda grad, x: grad if is_faulty else grad * (x < 1))
    weight = torch.nn.Parameter(torch.linspace(0.1, 0.4, 8))
    optimiser = torch.optim.SGD([weight], lr=0.45)
    with gradcheck_cli.watch() as watched:
        for _ in range(3):
            optimiser.zero_grad()
            capped(weight).sum().neg().backward()
            optimiser.step()
    assert [finding.code for finding in watched.result.findings] == ["wrong-gradient"] * is_faulty


def test_points_leave_the_wide_inputs_as_they_were():
    x = leaf(*SHAPE, dtype=torch.float32)
    wide = RepeatableCall.of(torch.sin, (x,), {}, Meter()).upcast_inputs(torch.float64)
    points = Points.of(wide, [x.detach()])
    (moved,) = points.at({0: torch.ones(SHAPE)}, 0.5)
    assert moved.equal(x.detach().double() + 0.5) and moved.data_ptr() == wide.inputs[0].data_ptr()
    points.give_back()
    assert wide.inputs[0].equal(x.detach().double())
    assert not Points.of(wide, [x.detach() + 1]).borrowed


def test_a_call_leaves_no_copy_for_the_collector_to_find():
    copies = []
    subject = RepeatableCall.of(lambda x: x.sin(), (leaf(3),), {}, Meter())
    gc.disable()
    try:
        with subject.entered() as invocation:
            copies.append(weakref.ref(other := leaf(3)))
            invocation.forward([other])
        del invocation, other
        assert copies[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("is_normalised", [True, False])
def test_the_error_of_a_large_call_is_followed_to_where_it_cancels(is_normalised):
    energy = op(lambda x: x.square().sum(1) + x[:, 0], lambda grad, x: F.pad(grad[:, None], (0, SHAPE[1] - 1)))
    x = leaf(*SHAPE)
    with gradcheck_cli.watch() as watched:
        energy(F.normalize(x) if is_normalised else x / 2).mean().backward()
    assert watched.result.verdict == ("pass" if is_normalised else "fail")


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_later_fault_in_a_backward_that_is_no_longer_traced(monkeypatch, is_faulty):
    monkeypatch.setattr(sampler, "COSTLY", 0.0)
    monkeypatch.setattr(live, "MAX_INNER_OPS", 4)

    def backward(grad, x):
        for _ in range(6):
            grad = grad * 1
        return grad if is_faulty else grad * (x < 1)

    capped, weight = op(lambda x: x.clamp(max=1.0), backward), torch.nn.Parameter(torch.linspace(0.1, 0.4, 8))
    optimiser = torch.optim.SGD([weight], lr=0.45)
    with gradcheck_cli.watch() as watched:
        for _ in range(3):
            optimiser.zero_grad()
            capped(weight).sum().neg().backward()
            optimiser.step()
    assert [finding.code for finding in watched.result.findings] == ["wrong-gradient"] * is_faulty
