"""What a search reports, keeps to and leaves alone, and the pieces that it is made of."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gradcheck_cli import Case, check
from gradcheck_cli._engine.search import invariants, mutations, resizing, searcher, shrinking
from gradcheck_cli._engine.search.budget import SearchBudget
from tests.support.gallery import examine, leaf, statuses, summary
from tests.support.search_gallery import coverage, errors, op, searched

quickly = settings(max_examples=40, deadline=None, derandomize=True)


def wrong_past(limit):
    return op(lambda x: 2 * x, lambda g, x: 2 * g * (1 + (len(x) > limit)))


def test_a_pass_says_what_was_varied_and_what_was_not():
    def fn(x, colour, scale=2.0, label="none of them"):
        return (x * scale) @ torch.ones(3, 1, dtype=x.dtype) + colour

    result = searched(lambda: Case(fn, (leaf(4, 3), 1.5), keep="colour"), search=80)
    text = coverage(result)
    assert "axis 0 of x from 0 to 257" in text and "scale" in text
    assert "did not vary colour: the case keeps it" in text
    assert "did not vary axis 1 of x: forward took no other length" in text
    assert "did not vary label: no other value" in text


def test_a_search_with_no_valid_variant_says_so():
    result = searched(lambda: Case(lambda x: x.sin(), (leaf(4),), keep=("x",)))
    assert (result.verdict, statuses(result)["search"]) == ("pass", "skipped")
    assert "the search checked nothing" in coverage(result)


def test_a_kept_argument_never_takes_another_value():
    seen = set()

    def fn(x, power):
        seen.add(power)
        return x**power

    assert searched(lambda: Case(fn, (leaf(4), 3), keep=("power",)), search=20).verdict == "pass"
    assert seen == {3}


def test_keeping_what_the_case_lacks_is_an_error():
    (finding,) = searched(lambda: Case(lambda x, power: x**power, (leaf(4), 3), keep=("powr",))).findings
    assert finding.code == "load-error" and "did you mean power?" in finding.message


def test_the_same_seed_gives_the_same_search_and_the_budget_bounds_it():
    first, second = (searched(lambda: (nn.Linear(3, 2), (leaf(4, 3),)), search=12, seed=3) for _ in range(2))
    assert (first.notes, first.calls) == (second.notes, second.calls)
    assert "of 12 tried" in coverage(first)


def test_the_users_module_is_left_as_it_was():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).train()
    module[1].eval()
    before = {name: (value, value.clone()) for name, value in module.state_dict(keep_vars=True).items()}
    assert check(module, (leaf(5, 3),), search=True, search_budget=30)
    after = module.state_dict(keep_vars=True)
    assert all(after[name] is value and torch.equal(value, copy) for name, (value, copy) in before.items())
    assert [layer.training for layer in module.modules()] == [True, True, False]
    assert module[1].num_features == 4


def test_no_variant_is_larger_than_the_cap():
    sizes = []

    def fn(x):
        sizes.append(x.numel())
        return 2 * x

    searched(lambda: (fn, (leaf(3, 3, 3, 3),)), search=100)
    assert 81 < max(sizes) <= mutations.MIN_CAP


def test_a_waiver_covers_a_find_and_is_not_called_unused():
    result = searched(lambda: Case(wrong_past(32), (leaf(4),), ignore=("wrong-gradient",)), search=30)
    assert result.verdict == "pass"
    assert [(f.code, f.severity) for f in result.findings] == [("wrong-gradient", "waived")]


def test_an_example_that_fails_is_not_searched():
    result = searched(lambda: (wrong_past(2), (leaf(4),)))
    assert result.verdict == "fail" and "search" not in statuses(result)


def test_the_dtype_applies_to_every_variant():
    dtypes = set()

    def backward(g, x):
        dtypes.add(g.dtype)
        return 2 * g * (1 + (len(x) == 1))

    result = searched(lambda: (op(lambda x: 2 * x, backward), (leaf(4),)), dtype="bfloat16")
    assert errors(result)[0].evidence["needs"] == "fails when axis 0 of x is 1"
    assert torch.float32 not in dtypes


def test_a_backward_that_raises_on_an_empty_axis_is_a_warning():
    result = searched(lambda: (op(lambda x: 2 * x, lambda g, x: 2 * g + 0 * g.max()), (leaf(4),)), search=30)
    assert result.verdict == "pass"
    assert [(f.severity, f.evidence["variant"]) for f in result.findings] == [("warning", ["axis 0 of x is 0"])]


def test_running_out_of_time_ends_the_search_with_what_it_covered(monkeypatch):
    answers = iter([False] * 5)
    monkeypatch.setattr(SearchBudget, "is_short_of_time", lambda self: next(answers, True))
    result = searched(lambda: (torch.sin, (leaf(4, 3),)))
    assert result.verdict == "pass", summary(result)
    assert "of 5 tried" in coverage(result) and "the time limit ended it" in coverage(result)


def test_a_size_that_would_take_too_long_is_left_out(monkeypatch):
    search_budget, size = SearchBudget(None, 100), resizing.Size("n", 4, ())
    for length, seconds in ((33, 0.05), (65, 0.8)):
        monkeypatch.setattr("time.process_time", iter([0, seconds]).__next__)
        with search_budget.timing((size.to(length),)):
            pass
    assert search_budget.affords((size.to(80),)) and not search_budget.affords((size.to(129),))
    assert search_budget.too_slow == {"n": 129}


CONDITIONS = {
    "is 1": lambda n: n == 1,
    "is odd": lambda n: n % 2 == 1,
    "is above 100": lambda n: n > 100,
    "is below 4": lambda n: n < 4,
    "is not a multiple of 8": lambda n: n % 8 > 0,
    "is not a power of two": lambda n: n.bit_count() > 1,
    "is above 64 and not a multiple of it": lambda n: n > 64 and n % 64 > 0,
    "is above 48 and not a multiple of 16": lambda n: n > 48 and n % 16 > 0,
    "is 1 more than a multiple of 4": lambda n: n % 4 == 1,
}


@pytest.mark.parametrize("phrase", CONDITIONS)
def test_a_condition_is_put_in_words_and_the_least_size_kept(phrase):
    holds, size = CONDITIONS[phrase], resizing.Size("n", 8, ())
    found = max(n for n in (1, 3, 129) if holds(n))
    (mutation,), clauses = shrinking.shrink((size.to(found),), [size], lambda variant: holds(variant[0].size))
    assert clauses == [f"n {phrase}"]
    assert mutation.size == next(n for n in range(1, 300) if holds(n))


MAKERS = {
    "rows sum to 1": (lambda x: x.softmax(-1), lambda v: np.allclose(v.sum(-1), 1) and (v > 0).all()),
    "log-probabilities": (lambda x: x.log_softmax(0), lambda v: np.allclose(np.exp(v).sum(0), 1)),
    "unit rows": (lambda x: x / x.norm(dim=-1, keepdim=True), lambda v: np.allclose((v * v).sum(-1), 1)),
    "definite": (lambda x: x @ x.T + torch.eye(5), lambda v: np.allclose(v, v.T) and np.linalg.eigvalsh(v).min() > 0),
    "orthogonal": (lambda x: torch.linalg.qr(x).Q, lambda v: np.allclose(v @ v.T, np.eye(len(v)), atol=1e-4)),
    "triangular": (torch.tril, lambda v: not np.triu(v, 1).any()),
    "sorted": (lambda x: x.sort().values, lambda v: (np.diff(v) > 0).all()),
    "permutations": (torch.argsort, lambda v: (np.sort(v) == np.arange(len(v))).all()),
}


@quickly
@given(st.sampled_from(sorted(MAKERS)), st.integers(2, 12), st.integers(0, 1000))
def test_resizing_keeps_what_the_example_shows_or_gives_up(name, length, seed):
    make, holds = MAKERS[name]
    example = make(torch.randn(5, 5, generator=torch.Generator().manual_seed(seed)))
    rng = np.random.default_rng(seed) if example.is_floating_point() else None
    values = invariants.repaired(
        invariants.invariants_of(example), resizing.resized(invariants.values_of(example), (length, length), rng)
    )
    assert values is None or (values.shape == (length, length) and holds(values))


def test_a_size_is_varied_while_an_optional_tensor_of_that_size_is_left_out():
    def scaled(limit):
        wrong_alone = wrong_past(limit)
        return lambda x, weight=None: wrong_alone(x) if weight is None else 2 * x * weight

    (found,) = errors(searched(lambda: (scaled(6), (leaf(4), leaf(4))), search=200))
    assert "weight is None" in found.evidence["needs"] and "above 6" in found.evidence["needs"]
    assert searched(lambda: (scaled(np.inf), (leaf(4), leaf(4))), search=200).verdict == "pass"


def test_every_edit_goes_with_a_tensor_that_is_left_out_or_is_invalid(monkeypatch):
    def fn(q=None, k=None, low=None, high=None, labels=None, mask=None, bias=None, ignore=-100, causal=False):
        q, k = (torch.ones(2, 2, 3) if t is None else t for t in (q, k))
        out = q * k.repeat_interleave(q.shape[-2] // k.shape[-2], -2) + (0 if bias is None else bias)
        out = out if low is None or high is None else out * (high - low)
        out = out if labels is None else out * (labels != ignore)
        return (out if mask is None else out * mask).cumsum(-1) if causal else out

    plans, make_plan = [], searcher.make_plan
    monkeypatch.setattr(searcher, "make_plan", lambda b, s: plans.append((b, make_plan(b, s))) or plans[0][1])
    bounds = torch.rand(3), torch.rand(3) + 2
    examine(
        lambda: (fn, (leaf(2, 2, 3), leaf(2, 2, 3), *bounds, torch.tensor([0, 2, 1]), torch.rand(2, 3) < 2)), search=1
    )
    ((runner, plan),) = plans
    few = [mutation for dimension in plan.dimensions for mutation in dimension.mutations if (mutation.size or 0) < 5]
    assert {"option", "size", "rank", "supply", "index", "twice"} <= {mutation.kind for mutation in few}
    left_out = [mutation for mutation in few if mutation.text.endswith("is None")]
    built = 0
    for variant in itertools.chain(itertools.product(left_out, few), ((*left_out, mutation) for mutation in few)):
        with contextlib.suppress(mutations.Invalid):
            draft = mutations.drafted(runner.example, variant)
            assert draft.changed[next(p for p in runner.example.places if p.name == variant[0].dimension)] is None
            built += 1
    assert built > len(few)
