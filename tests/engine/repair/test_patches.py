"""The one edit that mends a fault: where it is shown, what it changes, and when none is offered."""

import ctypes
import importlib
import os

import numpy as np
import pytest
import torch
from torch.autograd import Function

import gradcheck_cli
from gradcheck_cli._engine.call.repeatable import Meter, OutOfTime, RepeatableCall
from gradcheck_cli._engine.compat import bugs
from gradcheck_cli._engine.repair import containment, search
from gradcheck_cli._engine.repair.expectation import Expectation
from gradcheck_cli._report.patches import changed_rows
from tests.support.gallery import examine, leaf, op

pytestmark = pytest.mark.usefixtures("patches")


def finding_of(fn, *args):
    (finding,) = examine(lambda: (fn, args)).findings
    return finding


def mended_line(fn, *args):
    """Return the last line that the patch adds. The first line shown must be where it goes."""
    finding = finding_of(fn, *args)
    assert finding.verified and finding.diff, finding
    rows = changed_rows(finding.diff)
    assert rows[0].number - finding.locations[0].line in (0, rows[0].sign == "+")
    return rows[-1].text


class Normalise(Function):
    @staticmethod
    def forward(ctx, x, gain):
        scale = x.square().mean(-1, keepdim=True).rsqrt()
        ctx.save_for_backward(x * scale, scale, gain)
        return x * scale * gain

    @staticmethod
    def backward(ctx, grad):
        unit, scale, gain = ctx.saved_tensors
        grad_unit = grad * gain
        along = ( grad*unit ).mean(-1, keepdim=True)  # fmt: skip
        return (grad_unit - unit * along) * scale, (grad * unit).flatten(0, -2).sum(0)


def test_a_wrong_variable_is_named_in_the_users_own_spelling():
    finding = finding_of(Normalise.apply, leaf(3, 5), leaf(5))
    assert changed_rows(finding.diff)[1].text == "along = ( grad_unit*unit ).mean(-1, keepdim=True)  # fmt: skip"
    assert finding.message.endswith("; that of gain is right")
    assert finding.locations[0].role == "this line is wrong" and "3 other shapes" in finding.hint


def test_the_code_is_left_as_it_was():
    before = Normalise.backward.__code__
    finding_of(Normalise.apply, leaf(2, 3), leaf(3))
    assert Normalise.backward.__code__ is before


def suffix_sums(values):
    sums = np.zeros_like(values)
    for start in range(1, len(values)):
        sums[start] = values[start:].sum(0)
    return sums


def test_a_loop_bound_in_numpy_code_that_backward_calls():
    running = op(lambda x: x.cumsum(0), lambda grad, x: torch.from_numpy(suffix_sums(grad.numpy())))
    assert mended_line(running, leaf(5)) == "for start in range(0, len(values)):"


def test_what_forward_saves():
    class Exp(Function):
        @staticmethod
        def forward(ctx, x):
            result = x.exp()
            ctx.save_for_backward(x)
            return result

        backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0])

    assert mended_line(Exp.apply, leaf(4)) == "ctx.save_for_backward(result)"


def test_an_edit_that_is_right_only_at_one_size_is_passed_over():
    def backward(grad, x):
        rows, columns = x.shape[-2:]  # noqa: RUF059
        return (grad / rows)[..., None].expand(x.shape)

    assert "grad / columns" in mended_line(op(lambda x: x.mean(-1), backward), leaf(2, 4))


