"""What a finding says: each sentence rests on a fact or an experiment, and a hint marked as verified was tried."""

import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from gradcheck_cli import Case
from tests.support.gallery import MARK, assert_clean, examine, leaf, line_of, only, op, opaque, summary


def finding_of(fn, *args, code, **options):
    result = examine(lambda: Case(fn, args, **options))
    assert [finding.code for finding in result.findings] == [code], summary(result)
    return result.findings[0]


def says(finding, message="", hint="", *, verified=False, never=()):
    assert message in finding.message and hint in finding.hint, (finding.message, finding.hint)
    assert finding.verified == verified, finding.hint
    assert not [words for words in never if words in finding.hint], finding.hint


def at_mark(finding):
    assert finding.locations[0].source.endswith(MARK), finding.locations


def test_a_function_of_torch_ops_can_be_deleted():
    class Pool(Function):
        forward = staticmethod(lambda ctx, x: torch.stack([x[:2, :2].mean(), x[2:, 2:].mean()]))

    returns_none = op(lambda x: x[:2].amax(0), lambda g, x: None, "Pool")
    for pool in (Pool.apply, returns_none):
        found = finding_of(lambda x, pool=pool: pool(x.sin()) * 2, leaf(4, 4), code="backward-missing")
        says(found, hint="the case passes, so Pool is not needed", verified=True)


def test_a_function_that_autograd_cannot_follow_is_not_called_deletable():
    says(
        finding_of(op(opaque(torch.sin), lambda g, x: g * x), leaf(9), code="wrong-gradient"),
        never=["not needed", "autograd"],
    )
    detaches = op(lambda x: x.detach().sin(), lambda g, x: None)
    says(
        finding_of(detaches, leaf(9), code="backward-missing"),
        hint="once forward has no detach",
        verified=True,
        never=["plain function"],
    )


RELATIONS = {
    "Multiplied by args[0], it is right": lambda g, x: 3 * g * x,
    "Divided by the output, it is right": lambda g, x: 3 * g * x**5,
    "With 2 * upstream subtracted": lambda g, x: g * (3 * x**2 + 2),
    "Flipped along dimension 1": lambda g, x: (3 * g * x**2).flip(1),
    "one place late along dimension 0": lambda g, x: (3 * g * x**2).roll(1, 0),
    "one factor for each index of dimension 0": lambda g, x: 3 * g * x**2 / x.norm(dim=1, keepdim=True),
    "wrong exactly where args[0] < 0": lambda g, x: g * torch.where(x < 0, x.exp(), 3 * x**2),
    "only at the last index of dimension 1": lambda g, x: g * (3 * x**2 + (torch.arange(7) == 6) * x.exp()),
}


@pytest.mark.parametrize("words", RELATIONS)
def test_the_simplest_relation_is_named(words):
    found = finding_of(op(lambda x: x**3, RELATIONS[words]), leaf(6, 7), code="wrong-gradient")
    says(found, hint=words.replace("args[0]", found.evidence["input"]), never=["not needed"])


def test_the_wrong_returned_value_is_named_and_a_swap_must_mend_both():
    found = finding_of(op(torch.add, lambda g, a, b: (g, 2 * g)), leaf(5), leaf(5), code="wrong-gradient")
    assert (found.cause, found.locations[0].role[-7:]) == ("scaled", "value 2")


def test_the_map_shows_no_wrong_element_as_right():
    factors = torch.logspace(-3, 0, 20).view(4, 5)
    for forward in (torch.exp, opaque(torch.exp)):
        picture = finding_of(
            op(forward, lambda g, x: g * x.exp() * (1 + factors)), leaf(4, 5), code="wrong-gradient"
        ).picture
        cells = [cell for row in zip(picture.wrong, picture.numeric, strict=True) for cell in zip(*row, strict=True)]
        assert len(cells) == 20 and all(wrong or math.isnan(expected) for wrong, expected in cells)


def test_a_checkpoint_names_what_changed():
    def fn(x):
        cache = []

        def block(x):
            cache.append(x)
            keys = torch.cat(cache)  # <-
            return (x @ keys.T).softmax(-1) @ keys

        return checkpoint(block, x, use_reentrant=False)

    found = finding_of(fn, leaf(2, 3), code="backward-error")
    says(found, "cat gives float32 (4, 3) where it gave float32 (2, 3)", "must do the same both times")
    at_mark(found)


