"""Checking calls at the moment that they are made, as `pytest --gradcheck-calls` does."""

import itertools
import logging
import time
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from gradcheck_cli._engine import calls_in_tests
from gradcheck_cli._engine.sources.tests.calls import CallsInTests
from gradcheck_cli._model.settings import Settings
from tests.support.gallery import leaf, op

both_ways = pytest.mark.parametrize("factor", [1, 2], ids=["sound", "faulty"])


def sine(factor=1):
    return op(torch.sin, lambda grad, x: factor * grad * x.cos(), "Sine")


def sampled(body, name, **settings):
    torch.manual_seed(0)
    with calls_in_tests(Settings(**settings)) as sampler:
        sampler.test = "test_it"
        body()
    assert sampler.bug is None
    (record,) = (record for record in sampler.records() if record.name == name and record.calls)
    return record.settled()


def assert_judged(record, factor):
    expected = ("pass", []) if factor == 1 else ("fail", ["wrong-gradient"])
    assert (record.status.status, [finding.code for finding in record.findings]) == expected


def assert_needs(body, name, declaration, factor):
    """The sound Function is in doubt until it is declared, and the faulty one fails either way."""
    assert_judged(sampled(body, name, assume=(declaration,)), factor)
    status = sampled(body, name).status
    assert (status.status, status.assume) == (("inconclusive", (declaration,)) if factor == 1 else ("fail", ()))


@both_ways
def test_a_call_needs_no_backward_and_may_come_through_an_older_alias(factor):
    alias = sine(factor)
    record = sampled(lambda: alias(leaf(3)), "Sine")
    assert_judged(record, factor)
    assert record.test == "test_it" and all(finding.evidence["test"] == "test_it" for finding in record.findings)


@both_ways
def test_a_custom_op(factor):
    @torch.library.custom_op(f"overheard::triple{factor}", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    triple.register_autograd(lambda ctx, grad: 3 * factor * grad)
    assert_judged(sampled(lambda: triple(leaf(3)), f"overheard::triple{factor}"), factor)


@both_ways
def test_a_solver_whose_closure_holds_the_tensors_that_it_is_given(factor):
    class Solve(Function):
        @staticmethod
        def forward(ctx, closure, weight):
            ctx.closure, ctx.weight = closure, weight
            return closure()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                return None, factor * torch.autograd.grad(ctx.closure(), ctx.weight, grad)[0]

    source = leaf(3)

    def body():
        weight = 2 * source
        Solve.apply(lambda: weight.exp(), weight).sum().backward()

    assert_judged(sampled(body, "Solve"), factor)
    torch.testing.assert_close(source.grad, factor * 2 * (2 * source).exp())


def test_a_call_is_checked_under_the_settings_of_its_test():
    settings = {"factor": 1}
    function = op(torch.sin, lambda grad, x: settings["factor"] * grad * x.cos(), "Sine")

    def body():
        with mock.patch.dict(settings, factor=2):
            function(leaf(3))

    assert_judged(sampled(body, "Sine"), 2)


def test_the_program_notices_nothing(capsys, caplog):
    def observations():
        torch.manual_seed(1)
        spy, layer, x = mock.Mock(side_effect=[2.0, 3.0]), torch.nn.Linear(3, 3), leaf(3)

        class Noisy(Function):
            @staticmethod
            def forward(ctx, x):
                print("called")
                logging.getLogger().error("called")
                warnings.warn("called", stacklevel=1)
                ctx.gain = spy() * torch.rand(3)
                return ctx.gain * x

            backward = staticmethod(lambda ctx, grad: ctx.gain * grad)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            checkpoint(lambda x: sine()(layer(x)), Noisy.apply(x), use_reentrant=False).sum().backward()
        logged, numbers = len(caplog.records), torch.cat([x.grad, layer.bias.grad, torch.rand(1)]).tolist()
        caplog.clear()
        return numbers, spy.call_count, spy(), len(caught), logged, capsys.readouterr().out

    watched = []
    assert_judged(sampled(lambda: watched.append(observations()), "Noisy"), 1)
    assert watched == [observations()]


def test_every_new_shape_is_checked_and_a_fault_is_reported_once():
    function = op(torch.sin, lambda grad, x: x.dim() * grad * x.cos(), "Sine")
    record = sampled(lambda: [function(leaf(*shape)) for shape in [(3,), (4,), (2, 2), (3, 2)]], "Sine")
    assert (record.calls, record.checked, len(record.findings)) == (4, 3, 1)


def test_a_small_allowance_is_spent_across_the_range_of_shapes():
    function = op(torch.sin, lambda grad, x: grad * x.cos() * (2 if len(x) > 128 else 1), "Sine")
    record = sampled(lambda: [function(leaf(n)) for n in range(1, 301)], "Sine", timeout=1.0)
    assert_judged(record, 2)
    assert record.checked < 60


def test_which_calls_are_checked_does_not_depend_on_the_clock(monkeypatch):
    def checked():
        function = sine()
        return sampled(lambda: [function(leaf(n)) for n in range(1, 40)], "Sine", timeout=0.3).checked

    usual, ticks = checked(), itertools.count(step=100.0)
    for clock in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, clock, lambda: next(ticks))
    assert 1 < checked() == usual < 39


LOSSES = {
    "pass": lambda doubled, norm: doubled.sum().backward(),
    "fail": lambda doubled, norm: (doubled.sum() + norm).backward(),
    "inconclusive": lambda doubled, norm: None,
}


