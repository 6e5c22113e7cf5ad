"""Writing a fault and its mended twin as one function, and running either through the engine."""

import ast
import inspect
import os
import re
import textwrap

import pytest
import torch

from gradcheck_cli import _engine
from gradcheck_cli._model.records import conclude
from gradcheck_cli._model.settings import Monitor, Settings

MARK, SECOND_MARK = "# <-", "# <="


def examine(build, **settings):
    settings.setdefault("device", os.environ.get("TEST_DEVICE", "cpu"))
    outcome = _engine.examine(build, "case", Settings(**settings), Monitor())
    return conclude(outcome, id="case", file="", name="case", seconds=0.0, strict=False)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def op(forward, backward, name="Op"):
    """A Function from `forward(*args)` and `backward(upstream, *args)`."""

    def save_and_run(ctx, *args):
        ctx.args = [None if torch.is_tensor(arg) else arg for arg in args]
        ctx.save_for_backward(*(arg if torch.is_tensor(arg) else None for arg in args))
        return forward(*args)

    def load_and_run(ctx, upstream):
        saved = zip(ctx.saved_tensors, ctx.args, strict=True)
        return backward(upstream, *(plain if tensor is None else tensor for tensor, plain in saved))

    # So that findings point at the two functions, while the Function keeps a signature that takes ctx.
    save_and_run.__signature__ = inspect.signature(save_and_run)
    save_and_run.__wrapped__, load_and_run.__wrapped__ = forward, backward
    methods = {"forward": staticmethod(save_and_run), "backward": staticmethod(load_and_run)}
    return type(name, (torch.autograd.Function,), methods).apply


def write_row(stages, value, row):
    """A forward that fills one row of a buffer unseen by autograd, as ODE solvers do."""
    stages.data[row] = value
    return stages


def only(dtype, fn):
    """`fn` as a kernel that exists for one dtype."""

    def kernel(*args):
        if any(
            torch.is_tensor(arg) and (arg.is_floating_point() or arg.is_complex()) and arg.dtype != dtype
            for arg in args
        ):
            raise TypeError("unsupported")
        return fn(*args)

    return kernel


def opaque(fn):
    """`fn` as a compiled kernel: the trace sees its operands leave the graph, and autograd cannot follow them."""

    def kernel(*args):
        return fn(*(torch.from_dlpack(arg.detach()) if torch.is_tensor(arg) else arg for arg in args))

    return kernel


def summary(result):
    return result.verdict, result.reason, [(f.code, f.cause, f.message, dict(f.evidence)) for f in result.findings]


def assert_clean(result):
    assert (result.verdict, result.findings) == ("pass", ()), summary(result)


def marked_lines(fn, mark=MARK):
    """The lines of the statements that end in the mark."""
    lines, first = inspect.getsourcelines(fn)
    statements = [node for node in ast.walk(ast.parse(textwrap.dedent("".join(lines)))) if isinstance(node, ast.stmt)]
    spans = [range(node.lineno, (node.lineno if hasattr(node, "body") else node.end_lineno) + 1) for node in statements]
    return {first - 1 + line for span in spans if mark in lines[span[-1] - 1] for line in span}


def line_of(fn):
    """The lines of a function, for one that is short enough to be its own mark."""
    lines, first = inspect.getsourcelines(fn)
    return range(first, first + len(lines))


def statuses(result):
    return {check.name: check.status for check in result.checks}


def assert_found(result, code, lines, *, cause=..., severity="error"):
    """`lines` holds the line to edit, which must be the first location. It is None for a finding with no line."""
    assert [(f.code, f.severity) for f in result.findings] == [(code, severity)], summary(result)
    (finding,) = result.findings
    assert cause in (..., finding.cause), summary(result)
    assert lines is None or finding.locations[0].line in lines, finding.locations
    assert len(re.findall(r"\. [A-Z]", finding.hint)) < 3, f"more than three sentences: {finding.hint}"


def fault(code, *, cause=..., severity="error", **settings):
    """Make a test of `build(bug)`: with the bug it draws `code` at a marked line, and without it nothing."""

    def decorate(build):
        @pytest.mark.parametrize("bug", [True, False], ids=["faulty", "mended"])
        def test(bug, seed):
            result = examine(lambda: build(bug), seed=seed, **settings)
            if bug:
                assert_found(result, code, marked_lines(build), cause=cause, severity=severity)
                if second := marked_lines(build, SECOND_MARK):
                    assert result.findings[0].locations[1].line in second, result.findings[0].locations
            else:
                assert_clean(result)

        return test

    return decorate


def sound(build):
    """Make a test of `build()`: it passes with no finding."""

    def test(seed):
        assert_clean(examine(build, seed=seed))

    return test