def test_a_jagged_operand_is_not_given_a_shape():
    def fn(x):
        return torch.nested.as_nested_tensor([x[:1], x[1:]], layout=torch.jagged).cumsum(1)

    says(finding_of(fn, leaf(3, 2), code="forward-error"), "cumsum raises for a jagged operand", "pad")


class Total(Function):
    forward = staticmethod(lambda ctx, x, others: x + (others() if callable(others) else others[0]))
    backward = staticmethod(lambda ctx, grad: (grad, None))


@pytest.mark.parametrize(
    ("wrap", "words"),
    [(lambda y: [y], "inside a list"), (lambda y: {0: y}, "or dict"), (lambda y: lambda: y, "through a closure")],
)
def test_tensors_that_reach_a_function_indirectly(wrap, words):
    def fn(x):
        return Total.apply(x, wrap(x.sin()))  # <-

    found = finding_of(fn, leaf(4), code="graph-cut")
    says(found, "Total cuts", words, never=["Derive", "Wrap"])
    at_mark(found)


class Image(torch.Tensor):
    pass


def under_no_grad(x):
    with torch.no_grad():
        return x.sin()


CUTS = {
    "as_subclass": lambda x: torch.Tensor._make_subclass(Image, x.sin()),
    "Remove the detach": lambda x: x.sin().detach(),
    "Keep the value as a tensor": lambda x: x.norm().item(),
    "outside torch.no_grad": under_no_grad,
    "torch.stack": lambda x: torch.tensor([x[0], x[1], x[2]]),
}


@pytest.mark.parametrize("words", CUTS)
def test_removing_a_cut_is_tried(words):
    found = finding_of(lambda x: x * CUTS[words](x), leaf(3), code="graph-cut")
    says(found, hint=words, verified=True)
    assert "With the cut removed, the case passes." in found.hint


def test_a_detach_before_numpy_is_not_to_be_removed():
    found = finding_of(lambda x: x + torch.from_numpy(x.detach().numpy() ** 2), leaf(3), code="graph-cut")
    says(found, hint="wrap the NumPy code", never=["Remove the detach"])


def test_a_remedy_that_fails_is_not_offered():
    found = finding_of(lambda x: x + x.sin().detach().exp().mul_(2), leaf(3), code="graph-cut")
    says(found, hint="not enough to remove this cut", never=["Remove the detach"])


def test_computed_weights_that_are_loaded_into_a_module():
    layer = nn.Linear(3, 3, bias=False)

    def hyper(weight, x):
        layer.load_state_dict({"weight": weight.tanh()})  # <-
        return layer(x)

    found = finding_of(hyper, leaf(3, 3), torch.randn(2, 3), code="graph-cut")
    says(found, "load_state_dict()", "functional_call", never=["hook"])
    at_mark(found)


def test_a_guard_at_exactly_zero():
    def sinc(x):
        zero = x == 0  # <-
        return torch.where(zero, 1.0, torch.where(zero, 1.0, x).expm1() / torch.where(zero, 1.0, x))

    found = finding_of(sinc, torch.zeros(3, requires_grad=True), code="wrong-gradient")
    says(found, "right at nearby points", "A guard takes another branch", never=["backward"])
    at_mark(found)


def test_a_hook_is_blamed_only_if_removing_it_mends_the_case():
    def fn(x):
        (y := x.sin()).register_hook(lambda g: 2 * g)
        return y * 3

    says(
        finding_of(fn, leaf(4), code="wrong-gradient"), hint="Without the tensor hooks, the case passes", verified=True
    )


@pytest.mark.filterwarnings("ignore")
def test_an_operator_with_no_formula():
    library = torch.library.Library("advice", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x.detach() * 2, "CPU")
    found = finding_of(lambda x: x + torch.ops.advice.twice(x), leaf(3), code="backward-missing")
    says(found, "advice::twice has no backward", "register_autograd", never=["None"])


def test_a_negative_operand_is_told_from_a_zero():
    def root(x):
        return x.sqrt()

    negative, zero = (
        finding_of(root, torch.tensor([value, 4.0], requires_grad=True), code="non-finite") for value in (-1.0, 0.0)
    )
    says(negative, hint="Its operand is -1, and must not be negative", never=["clamp(min"])
    says(zero, hint="With that clamp, the case passes", verified=True)