@pytest.mark.parametrize("status", LOSSES)
def test_a_backward_that_ignores_a_statistic_is_judged_by_what_a_later_call_does_with_it(status):
    class WithNorm(Function):
        forward = staticmethod(lambda ctx, x: (2 * x, x.norm()))
        backward = staticmethod(lambda ctx, grad, of_norm: 2 * grad)

    def body():
        for _ in range(2):
            WithNorm.apply(leaf(3))
        LOSSES[status](*WithNorm.apply(leaf(3)))

    assert sampled(body, "WithNorm").status.status == status
    assert sampled(body, "WithNorm", assume=("unused:output[1]",)).status.status == status.replace(
        "inconclusive", "pass"
    )


@both_ways
def test_a_root_that_is_right_up_to_rotation_needs_declaring(factor):
    class Root(Function):
        @staticmethod
        def forward(ctx, matrix):
            root = torch.eye(3)
            for _ in range(8):  # Newton's steps, which read both triangles
                root = (root + matrix @ root.inverse()) / 2
            ctx.root = root.flip(-1)
            return ctx.root.clone()

        backward = staticmethod(lambda ctx, grad: factor * grad @ ctx.root.inverse() / 2)

    def body():
        half = leaf(3, 3)
        root = Root.apply(half @ half.T + torch.eye(3))
        (root @ root.T).sin().sum().backward()

    assert_needs(body, "Root", "root:Root.output", factor)


@both_ways
def test_a_symmetric_matrix_that_arrives_in_pieces(factor):
    def backward(grad, *rows):
        return (factor * grad * torch.cat(rows).inverse() / 2).split(2)

    half = leaf(4, 4).detach()
    pieces = [piece.clone().requires_grad_() for piece in (half @ half.T + torch.eye(4)).split(2)]
    function = op(lambda *rows: torch.linalg.cholesky(torch.cat(rows)).diagonal().log().sum(), backward, "LogDet")
    assert_judged(sampled(lambda: function(*pieces), "LogDet"), factor)


@both_ways
def test_twin_arguments_may_have_to_move_together(factor):
    function = op(
        lambda left, right: left * left, lambda grad, *twins: tuple(factor * grad * t for t in twins), "Square"
    )
    left = leaf(3)
    twin = left.detach().clone().requires_grad_()
    assert_needs(lambda: function(left, twin), "Square", "equal:Square.args[1]", factor)


@both_ways
def test_a_buffer_for_results_is_only_a_warning(factor):
    class Counted(Function):
        @staticmethod
        def forward(ctx, x, signs):
            signs.copy_(x.sign())
            return 2 * x

        backward = staticmethod(lambda ctx, grad: (2 * factor * grad, None))

    record = sampled(lambda: Counted.apply(leaf(3), torch.zeros(3)), "Counted")
    assert (record.findings[0].code, record.findings[0].severity) == ("mutates-input", "warning")
    assert_judged(replace(record, findings=record.findings[1:]), factor)


def test_an_operator_of_torchs_own_is_no_custom_op():
    with calls_in_tests(Settings()) as sampler:
        torch.ops.aten.sin(leaf(3))
    assert not any(record.calls for record in sampler.records())


def test_an_error_of_ours_does_not_reach_the_program(monkeypatch):
    monkeypatch.setattr(CallsInTests, "_check", lambda *args: 1 / 0)
    before, x = vars(Function)["apply"], leaf(3)
    with calls_in_tests(Settings()) as sampler:
        sine()(x).sum().backward()
    assert torch.equal(x.grad, x.cos()) and "ZeroDivisionError" in sampler.bug and vars(Function)["apply"] is before


@both_ways
def test_a_search_goes_beyond_the_shapes_that_the_tests_use(factor):
    doubled = op(lambda x: 2 * x, lambda grad, x: 2 * grad * (factor if len(x) > 32 else 1), "Doubled")
    record = sampled(lambda: [doubled(leaf(3)) for _ in range(2)], "Doubled", search=20)
    assert_judged(record, factor)
    assert all(finding.evidence["needs"].endswith("is above 32") for finding in record.findings)
    assert sum(note.startswith("the search checked") for note in record.notes) == 1


@both_ways
@pytest.mark.parametrize("rule", ["jvp", "vmap"])
def test_a_functions_other_rules_are_checked_although_the_test_uses_none(rule, factor):
    class Triple(Function):
        @staticmethod
        def forward(x):
            return 3 * x

        @staticmethod
        def setup_context(ctx, inputs, output): ...

        @staticmethod
        def backward(ctx, grad):
            return 3 * grad

        @staticmethod
        def jvp(ctx, tangent):
            return 3 * tangent * (factor if rule == "jvp" else 1)

        @staticmethod
        def vmap(info, in_dims, x):
            return 3 * x * (factor if rule == "vmap" else 1), in_dims[0]

    record = sampled(lambda: Triple.apply(leaf(3)), "Triple")
    assert [finding.code for finding in record.findings] == [f"wrong-{rule}"] * (factor - 1)


@pytest.mark.parametrize("code", [None, "fake-mismatch", "schema-mismatch"])
def test_a_custom_op_is_held_to_its_fake_kernel_and_its_schema(code):
    name = f"overheard::counted_{str(code).partition('-')[0]}"

    @torch.library.custom_op(name, mutates_args=())
    def counted(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        count.numpy()[0] += code == "schema-mismatch"
        return 3 * x

    counted.register_fake(lambda x, count: x.new_empty(len(x) + (code == "fake-mismatch")))
    counted.register_autograd(lambda ctx, grad: (3 * grad, None))
    record = sampled(lambda: counted(leaf(3), torch.zeros(1, dtype=torch.int64)), name)
    assert [finding.code for finding in record.findings] == [code] * bool(code)
