"""The numerics against closed forms: bounds that cover, sensitivities that hold, and budgets of calls."""

import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli import Case, check
from gradcheck_cli._engine.call.repeatable import Meter, RepeatableCall
from gradcheck_cli._engine.numeric.probe import MARGIN, StepSizes, probe
from gradcheck_cli._engine.numeric.stencil import OFFSETS, fit
from gradcheck_cli._engine.numeric.vector import VectorFunction
from gradcheck_cli._engine.util.precision import epsilon
from tests.support.gallery import assert_clean, assert_found, examine, leaf, line_of, only, op

# Each function of positive x, with its backward in closed form.
KNOWN = {
    "cube": (lambda x: x**3, lambda g, x: g * 3 * x**2),
    "log": (torch.log, lambda g, x: g / x),
    "root": (torch.sqrt, lambda g, x: g / 2 / x.sqrt()),
    "norm": (torch.norm, lambda g, x: g * x / x.norm()),
    "shares": (lambda x: x / x.sum(), lambda g, x: g / x.sum() - (g * x).sum() / x.sum() ** 2),
    "running sum": (lambda x: x.cumsum(0), lambda g, x: g.flip(0).cumsum(0).flip(0)),
    "wave": (lambda x: (5 * x.log()).sin(), lambda g, x: g * 5 * (5 * x.log()).cos() / x),
}
QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@st.composite
def problems(draw):
    forward, backward = KNOWN[draw(st.sampled_from(sorted(KNOWN)))]
    dtype = draw(st.sampled_from([torch.float64, torch.float32]))
    seed, size, scale = draw(st.integers(0, 999)), draw(st.integers(2, 300)), 10.0 ** draw(st.integers(-7, 7))
    x = scale * (0.2 + torch.rand(size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)))
    return forward, backward, x.to(dtype).requires_grad_(), seed


@QUICK
@given(problems())
def test_the_stated_bound_covers_the_true_error(problem):
    forward, backward, x, seed = problem
    function, rng = VectorFunction(RepeatableCall.of(forward, (x,), {}, Meter())), np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        sizes = StepSizes.of(function.precision)
        result = probe(function, function.direction(rng, [0]), function.random_upstream(rng), sizes)
    upstream = torch.from_numpy(result.upstream).view(function.outputs[0].shape)
    true = float(backward(upstream, x.detach().double()) @ torch.from_numpy(result.direction))
    _, from_differences = result.slopes.project(result.upstream)
    assert abs(result.numeric - true) <= MARGIN * from_differences < np.inf


@pytest.mark.thorough
@QUICK
@given(problems(), st.booleans(), st.sampled_from([-1, 1]))
def test_an_error_of_the_stated_size_is_caught(problem, widens, sign):
    forward, backward, x, seed = problem

    def run(factor):
        fn = op(forward, lambda g, x: factor * backward(g, x))
        return examine(lambda: (fn if widens else only(x.dtype, fn), (x,)), seed=seed)

    sound = run(1)
    assert_clean(sound)
    (sensitivity,) = [check.sensitivity for check in sound.checks if check.name == "gradient"]
    assert sensitivity <= 0.015
    assert_found(run(1 + sign * sensitivity), "wrong-gradient", line_of(run))


@QUICK
@given(st.floats(-4, 4), st.floats(-3, 3), st.floats(-3, 3))
def test_the_bound_covers_both_sides_of_a_kink(corner, left, right):
    def bent(t):
        return (left if t < corner else right) * (t - corner)

    differences = np.array([[bent(t) - bent(0)] for t in OFFSETS])
    slopes = fit(np.array([1e3]), differences, 1.0, [slice(0, 1)], [epsilon(torch.float64)])
    true = [left, right] if corner == 0 else [left if corner > 0 else right]
    assert all(abs(slopes.value[0] - slope) <= slopes.bound[0] + 1e-12 for slope in true)


@pytest.mark.parametrize(("lost", "budget"), [(None, 50), ((617, 42), 250)])
def test_calls_for_a_million_elements(lost, budget):
    calls = []

    def backward(g, x):
        grad = g * 2 * x
        if lost:
            grad[lost] = 0
        return grad

    square = op(lambda x: calls.append(None) or x * x, backward)
    x = (torch.rand(1000, 1000) + 0.5).requires_grad_()
    result = examine(lambda: Case(square, (x,), reference=torch.square))
    assert [finding.evidence["index"] for finding in result.findings] == ([list(lost)] if lost else [])
    assert result.verdict == ("fail" if lost else "pass") and len(calls) <= result.calls <= budget


def test_a_seed_fixes_the_report():
    def run(seed):
        return examine(lambda: (op(torch.sin, lambda g, x: g), (leaf(30, 30),)), seed=seed).findings[0].evidence

    assert run(3) == run(3) != run(4)


def test_a_healthy_case_that_runs_out_of_time_is_inconclusive(monkeypatch):
    calls = []
    monkeypatch.setattr(time, "monotonic", lambda: float(len(calls)))
    result = examine(lambda: (lambda x: calls.append(None) or x.sin(), (leaf(3),)), timeout=10)
    assert (result.verdict, result.findings, len(calls)) == ("inconclusive", (), 11)
    assert "--timeout" in result.reason


def test_the_callers_objects_are_left_as_they_were():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
    x = leaf(4, 3)
    x.grad = torch.ones(4, 3)
    before = {name: (tensor.data_ptr(), tensor.clone()) for name, tensor in model.state_dict().items()}
    state, apply = torch.get_rng_state(), vars(torch.autograd.Function)["apply"]
    assert check(model, (x,), order=2)
    for name, tensor in model.state_dict().items():
        assert tensor.data_ptr() == before[name][0] and tensor.equal(before[name][1])
    assert x.grad.equal(torch.ones(4, 3)) and model[0].weight.grad is None
    assert state.equal(torch.get_rng_state()) and apply is vars(torch.autograd.Function)["apply"]