def test_a_variance_of_one_value():
    with pytest.warns(UserWarning):
        says(finding_of(lambda x: x.var(1), leaf(3, 1), code="non-finite"), hint="correction=0", never=["eps"])


def test_an_overflow_is_tried_in_float32():
    x = (300 + torch.rand(4)).half().requires_grad_()
    says(
        finding_of(lambda x: (x * x).log().half(), x, code="non-finite"), hint="With that op in float32", verified=True
    )


def test_carried_state_is_told_from_a_derived_weight(diagnose):
    body = """
        class Cell(nn.Linear):
            def forward(self, x):
                self.state = super().forward(x + self.state).tanh()
                return self.state
        cell, gain = Cell(3, 3), head.weight.exp().mean()
        cell.state = 0
        for x, y in batches():
            update(F.cross_entropy(cell(model(x)) if BUG else model(x) * gain, y))
        """
    (state,), (weight,) = diagnose(body, "bug").findings, diagnose(body).findings
    says(state, "the attribute state", "Detach state between steps")
    says(weight, hint="Compute it again in every step", never=["Detach"])


def test_backward_outside_the_autocast_of_its_forward():
    product = op(lambda x, w: x @ w, lambda g, x, w: (g @ w.T, x.T @ g), "Product")
    found = finding_of(
        torch.autocast("cpu", torch.bfloat16)(lambda x, w: product(x, w)), leaf(3, 4), leaf(4, 2), code="dtype-mismatch"
    )
    says(found, "ran under autocast to bfloat16", "custom_bwd", verified=True)


def test_a_strided_upstream_gradient_and_the_line_that_sends_it():
    def backward(g, x):
        if not g.is_contiguous():
            raise ValueError("no")
        return 2 * g

    double = op(lambda x: 2 * x, backward)

    found = finding_of(lambda x: double(x).T.contiguous() * 3, leaf(3, 4), code="layout-dependent")
    says(found, "upstream gradient is not contiguous", "With a contiguous upstream gradient", verified=True)
    assert "the gradient comes back from T here" in [place.role for place in found.locations]


def test_a_contiguous_upstream_is_still_advised_if_forward_views_its_input_on_the_same_line():
    def double(tensor, *_):
        return (2 * tensor.view(-1)).view(tensor.shape)

    says(finding_of(op(double, double), leaf(3, 4), code="layout-dependent"), hint="Call .contiguous() on the upstream")


def test_the_tensor_from_inference_mode_is_named(diagnose):
    result = diagnose("""
        with torch.inference_mode():
            head.table = torch.arange(9.0).cos()  # <-
        update((model(torch.randn(4)) * head.table[:3]).sum())
        """)
    says(result.findings[0], "the attribute table", "torch.no_grad() in place of inference_mode")
    at_mark(result.findings[0])


def test_fused_attention_under_a_gradient_penalty():
    def penalty(x):
        y = F.scaled_dot_product_attention(x, x, x)  # <-
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].square().sum()

    found = finding_of(penalty, leaf(1, 2, 3, 4), code="backward-missing")
    says(found, "no second derivative", "With the math kernel, the case passes", verified=True)
    at_mark(found)


INTEGER_KERNEL = """
#include <ATen/ops/empty_like.h>
#include <torch/library.h>
at::Tensor first(const at::Tensor& x) { auto out = at::empty_like(x); out.data_ptr<int64_t>()[0] = 0; return out; }
TORCH_LIBRARY(integers, m) { m.def("first", first); }
"""


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_an_integer_kernel_that_is_given_floats(tmp_path, monkeypatch):
    from torch.utils.cpp_extension import load

    monkeypatch.setenv("PATH", pytest.importorskip("ninja").BIN_DIR, prepend=":")
    (tmp_path / "first.cpp").write_text(INTEGER_KERNEL)
    load("first", [str(tmp_path / "first.cpp")], ["-O0"], build_directory=str(tmp_path), is_python_module=False)

    def forward(x):
        return torch.ops.integers.first(x)  # <-

    found = finding_of(op(forward, lambda g, x: g), leaf(3), code="dtype-mismatch")
    says(found, "reads a float32 tensor as int64", "dispatch on the input's type", never=["Convert the operand"])
    at_mark(found)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_on_a_machine_without_one(project, diagnose):
    project.write("early_cases.py", "import torch\nTABLE = torch.ones(3, device='cuda')\ndef case_a(): pass")
    results = [
        examine(lambda: (lambda x: x.cuda(), (leaf(3),))),
        examine(lambda: (torch.sin, (leaf(3).cuda(),))),
        diagnose("model.cuda()"),
    ]
    assert [(r.verdict, r.findings, "--device sim" in r.reason) for r in results] == [("inconclusive", (), True)] * 3
    finished = project.run("run", "early_cases.py")
    assert finished.status == 3 and "--device sim" in finished.stdout


