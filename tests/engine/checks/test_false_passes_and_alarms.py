"""Passes that must be earned, and failures that must be real."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from gradcheck_cli import Case
from tests.support.gallery import (
    assert_clean,
    assert_found,
    examine,
    fault,
    leaf,
    line_of,
    only,
    op,
    opaque,
    sound,
    summary,
)


@fault("wrong-gradient", cause="zero")
def test_zeros_from_a_loss_that_rounds_to_bfloat16(bug):
    def backward(g, x):
        return (2 * g * x.float() / x.numel() * (not bug)).to(x.dtype)  # <-

    return op(lambda x: x.bfloat16().square().mean(), backward), (leaf(200, 50, dtype=torch.bfloat16),)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_zeros_from_a_16_bit_kernel_never_pass(dtype, seed):
    loss = op(only(dtype, opaque(lambda x: (x.float().sin() + 3).mean().to(dtype))), lambda g, x: torch.zeros_like(x))
    assert examine(lambda: (loss, (leaf(300, 100, dtype=dtype),)), seed=seed).verdict != "pass"


@fault("wrong-gradient")
def test_sign_of_a_kernel_at_inputs_too_small_to_move_it(bug):
    def backward(g, x):
        return g * x.sigmoid() * (1 - x.sigmoid()) * (-1 if bug else 1)  # <-

    x = (1e-4 * torch.randn(32)).bfloat16().requires_grad_()
    return op(only(torch.bfloat16, opaque(torch.sigmoid)), backward), (x,)


@fault("wrong-gradient")
def test_one_element_of_a_float16_kernel(bug):
    def backward(g, x):
        return torch.where((torch.arange(4096) == 777) & bug, -g, g) * x.cos()  # <-

    return op(only(torch.float16, opaque(torch.sin)), backward), ((torch.rand(4096) - 0.5).half().requires_grad_(),)


@fault("wrong-gradient")
def test_one_element_of_a_float16_product(bug):
    weight = torch.randn(64, 64).half()

    def backward(g, x):
        return g @ weight.T + 4 * g[0, 0] * bug * (torch.arange(4096) == 777).view(64, 64)  # <-

    return op(only(torch.float16, lambda x: x @ weight), backward), (leaf(64, 64, dtype=torch.float16),)


@fault("precision-loss")
def test_one_element_in_the_branch_for_float16(bug):
    def backward(g, x):
        return torch.where((torch.arange(10**5) == 777) & (bug and x.dtype == torch.float16), -g, g) * x.cos()  # <-

    return op(torch.sin, backward), ((torch.rand(10**5) - 0.5).half().requires_grad_(),)


@fault("wrong-gradient")
def test_hook_on_an_output_that_another_would_drown(bug):
    def fn(x):
        small = x.sin()
        small.register_hook(lambda g: g * (1.01 if bug else 1))  # <-
        return small.float().mean(), 1e6 * x.tanh()

    return fn, (leaf(20),)


@fault("wrong-gradient")
def test_backward_that_needs_both_outputs_used(bug):
    class Both(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, first, second):
            if first is None:
                return second * (0 if bug else 3)  # <-
            return 2 * first + (0 if second is None else 3 * second)

    return lambda x: torch.mul(*Both.apply(x)), (leaf(4),)


@sound
def test_backward_that_refuses_an_unused_output():
    class Both(Function):
        forward = staticmethod(lambda ctx, x: ctx.set_materialize_grads(False) or (2 * x, 3 * x))
        backward = staticmethod(lambda ctx, first, second: 2 * first + 3 * second)

    return Both.apply, (leaf(4),)


@sound
def test_statistics_that_the_model_leaves_unused():
    class Attend(Function):
        forward = staticmethod(lambda ctx, x: (2 * x, x.logsumexp(-1)))
        backward = staticmethod(lambda ctx, grad, _: 2 * grad)

    return lambda x: Attend.apply(x)[0].sin(), (leaf(3, 4),)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_function_with_a_tiny_share_of_the_gradient(reentrant, factor):
    def backward(g, x):
        return factor * g * x.cos()

    sine = op(torch.sin, backward)
    branch = sine if reentrant is None else lambda h: checkpoint(sine, h, use_reentrant=reentrant)
    result = examine(lambda: (lambda x: (x + 1e-8 * branch(x * 2)).square().sum(), (leaf(6),)))
    assert_clean(result) if factor == 1 else assert_found(result, "wrong-gradient", line_of(backward), cause="scaled")


@fault("wrong-gradient")
def test_backward_that_is_right_only_under_a_sum(bug):
    sine = op(torch.sin, lambda g, x: (g.mean() if bug else g) * x.cos())  # <-
    return lambda x: sine(x).sum(), (leaf(6),)


def tangent_pair(radius):
    circle = op(lambda a: torch.stack([a.cos(), a.sin()], -1), lambda g, a: g[..., 0], "Circle")
    height = op(lambda p: p[..., 1] * 1, lambda g, p: torch.stack([radius * g * p[..., 0], 0 * g], -1), "Height")
    return lambda angle: height(circle(angle))


@sound
def test_functions_whose_errors_cancel_all_but_harmlessly():
    return tangent_pair(1.00001), (leaf(5),)


def test_what_is_left_of_errors_that_cancel_is_reported_once():
    (finding,) = examine(lambda: (tangent_pair(1.003), (leaf(50),))).findings
    assert (finding.cause, sorted(finding.evidence["errors mostly cancel among"])) == ("scaled", ["Circle", "Height"])


def test_a_pair_whose_errors_cancel_is_not_blamed_for_a_third():
    third, pair = op(torch.sin, lambda g, x: -g * x.cos(), "Third"), tangent_pair(1.0)
    assert [f.names[0] for f in examine(lambda: (lambda x: pair(third(x)), (leaf(9),))).findings] == ["Third"]


@sound
def test_function_that_is_only_ever_given_a_symmetric_matrix():
    square = op(lambda a: a @ a, lambda g, a: 2 * ((g @ a + a @ g) / 4 + (g @ a + a @ g).T / 4))
    return lambda x: 1e-9 * square(x @ x.T).sum() + x.sum(), (leaf(3, 3),)


@fault("wrong-gradient")
def test_value_at_a_kink_that_neither_side_has(bug):
    def backward(g, x):
        return g * torch.where(x == 0, 2.0 if bug else 0.5, (x > 0).to(x.dtype))  # <-

    return op(opaque(torch.relu), backward), (torch.tensor([0.0, 1.0, -1.0, 0.0], requires_grad=True),)


@fault("wrong-gradient")
def test_wrong_on_the_far_side_of_the_only_kink(bug):
    hinge = op(lambda x: x.clamp(max=1), lambda g, x: g * (x <= 1) * (2 if bug else 1))  # <-
    return hinge, (torch.ones(1, requires_grad=True),)


@fault("wrong-gradient")
def test_ties_that_each_get_the_whole_gradient(bug):
    def backward(g, x):
        return g * (x == x.max()) / (1 if bug else (x == x.max()).sum())  # <-

    return op(torch.max, backward), (torch.tensor([1.0, 3.0, 3.0], requires_grad=True),)


@sound
def test_bfloat16_pool_that_settles_its_many_ties_otherwise():
    def backward(g, x):
        return torch.zeros_like(x).scatter(1, x.argmax(1, keepdim=True), g[:, None])

    return op(only(torch.bfloat16, lambda x: x.amax(1)), backward), (leaf(500, 40, dtype=torch.bfloat16),)


@fault("mutates-upstream")
def test_upstream_overwritten_only_with_the_outputs_strides(bug):
    def backward(g, x):
        flipped = g.T.contiguous() if bug else g.T.clone()
        return flipped.mul_(2).T  # <-

    return op(lambda x: (2 * x.T.contiguous()).T, backward), (leaf(3, 4),)


STATISTICS = {
    "average": lambda kept, x: kept.mul_(0.9).add_(0.1 * x.mean(0)),
    "maximum": lambda kept, x: kept.copy_(torch.maximum(kept, x.amax(0))),
    "sum": lambda kept, x: kept.add_(x.sum(0)),
    "count": lambda kept, x: kept.add_(1),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_may_be_kept_under_any_name(name):
    def fn(x, k):
        STATISTICS[name](k.data, x.detach())
        return x.sin()

    assert_clean(examine(lambda: (fn, (leaf(5, 3), torch.zeros(3)))))


@fault("mutates-input")
def test_a_name_does_not_make_a_statistic(bug):
    def fn(x, running_mean):
        (running_mean.data if bug else running_mean.clone()).mul_(0.5)  # <-
        return x * running_mean

    return fn, (leaf(3), torch.rand(3))


@fault("wrong-gradient", cause="scaled")
def test_tests_of_the_data_do_not_make_a_solver(bug):
    def forward(x):
        for row in x:
            assert row.isfinite().all()
        return torch.stack([2 * row if row.sum() > 0 else row + row for row in x])

    return op(forward, lambda g, x: g * (2.002 if bug else 2)), (leaf(6, 3, dtype=torch.float64),)  # <-


@pytest.mark.parametrize("name", ["detach", "stack", "item", "normal", "empty", "_Dirichlet"])
def test_a_function_may_have_the_name_of_one_of_torchs(name):
    def case(factor):
        double = op(lambda x: 2 * x, lambda g, x: factor * g, name)
        return lambda x: double(x.sin()), (leaf(3),)

    assert_clean(examine(lambda: case(2)))
    assert [(f.code, f.names[0]) for f in examine(lambda: case(3)).findings] == [("wrong-gradient", name)]


@pytest.mark.parametrize(
    "words", ["size mismatch", "expected device cuda", "dtype", "out of memory", "Legacy autograd function"]
)
def test_the_words_of_a_users_error_decide_nothing(words):
    def fn(x):
        raise RuntimeError(words)

    assert_found(examine(lambda: (fn, (leaf(3),))), "forward-error", line_of(fn))


@sound
def test_branch_that_only_float64_would_take():
    def backward(g, x):
        return (g * x.cos()).to(torch.float32 if x.dtype == torch.float32 else torch.bfloat16).to(x.dtype)

    return op(torch.sin, backward), (leaf(30),)


@sound
def test_epsilon_that_follows_the_dtype():
    return lambda x: x / (x.abs() + torch.finfo(x.dtype).eps), ((1e-7 * torch.randn(8)).requires_grad_(),)


class Tagged(torch.Tensor):
    def doubled(self):
        return self.as_subclass(torch.Tensor) * self.gain


@fault("wrong-gradient", cause="scaled")
def test_subclass_keeps_its_methods_and_attributes(bug):
    x = torch.randn(4).as_subclass(Tagged).requires_grad_()
    x.gain = 2
    double = op(lambda t: t.doubled(), lambda g, t: g * (3 if bug else 2))  # <-
    return lambda t: double(t).sin() + t.doubled(), (x,)


@sound
def test_gain_whose_true_gradient_is_zero_in_bfloat16():
    return lambda x, gain: F.normalize(x * gain, dim=-1), (
        leaf(8, 16, dtype=torch.bfloat16),
        leaf(8, 1, dtype=torch.bfloat16),
    )


@pytest.mark.parametrize(
    ("fn", "x", "lost"),
    [
        (lambda x: (x * 1e-4 * 1e-4 * 1e4 * 1e4) ** 2, torch.rand(9).half() + 1, "underflow"),
        (lambda x: ((x + 4096) - 4096).square(), torch.rand(9).half(), "cancellation"),
    ],
)
def test_torchs_own_ops_draw_only_a_warning_that_names_the_loss(fn, x, lost):
    result = examine(lambda: (fn, (x.clone().requires_grad_(),)))
    assert (result.verdict, [(f.severity, f.evidence["lost to"]) for f in result.findings]) == (
        "pass",
        [("warning", lost)],
    )


def test_a_gap_that_the_outputs_have_too_is_not_put_down_to_long_sums():
    def chosen(x):  # as LAPACK chooses a sign
        return x.square() * (1 if x.dtype == torch.float64 else -1)

    (found,) = examine(lambda: (chosen, (leaf(9),))).findings
    assert found.code == "precision-loss" and "outputs differ" in found.hint
    assert_clean(examine(lambda: (lambda x: -x.square(), (leaf(9),))))


@pytest.mark.parametrize(("share", "severity"), [(1e-4, "warning"), (1e-1, "error")])
def test_a_librarys_cut_that_loses_little_is_a_warning(share, severity):
    library = {}
    exec(compile("def step(x, k): return x + k * x.detach().sin()", "/lib/site-packages/solver.py", "exec"), library)
    result = examine(lambda: (lambda x: library["step"](x, share), (leaf(9, dtype=torch.float64),)))
    assert [(f.code, f.severity) for f in result.findings] == [("graph-cut", severity)], summary(result)


@sound
def test_eigh_inside_torchscript():
    traced = torch.jit.trace(lambda a: torch.linalg.eigvalsh(a @ a + a), torch.eye(3))
    a = torch.randn(3, 3)
    return traced, ((a + a.T).requires_grad_(),)


@sound
def test_tuple_that_refuses_len():
    class Irrep(tuple):
        def __len__(self):
            raise NotImplementedError

    layer = nn.Linear(3, 3)
    layer.irrep = Irrep((1, -1))
    return lambda x, irrep: layer(x) * irrep[1], (leaf(3), Irrep((2, 3)))


@sound
def test_batched_gradient_inside_forward():
    sine = op(torch.sin, lambda g, x: g * x.cos())

    def trace(x):
        return torch.autograd.grad(sine(x), x, torch.eye(3).to(x), create_graph=True, is_grads_batched=True)[0].trace()

    return trace, (leaf(3),)


@sound
def test_lists_that_share_their_sublists_or_hold_themselves():
    shared, cyclic = [leaf(3)], collections.OrderedDict(x=leaf(3))
    cyclic["self"] = cyclic
    for _ in range(40):
        shared = [shared, shared]

    def fn(tree, table):
        while isinstance(tree, list):
            tree = tree[-1]
        return tree * table["x"]

    return Case(fn, (shared, cyclic))


def test_nesting_past_the_limit_is_refused(project):
    deep, cyclic = [torch.ones(2)], [torch.ones(2)]
    cyclic.append(cyclic)
    for _ in range(150):
        deep = [deep]
    result = examine(lambda: (torch.sum, (leaf(2), deep)))
    assert_found(result, "load-error", None)
    assert "100 levels" in result.findings[0].message
    project.write("losses.py", "def total(x): return x[0].sum()")
    for value in (deep, cyclic):
        torch.save(value, project.folder / "batch.pt")
        finished = project.run("run", "losses.py::total", "--input", "batch.pt")
        assert finished.status == 2 and "100 levels" in finished.stderr


@pytest.mark.parametrize("bug", [True, False], ids=["faulty", "mended"])
def test_a_cut_before_a_waived_function(bug, seed):
    reverse = op(torch.clone, lambda g, x: -g, "Reverse")

    def build():
        def features(x):
            return reverse(x.tanh() * (x.detach() if bug else x)).sin()

        return Case(features, (leaf(5),), ignore=("wrong-gradient:Reverse",))

    result = examine(build, seed=seed)
    assert [f.code for f in result.findings if f.severity == "error"] == ["graph-cut"] * bug, summary(result)
    assert result.verdict == ("fail" if bug else "pass")


@pytest.mark.parametrize("bug", [True, False], ids=["faulty", "mended"])
def test_a_surrogate_does_not_hide_the_next_input(bug, seed):
    binarise = op(
        lambda x, w: x.sign() * w.exp(), lambda g, x, w: (g * w.exp(), g * x.sign() * (1 if bug else w.exp()))
    )
    result = examine(lambda: (binarise, (leaf(6), leaf(6))), seed=seed)
    assert [f.names[-1] for f in result.findings] == ["args[0]", "args[1]"][: 1 + bug], summary(result)


@fault("forward-error")
def test_a_constant_that_was_made_under_inference_mode(bug):
    with torch.inference_mode() if bug else torch.no_grad():
        table = torch.arange(3.0).cos()  # <-
    return lambda x: x * table, (leaf(3),)


@sound
def test_an_inference_tensor_that_backward_does_not_need():
    with torch.inference_mode():
        shift = torch.randn(3)
    return lambda x: (x + shift).sin(), (leaf(3),)


@fault("wrong-gradient")
def test_a_tie_between_two_inputs(bug):
    def backward(g, a, b):
        return g * (a >= b), g * (b >= a if bug else b > a)  # <-

    a, b = torch.randn(2, 12)
    b[:4] = a[:4]
    return op(lambda a, b: a.maximum(b), backward), (a.clone().requires_grad_(), b.clone().requires_grad_())


@pytest.mark.parametrize("gate", [0.0, 1e-6])
def test_a_right_call_does_not_vouch_for_a_wrong_one(gate, seed):
    def verdict(bug):
        scale = op(lambda x, k: k * x.tanh(), lambda g, x, k: (g * (1 if bug else k) * (1 - x.tanh() ** 2), None))
        return examine(lambda: (lambda x: scale(x, 1.0) + gate * scale(x, 3.0), (leaf(6),)), seed=seed).verdict

    assert (verdict(bug=True), verdict(bug=False)) == ("fail", "pass")


@fault("wrong-gradient", cause="ignores-upstream")
def test_a_loss_that_ignores_its_upstream_beside_another_term(bug):
    def backward(g, x):
        return 2 * x * (1 if bug else g)  # <-

    loss = op(lambda x: x.square().sum(), backward)
    return lambda x, y: loss(x) + y.sum(), (leaf(5), leaf(3))


@fault("wrong-gradient")
def test_a_reversible_block_is_charged_for_its_input_and_not_its_weights(bug):
    class Reversible(Function):
        @staticmethod
        def forward(ctx, x, block):
            ctx.block = block
            ctx.save_for_backward(x)
            return block(x)

        @staticmethod
        def backward(ctx, g):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                ctx.block(x).backward(g)
            return x.grad * (1 + bug), None  # <-

    return lambda x, block: Reversible.apply(x, block), (leaf(3, 3), nn.Linear(3, 3))