def test_a_missing_none():
    class Scale(Function):
        forward = staticmethod(lambda ctx, x, first, second: 2 * x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    assert mended_line(Scale.apply, leaf(3), 1, 2) == "return 2 * grad, None, None"


def test_a_missing_return():
    def backward(grad, x, y):
        grad_y = grad * x
        grad_x = grad * y  # noqa: F841
        grad_y = grad_y.clone()

    assert mended_line(op(torch.mul, backward), leaf(3), leaf(3)) == "return grad_x, grad_y"


def test_a_detach():
    def loss(x):
        hidden = x.sin().detach()
        return hidden * x

    assert mended_line(loss, leaf(3)) == "hidden = x.sin()"


def test_a_gradient_penalty_without_a_graph():
    def penalty(x):
        (slope,) = torch.autograd.grad(x.sin().sum(), x)
        return slope.square() + x

    assert mended_line(penalty, leaf(3)).endswith("x, create_graph=True)")


def test_a_write_in_place():
    def block(x):
        hidden = x.exp()
        hidden += x * 2
        return hidden

    assert mended_line(block, leaf(3)) == "hidden = hidden + x * 2"


def test_an_upstream_gradient_that_is_overwritten():
    def backward(grad, x):
        return grad.mul_(x.cos())

    assert mended_line(op(torch.sin, backward), leaf(3)) == "return grad.mul(x.cos())"


def test_a_view_of_a_strided_gradient():
    def backward(grad, x):
        return 2 * grad.view(-1).reshape(x.shape)

    assert "grad.reshape(-1)" in mended_line(op(lambda x: 2 * x, backward), leaf(3, 4))


def test_a_straight_through_gradient_is_not_mended_by_zeroing_it():
    def backward(grad, x):
        return 1 * grad

    assert finding_of(op(torch.round, backward), leaf(6)).diff is None


def test_a_branch_is_never_flipped():
    def backward(grad, x, is_quick):
        if is_quick:
            return torch.erf(grad)
        return grad * x.cos()

    assert finding_of(op(lambda x, _: x.sin(), lambda *args: (backward(*args), None)), leaf(4), True).diff is None


@pytest.mark.parametrize("harm", ["crash", "delete"])
def test_a_harmful_edit_costs_only_that_candidate(harm, tmp_path):
    (kept := tmp_path / "kept").touch()

    def guard(count):
        if count == 4 and harm == "crash":
            ctypes.string_at(0)
        if count == 4:
            os.remove(kept)

    def backward(grad, x):
        _ = guard(3)
        return grad * x.sin()

    assert mended_line(op(torch.sin, backward), leaf(4)) == "return grad * x.cos()"
    assert kept.exists()


def test_a_watched_program_gets_its_patch_from_a_process_apart():
    def backward(grad, x):
        return grad * x.sin()

    with gradcheck_cli.watch() as watched:
        op(torch.sin, backward)(leaf(4)).sum().backward()
    assert changed_rows(watched.result.findings[0].diff)[1].text == "return grad * x.cos()"


def test_a_term_that_was_left_out():
    def backward(grad, x):
        probabilities = x.softmax(-1)
        return probabilities * grad

    line = mended_line(op(lambda x: x.softmax(-1), backward), leaf(3, 4))
    assert "(grad * probabilities).sum(-1, keepdim=True)" in line


def test_a_factor_that_was_left_out():
    def backward(grad, x):
        gate = x.sigmoid()
        return grad * gate

    assert "(1 + x * (1 - gate))" in mended_line(op(torch.nn.functional.silu, backward), leaf(7))


def test_with_no_patch_a_suspect_has_the_value_that_it_should_have_had():
    def backward(grad, x):
        total = grad.sum()
        slope = total * x.sum().tan()
        return slope * x

    finding = finding_of(op(lambda x: (x.square().sum() / 2).erf(), backward), (leaf(5) / 3).detach().requires_grad_())
    first, *_, last = finding.locations
    assert finding.diff is None and "return" in last.source
    assert first.role.startswith("suspect: the gradient is right if this value is") and "return" not in first.source


def test_a_strided_input_needs_contiguous():
    def backward(grad, x):
        values = x.as_strided(x.shape, (x.shape[1], 1))
        return grad * values.cos()

    assert "x.contiguous().as_strided" in mended_line(op(torch.sin, backward), leaf(3, 4))


def test_a_squeeze_that_drops_the_axis_of_an_index():
    def pick(x, mask):
        rows = mask.nonzero().squeeze()
        return x.index_select(0, rows)

    assert mended_line(pick, leaf(3, 2), torch.tensor([False, True, False])) == "rows = mask.nonzero().squeeze(1)"


def test_a_forward_that_differs_from_its_reference():
    def rows(x):
        return x.permute(0, 2, 1).sum(1) * 3

    result = examine(lambda: gradcheck_cli.Case(rows, (leaf(2, 4, 4),), reference=lambda x: 3 * x.sum(1)))
    assert changed_rows(result.findings[0].diff)[1].text == "return x.sum(1) * 3"


def test_a_root_of_zero():
    def distances(x):
        return (x[:, None] - x).square().sum(-1).sqrt()

    assert mended_line(distances, leaf(3, 2)).endswith(".sum(-1).clamp(min=1e-12).sqrt()")


def test_a_search_that_runs_out_of_time_says_so(monkeypatch):
    def out_of_time(*args):
        raise OutOfTime

    monkeypatch.setattr(search, "functions_of", out_of_time)
    assert "time limit" in finding_of(Normalise.apply, leaf(2, 3), leaf(3)).evidence["left undone"]


MENDABLE = {
    "psroi": ("returns_data", "keepdim_mean_into_a_slice", "float32_output_buffer"),
    "roi": ("boxes_scaled_in_place", "height_and_width_exchanged"),
    "maxpool": (
        *("int64_kernel_given_floats", "running_maximum_starts_at_zero"),
        *("assignment_where_windows_overlap", "window_hard_coded_in_backward"),
    ),
    "mask_pair": ("nonzero_as_an_index", "squeezed_index"),
    "ce3d": (
        *("mask_repeated_the_wrong_way", "mask_merely_reshaped", "logits_permuted_but_not_the_target"),
        *("ignored_label_reaches_the_loss", "every_voxel_ignored"),
    ),
}


@pytest.mark.parametrize(("module", "name"), [(module, name) for module, names in MENDABLE.items() for name in names])
def test_a_bundled_fault_shows_its_mend(module, name):
    build = getattr(importlib.import_module(f"gradcheck_cli.cases.{module}_faults"), f"case_{name}")
    assert examine(build).findings[0].diff


@pytest.mark.thorough
def test_functions_that_are_right_only_together_are_patched_as_a_whole():
    def passed_through(grad, x):
        return grad

    def with_the_softmax(grad, probabilities):
        return grad * (3 * probabilities - 1)

    softmax = op(lambda x: x.softmax(0), passed_through, name="Softmax")
    loss = op(lambda probabilities: -probabilities.log().sum(), with_the_softmax, name="Loss")
    findings = examine(lambda: (lambda x: loss(softmax(x)), (leaf(4),))).findings
    assert changed_rows(findings[0].diff)[1].text == "return grad * (4 * probabilities - 1)"


class Softmax(Function):
    @staticmethod
    def forward(ctx, x, axis):
        ctx.axis = axis
        ctx.save_for_backward(result := x.softmax(axis))
        return result

    @staticmethod
    def backward(ctx, grad):
        (result,) = ctx.saved_tensors
        return result * (grad - (grad * result).sum(-1, keepdim=True)), None


def test_an_option_is_not_written_out_as_its_value():
    assert "sum(ctx.axis, keepdim=True)" in mended_line(lambda x: Softmax.apply(x, 1), leaf(2, 3, 4))


def test_float64_inputs_are_tried_at_other_shapes_too():
    finding = finding_of(Normalise.apply, leaf(3, 5, dtype=torch.float64), leaf(5, dtype=torch.float64))
    assert finding.verified and "at 3 other shapes." in finding.hint


def test_a_patch_that_fails_at_another_shape_is_not_called_verified():
    order = torch.tensor([1, 2, 3, 0])  # made longer, it is no permutation

    class Reorder(Function):
        @staticmethod
        def forward(ctx, x, order):
            ctx.save_for_backward(order)
            return x[:, order]

        @staticmethod
        def backward(ctx, grad):
            (order,) = ctx.saved_tensors
            return grad[:, order], None

    finding = finding_of(Reorder.apply, leaf(2, 4), order)
    assert "order.argsort()" in finding.diff and not finding.verified and "right at just" in finding.hint


def test_a_count_along_too_few_axes():
    def backward(grad, x):
        return grad.expand(x.shape) / x.size(0)

    assert "/ x.numel()" in mended_line(op(lambda x: x.mean(), backward), leaf(4, 3))


def test_an_import_is_no_act_on_the_outside(tmp_path, monkeypatch):
    (tmp_path / "not_yet_compiled.py").write_text("VALUE = 1\n", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    with containment.contained():
        assert importlib.import_module("not_yet_compiled").VALUE == 1


def test_an_edit_that_breaks_a_tensor_subclass_is_only_a_bad_edit():
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = torch.Tensor.__torch_function__(func, (torch.Tensor,), args, kwargs or {})
            return result  # noqa: RET504  # the line above is a statement for the search to edit

    tagged = torch.linspace(1, 2, 3).as_subclass(Tagged).detach().as_subclass(Tagged).requires_grad_()
    assert "+" in finding_of(op(torch.sin, lambda grad, x: -grad * x.cos()), tagged).diff


def test_an_edit_that_is_stopped_inside_our_own_code_leaves_no_error_behind(tmp_path):
    with bugs.surfacing():
        with pytest.raises(containment.Stopped), containment.contained(), bugs.OWN_CODE:
            (tmp_path / "written").touch()
        bugs.raise_pending()


def test_a_gradient_that_overflows_meets_no_expectation():
    subject = RepeatableCall.of(torch.sin, (leaf(4, dtype=torch.float64),), {}, Meter())
    expectation = Expectation.of(subject, torch.float64, np.random.default_rng(0))
    with np.errstate(all="ignore"):
        assert expectation.is_met() and expectation.wrong_inputs(np.full(4, 1e300)) == {0}


def test_an_installed_package_gets_a_short_search_that_still_finds_a_simple_edit(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "published_square.py").write_text(
        "import torch\n"
        "class Square(torch.autograd.Function):\n"
        "    @staticmethod\n"
        "    def forward(ctx, x):\n"
        "        ctx.save_for_backward(x)\n"
        "        return x * x\n"
        "    @staticmethod\n"
        "    def backward(ctx, grad):\n"
        "        return grad / (2 * ctx.saved_tensors[0])\n"
    )
    monkeypatch.syspath_prepend(folder)
    square = importlib.import_module("published_square").Square.apply
    assert mended_line(square, leaf(5)) == "return grad * (2 * ctx.saved_tensors[0])"
    monkeypatch.setattr(search, "LIBRARY_SHARE", 1e-6)
    assert not finding_of(square, leaf(5)).diff