@pytest.mark.parametrize("style", ["function", "detach"])
def test_a_surrogate_gradient_leads_with_the_waiver(style):
    spike = op(lambda x: (x > 0).float(), lambda g, x: g / (1 + x * x), "Spike")
    fn, code = (
        (spike, "wrong-gradient") if style == "function" else (lambda x: x + (x.round() - x).detach(), "graph-cut")
    )
    found = finding_of(fn, leaf(20), code=code)
    says(found, "is flat in", never=["Derive", "deleted", "Remove"])
    assert found.hint.startswith("If that is a surrogate or straight-through gradient, waive it with --ignore")


def test_a_gradient_reversal_is_not_to_be_deleted():
    says(
        finding_of(op(torch.clone, lambda g, x: -g), leaf(4), code="wrong-gradient"),
        hint="gradient reversal",
        never=["not needed"],
    )


def test_the_return_that_ran_is_the_one_shown():
    def backward(g, x):
        if x.dim() == 1:
            return g * x  # <-
        return g * x.cos()

    at_mark(finding_of(op(torch.sin, backward), leaf(4), code="wrong-gradient"))


def test_an_old_function_is_told_its_replacement():
    class Pool(Function):
        def forward(self, x):
            return self._backend.SpatialAdaptiveMaxPooling_updateOutput(x)

    class Old(Function):
        def forward(self, x):
            return x

    with pytest.warns(DeprecationWarning):
        says(finding_of(lambda x: Pool()(x), leaf(3), code="legacy-api"), hint="adaptive_max_pool2d")
        says(finding_of(lambda x: Old()(x), leaf(3), code="legacy-api"), hint="Old.apply(...)")


def test_only_a_gradient_of_zeros_is_called_zero():
    waived = examine(lambda: Case(op(torch.sign, lambda g, x: g), (leaf(9),), ignore=("wrong-gradient",)))
    flat = examine(lambda: (torch.sign, (leaf(9),)))
    assert ["is zero" in " ".join(result.notes) for result in (waived, flat)] == [False, True]


def test_colour_codes_are_left_out_of_a_quoted_error():
    def fn(x):
        raise ValueError("\x1b[31mno\x1b[0m good")

    found = finding_of(fn, leaf(3), code="forward-error")
    assert (found.message, found.locations[0].line in line_of(fn)) == ("ValueError: no good", True)


def values(*numbers):
    return torch.tensor(numbers, requires_grad=True)


def test_a_signed_divisor_is_not_to_be_clamped():
    found = finding_of(lambda x: torch.where(x != 0, x.sin() / x, 1.0), values(0.0, -2, 3), code="non-finite")
    says(found, hint="torch.where(x == 0, 1, x)", verified=True, never=["clamp"])
    assert_clean(
        examine(lambda: (lambda x: torch.where(x != 0, x.sin() / torch.where(x == 0, 1, x), 1.0), (values(0.0, -2),)))
    )


def test_a_clamp_that_changes_finite_outputs_is_not_offered():
    harmful, harmless = (finding_of(lambda x: x.log(), values(0.0, v, 1), code="non-finite") for v in (1e-20, 0.5))
    says(harmful, hint="would change outputs that are finite now", never=["clamp(min"])
    says(harmless, hint="With that clamp, the case passes. Not tried: After a softmax", verified=True)


def test_log_softmax_is_advised_where_a_clamp_does_not_mend():
    found = finding_of(lambda x: x.softmax(-1).log()[1], values(120.0, 0, 3), code="non-finite")
    says(found, hint="use log_softmax", never=["clamp(min"])
    assert_clean(examine(lambda: (lambda x: x.log_softmax(-1)[1], (values(120.0, 0, 3),))))


