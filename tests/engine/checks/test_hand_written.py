"""The contract of a hand-written backward: counts, shapes, layouts, state and side effects."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from torch.autograd import Function

from tests.support.gallery import assert_clean, assert_found, examine, fault, leaf, op, write_row

_serial = itertools.count()


def custom(forward, backward=None, schema="(Tensor x) -> Tensor"):
    defined = torch.library.custom_op(f"gallery::op{next(_serial)}", forward, mutates_args=(), schema=schema)
    if backward is not None:
        defined.register_autograd(backward, setup_context=lambda ctx, inputs, output: setattr(ctx, "inputs", inputs))
    return defined


@fault("backward-missing")
def test_custom_op_without_a_formula(bug):
    double = custom(lambda x: x * 2, None if bug else lambda ctx, g: g * 2)  # <-
    return lambda x: double(x) + 1, (leaf(3),)


@fault("grad-count")
def test_custom_op_with_a_gradient_too_few(bug):
    scale = custom(
        lambda x, k: x * k, lambda ctx, g: g * 2 if bug else (g * 2, None), "(Tensor x, float k) -> Tensor"
    )  # <-
    return scale, (leaf(3), 2.0)


@fault("wrong-gradient", cause="scaled")
def test_custom_op_with_a_tensor_list_inside_a_model(bug):
    total = custom(
        lambda xs: xs[0] + 2 * xs[1], lambda ctx, g: [g, g * (1 if bug else 2)], "(Tensor[] xs) -> Tensor"
    )  # <-
    return lambda a, b: total([a.sin(), b]).exp(), (leaf(3), leaf(3))


@fault("grad-count")
def test_backward_that_takes_too_few(bug):
    class Split(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x * 3

        backward = staticmethod((lambda ctx, g: g) if bug else (lambda ctx, g, h: 2 * g + 3 * h))  # <-

    return Split.apply, (leaf(3),)


@fault("grad-count")
def test_gradient_in_the_place_of_a_number(bug):
    return op(lambda k, x: k * x, lambda g, k, x: (k * g, None)[:: -1 + 2 * bug]), (2.0, leaf(3))  # <-


@fault("grad-shape")
def test_gradients_in_the_wrong_order(bug):
    return op(torch.mv, lambda g, a, v: (g[:, None] * v, a.T @ g)[:: 1 - 2 * bug]), (leaf(3, 4), leaf(4))  # <-


@fault("backward-error")
def test_backward_that_returns_an_array(bug):
    return op(torch.clone, lambda g, x: g.numpy() if bug else g), (leaf(3),)  # <-


@fault("shape-mismatch")
def test_shapes_that_clash_inside_backward(bug):
    return op(lambda x: x.sum(1), lambda g, x: torch.ones_like(x) * (g if bug else g[:, None])), (leaf(3, 4),)  # <-


@fault("layout-dependent")
def test_view_of_the_upstream_gradient(bug):
    return op(torch.clone, lambda g, x: (g.view(-1) if bug else g.flatten()).view(3, 4)), (leaf(3, 4),)  # <-


@fault("layout-dependent")
def test_kernel_that_reads_the_input_in_memory_order(bug):
    def forward(x):
        flat = x.detach().numpy().ravel("K" if bug else "C")
        return torch.from_numpy(flat * 2).view(x.shape)  # <-

    double = op(forward, lambda g, x: 2 * g)
    return lambda x: double(x), (leaf(3, 4),)


@fault("layout-dependent", severity="warning")
def test_kernel_that_refuses_a_layout_it_was_not_given(bug):
    def forward(x):
        assert x.is_contiguous() or not bug  # <-
        return x * 2

    return op(forward, lambda g, x: 2 * g), (leaf(3, 4),)


@fault("layout-dependent")
def test_windows_with_assumed_strides(bug):
    def windows(x):
        return (x if bug else x.contiguous()).as_strided((3, 2), (1, 1))  # <-

    return windows, (leaf(4),)


@fault("layout-dependent")
def test_kernel_that_ignores_the_storage_offset(bug):
    def forward(x):
        x = x.contiguous()
        return x.as_strided(x.shape, x.stride(), 0 if bug else x.storage_offset()) * 2  # <-

    return op(forward, lambda g, x: 2 * g), (leaf(3, 4),)


@fault("mutates-upstream")
def test_upstream_masked_in_place(bug):
    def backward(g, x):
        g = g if bug else g.clone()
        g[x < 0] = 0  # <-
        return g

    return op(torch.relu, backward), (leaf(20),)


@fault("mutates-input")
def test_forward_that_writes_without_mark_dirty(bug):
    class Shift(Function):
        @staticmethod
        def forward(ctx, x):
            return (x if bug else x.clone()).add_(1).clone()  # <-

        backward = staticmethod(lambda ctx, g: g)

    return lambda x: Shift.apply(x * 2), (leaf(3),)


@fault("mutates-input", severity="warning")
def test_plain_in_place_op_on_an_argument(bug):
    return lambda x: torch.relu_(x) if bug else torch.relu(x), (leaf(20),)  # <-


@fault("mutates-input", severity="warning")
def test_labels_remapped_in_place(bug):
    def loss(x, labels):
        labels = labels if bug else labels.clone()
        labels[labels == 255] = 0  # <-
        return x[labels]

    return loss, (leaf(3), torch.tensor([1, 255]))


@fault("shared-state")
def test_mask_kept_in_a_closure(bug):
    kept = {}

    def forward(x):
        kept["mask"] = x > 0
        return x.relu()

    return op(forward, lambda g, x: g * (kept["mask"] if bug else x > 0)), (leaf(20),)  # <-


@fault("shared-state")
def test_workspace_reused_for_what_is_saved(bug):
    workspace = np.zeros(4)

    class Exp(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = np.exp(x.detach().numpy(), out=workspace if bug else None)
            return torch.tensor(ctx.result, dtype=x.dtype)

        backward = staticmethod(lambda ctx, g: g * torch.from_numpy(ctx.result))  # <-

    return Exp.apply, (leaf(4),)


@fault("nondeterministic")
def test_gradient_buffer_partly_written(bug):
    def backward(g, x):
        grad = torch.empty_like(x) if bug else torch.zeros_like(x)  # <-
        grad[::2] = g
        return grad

    return op(lambda x: x[::2].clone(), backward), (leaf(6),)


@fault("nondeterministic", severity="warning")
def test_backward_that_uses_up_what_forward_kept(bug):
    class Exp(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.exp()
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            return ctx.slope.mul_(grad).clone() if bug else ctx.slope * grad  # <-

    return Exp.apply, (leaf(4),)


@fault("nondeterministic")
def test_generator_made_afresh(bug):
    def noisy(x):
        return x * np.random.default_rng(None if bug else 0).normal()  # <-

    return noisy, (leaf(3),)


@fault("precision-loss", severity="warning")
def test_narrowing_hidden_in_numpy(bug):
    def forward(x):
        return torch.from_numpy(np.sin(x.detach().numpy().astype("f4" if bug else "f8"))).to(x.dtype)  # <-

    sine = op(forward, lambda g, x: g * x.cos())
    return lambda x: sine(x), (leaf(9, dtype=torch.float64),)


@fault("precision-loss", severity="warning")
def test_activation_saved_in_half_precision(bug):
    return op(torch.sin, lambda g, x: g * (x.half() if bug else x).to(g.dtype).cos()), (leaf(50),)  # <-


EXTENSION = """
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
using namespace torch::autograd;

