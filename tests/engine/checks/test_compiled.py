"""torch.compile against eager mode."""

import pytest
import torch
from torch import Tensor, nn

from gradcheck_cli import check
from gradcheck_cli._engine.hooks.compiling import NOTE
from tests.support.gallery import assert_clean, assert_found, examine, fault, leaf, marked_lines, statuses


def registered(name, compiler):
    if name not in torch.compiler.list_backends(()):
        torch._dynamo.register_backend(compiler, name)
    return name


def backend(name, rewrite):
    """A compiler that edits each node of the graph, and then runs it."""

    def compiler(graph, inputs):
        for node in graph.graph.nodes:
            rewrite(node)
        graph.recompile()
        return graph.forward

    return registered(name, compiler)


def swapping(old, new):
    def rewrite(node):
        node.target = new if node.target is old else node.target

    return backend(f"{old.__name__}_to_{new.__name__}", rewrite)


def stage(result):
    return result.findings[0].evidence["parts in"].partition(" (")[0]


@fault("compile-divergence", compile="aot_eager")
def test_another_branch_while_compiling(bug):
    def fn(x):
        y = x.sin()
        if bug and torch.compiler.is_compiling():
            y = y * 1.01  # <-
        return y.exp().sum(0)

    return fn, (leaf(3, 4),)


@fault("compile-divergence", compile="aot_eager")
def test_a_backward_reads_what_is_set_after_forward(bug):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, box):
            ctx.box = box
            return x * 3

        @staticmethod
        def backward(ctx, g):
            return g * (ctx.box.factor if bug else 3), None  # <-

    class Box:
        factor = 1

    def fn(x):
        box = Box()
        y = Scale.apply(x, box)
        box.factor = 3
        return y.tanh()

    return fn, (leaf(4),)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch compiles it as it runs")
@fault("compile-divergence", compile="eager")
def test_a_hook_reads_what_is_set_after_forward(bug):
    def fn(x):
        y, factor = x * 1, [1.0 if bug else 2.0]
        y.register_hook(lambda g: g * factor[0] / 2)  # <-
        factor[0] = 2.0
        return y.sin()

    return fn, (leaf(4),)


def test_a_backward_that_cannot_be_traced():
    def build():
        @torch.library.custom_op("compiled::square", mutates_args=())
        def square(x: Tensor) -> Tensor:
            return x * x

        def backward(ctx, g):
            return g * torch.from_numpy(2 * ctx.saved_tensors[0].detach().numpy())  # <-

        square.register_fake(torch.empty_like)
        square.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        return lambda x: square(x.sin()).exp(), (leaf(4),)

    result = examine(build, compile="aot_eager")
    assert_found(result, "compile-divergence", marked_lines(build))
    assert stage(result) == "tracing autograd"


def test_a_fault_of_the_backend_is_found_by_halving():
    def build():
        def fn(x):
            y, _ = (x * 2).sort()
            torch._dynamo.graph_break()
            y = (y + 1).exp()
            y = torch.tanh(y / 4)  # <-
            return (y * x).sum(0)

        return fn, (leaf(3, 4),)

    result = examine(build, compile=swapping(torch.tanh, torch.sin))
    assert_found(result, "compile-divergence", marked_lines(build))
    assert stage(result) == "generating code" and "torch's own" in result.findings[0].hint


def test_other_random_numbers_are_no_fault_and_another_mean_is():
    def build():
        return lambda x: x * torch.rand_like(x), (leaf(6, 6),)

    def redrawn(x):
        return 1 - torch.rand_like(x)[torch.randperm(len(x))]

    result = examine(build, compile=swapping(torch.rand_like, redrawn))
    assert_clean(result)
    assert any("other random numbers" in note for note in result.notes)
    assert examine(build, compile=swapping(torch.rand_like, torch.zeros_like)).verdict == "fail"


def test_dropout_statistics_and_graph_breaks_are_no_fault():
    def build():
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.4))
        return lambda x: net(x)[x[:, 0] > x[:, 0].median().item() - 1e3], (leaf(6, 4),)

    result = examine(build, compile="aot_eager")
    assert_clean(result)
    assert statuses(result)["compile"] == "pass" and not any("random" in note for note in result.notes)


def test_a_backend_may_skip_the_rounding_between_fused_ops():
    def fused(graph, inputs):
        return lambda *args: [result.bfloat16() for result in graph(*(arg.float() for arg in args))]

    def build():
        return lambda x: (x + 64) - 64, (leaf(8, dtype=torch.bfloat16),)

    assert statuses(examine(build, compile=registered("fused", fused)))["compile"] == "pass"


def test_no_graph_is_not_a_pass():
    result = examine(lambda: (torch.compiler.disable(lambda x: x.sin()), (leaf(3),)), compile="aot_eager")
    assert statuses(result)["compile"] == "skipped" and any("no graph" in note for note in result.notes)


def test_a_backend_that_compiles_nothing_is_not_the_cases_fault():
    def broken(node):
        raise OSError("no toolchain")

    result = examine(lambda: (torch.exp, (leaf(3),)), compile=backend("broken", broken))
    assert result.verdict == "inconclusive" and "no toolchain" in result.reason and not result.findings


def test_code_that_was_compiled_earlier_gets_the_note_and_then_the_chosen_backend():
    compiled = torch.compile(lambda x: torch.tanh(x), backend="eager")
    assert NOTE in check(compiled, (leaf(3),)).notes
    assert NOTE not in check(torch.compiler.disable(lambda x: x.sin()), (leaf(3),)).notes
    result = check(compiled, (leaf(3),), compile=swapping(torch.tanh, torch.sin))
    assert NOTE not in result.notes and result.verdict == "fail"


@pytest.mark.parametrize(("name", "message"), [("inducter", "did you mean inductor"), ("", "expected the name")])
def test_an_unknown_backend_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        check(torch.sin, (leaf(3),), compile=name)