@pytest.mark.parametrize(("flipped", "cause"), [((17, 5), None), (..., "sign")])
def test_a_cause_must_hold_for_the_whole_input(flipped, cause):
    def backward(g, x):
        slope = 1 - x.float().tanh() ** 2
        slope[flipped] *= -1
        return (g * slope).half()

    tanh = op(only(torch.float16, opaque(torch.tanh)), backward)
    x = torch.linspace(-1, 1, 1024).view(32, 32).half().requires_grad_()
    assert finding_of(tanh, x, code="wrong-gradient").cause == cause


@pytest.mark.parametrize("forward", [lambda x: x**3, opaque(lambda x: x**3)])
@pytest.mark.parametrize("size", [4, 400])
def test_a_factor_at_a_uniform_input_must_hold_elsewhere(forward, size):
    chance, real = (
        finding_of(op(forward, backward), torch.full((size,), 2.0, requires_grad=True), code="wrong-gradient")
        for backward in (lambda g, x: 3 * g * x, lambda g, x: 1.5 * g * x**2)
    )
    assert (chance.cause, real.cause) == (None, "scaled") and "multipl" not in chance.hint.lower()


def test_a_stray_term_is_not_taken_for_a_missing_upstream_gradient():
    wholly, partly = (
        finding_of(op(torch.sin, backward), leaf(5), code="wrong-gradient")
        for backward in (lambda g, x: x.cos(), lambda g, x: g * x.cos() + x)
    )
    assert "Multiply the local" in wholly.hint and "Multiply the local" not in partly.hint
    assert "has a part that" in partly.message


def test_a_mend_of_the_backward_comes_before_its_deletion():
    found = finding_of(op(torch.sin, lambda g, x: -g * x.cos()), leaf(5), code="wrong-gradient")
    says(found, hint="Negate it", never=["not needed"])


MEANT = {
    "forward rounds": lambda: op(lambda x: (3 * x).round() + x / 8, lambda g, x: g * (x.abs() < 1)),
    "returns its input unchanged": lambda: op(torch.clone, lambda g, x: g.clamp(-0.1, 0.1)),
    "forward clamps": lambda: op(lambda x: x.clamp(-1.5, 1.5), lambda g, x: g),
}


@pytest.mark.parametrize("words", MEANT)
def test_a_function_that_is_there_for_its_backward_is_not_to_be_deleted(words):
    found = finding_of(MEANT[words](), torch.linspace(-2, 2, 20).requires_grad_(), code="wrong-gradient")
    says(found, hint=words, never=["deleted", "not needed"])
    assert found.hint.startswith("If this backward is meant") and found.hint.count("--ignore") == 1


def test_a_reversal_that_raises_is_not_to_be_deleted():
    reversal, sine = (
        examine(lambda forward=forward: (op(forward, lambda g, x: -g * x.factor), (leaf(4),))).findings[0]
        for forward in (torch.clone, torch.sin)
    )
    says(reversal, never=["not needed"])
    says(sine, hint="is not needed", verified=True)


def test_dropout_that_backward_does_not_replay():
    def recomputing(replays):
        class Dropped(Function):
            @staticmethod
            def forward(ctx, x):
                ctx.state = torch.get_rng_state()
                return F.dropout(x)

            @staticmethod
            def backward(ctx, grad):
                with torch.random.fork_rng(devices=[]):
                    if replays:
                        torch.set_rng_state(ctx.state)
                    return F.dropout(grad)

        return Dropped.apply

    found = finding_of(recomputing(False), leaf(40), code="wrong-gradient")
    assert found.hint.startswith("backward draws random numbers")
    assert_clean(examine(lambda: (recomputing(True), (leaf(40),))))


def test_a_remedy_is_not_verified_while_the_case_fails_in_another_way():
    doubled = op(torch.sin, lambda grad, x: 2 * grad * x.cos())
    result = examine(lambda: (lambda x: doubled(x) + x.detach().exp(), (leaf(4),)))
    assert [finding.code for finding in result.findings] == ["wrong-gradient", "graph-cut"], summary(result)
    assert not any("the case passes" in finding.hint for finding in result.findings), summary(result)


def test_a_remedy_is_not_verified_if_the_gradient_is_then_nan():
    def with_a_root(x):
        return x + (x + (x - x).sqrt()).detach()

    says(finding_of(with_a_root, leaf(4), code="graph-cut"), never=["passes"])