struct Square : Function<Square> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, double factor) {
    ctx->save_for_backward({x});
    ctx->saved_data["factor"] = factor;
    return x * x;
  }
  static variable_list backward(AutogradContext* ctx, variable_list grad) {
    return {grad[0] * ctx->get_saved_variables()[0] * ctx->saved_data["factor"].toDouble(), at::Tensor()};
  }
};
at::Tensor square(const at::Tensor& x, double factor) { return Square::apply(x, factor); }
TORCH_LIBRARY(with_cpp_autograd, m) { m.def("square", square); }
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.thorough
def test_cpp_extension(tmp_path, monkeypatch):
    ninja = pytest.importorskip("ninja")
    from torch.utils.cpp_extension import load

    monkeypatch.setenv("PATH", ninja.BIN_DIR, prepend=":")
    (tmp_path / "square.cpp").write_text(EXTENSION)
    load("square", [str(tmp_path / "square.cpp")], ["-O0"], build_directory=str(tmp_path), is_python_module=False)

    def model(x, factor):
        return torch.ops.with_cpp_autograd.square(x.sin(), factor).sum()

    assert_clean(examine(lambda: (model, (leaf(5), 2.0))))
    result = examine(lambda: (model, (leaf(5), 1.0)))
    assert_found(result, "wrong-gradient", [model.__code__.co_firstlineno + 1], cause="scaled")
    assert result.findings[0].evidence["function"] == "with_cpp_autograd::square"


@fault("wrong-gradient", cause="scaled")
def test_function_written_with_class_methods(bug):
    class Scale(Function):
        factor = 2

        @classmethod
        def forward(cls, ctx, x):
            return cls.factor * x

        @classmethod
        def backward(cls, ctx, grad):
            return grad * (1 if bug else cls.factor)  # <-

    return Scale.apply, (leaf(3),)


@fault("wrong-gradient")
def test_buffer_that_a_function_fills_in_stages(bug):
    assign = op(write_row, lambda grad, stages, value, row: (grad, grad[0 if bug else row], None))  # <-

    def integrate(x):
        stages = x.new_empty(3, 4)
        for row in range(3):
            stages = assign(stages, (x + row).sin(), row)
        return stages * 2

    return integrate, (leaf(4),)
