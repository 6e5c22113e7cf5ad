"""The usual edits for faults that are not in the arithmetic, such as a write in place or a missing `contiguous`."""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from ..._model.records import Finding
from ..call.repeatable import RepeatableCall
from ..util.source import Site
from .attempts import Candidate
from .files import CLOSE, OPEN, Edit, SourceFile
from .functions import functions_of
from .statements import Statement, base_of, method_of, statements_of

MAX_MODELS = 2  # variables whose dtype or device is tried. The arguments come first
_CONSTRUCTORS = {"zeros", "ones", "empty", "full", "eye", "arange", "linspace", "tensor", "rand", "randn"}
_SYMBOLS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}


def _calls(statement: Statement) -> Iterator[ast.Call]:
    return (node for value in statement.values for node in ast.walk(value) if isinstance(node, ast.Call))


def _renamed(file: SourceFile, call: ast.Call, name: str) -> Edit:
    end = file.span(call.func)[1]
    return Edit(end - len(method_of(call)), end, name)


def _out_of_place(statement: Statement) -> Iterator[Edit]:
    file, node = statement.function.file, statement.node
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) and type(node.op) in _SYMBOLS:
        name, value = node.target.id, OPEN + file.segment(node.value) + CLOSE
        yield Edit(*file.span(node), f"{name} = {name} {_SYMBOLS[type(node.op)]} {value}")
    for call in _calls(statement):
        yield from (Edit(*file.span(word.value), "False") for word in call.keywords if word.arg == "inplace")
        if not (method := method_of(call)).endswith("_"):
            continue
        edit = _renamed(file, call, method[:-1])
        if not isinstance(node, ast.Expr):
            yield edit
        elif call is node.value and isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Name):
            start, end = file.span(node)
            yield Edit(start, end, f"{call.func.value.id} = {edit.applied_to(file.text[start:end], start)}")


def _with_method(statement: Statement, method: str) -> Iterator[Edit]:
    """Call a method on one use of a tensor."""
    file, variables = statement.function.file, statement.variables()
    for node in ast.walk(statement.values[0]):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and variables.get(node.id) == "array":
            yield Edit(*file.span(node), f"{node.id}.{method}()")


def _on_a_copy(statement: Statement) -> Iterator[Edit]:
    yield from _out_of_place(statement)
    if isinstance(node := statement.node, ast.Assign) and not statement.function.is_kernel:
        file = statement.function.file
        yield Edit(*file.span(node.value), f"{OPEN}{file.segment(node.value)}{CLOSE}.clone()")


def _for_any_layout(statement: Statement) -> Iterator[Edit]:
    file = statement.function.file
    yield from (_renamed(file, call, "reshape") for call in _calls(statement) if method_of(call) == "view")
    if not statement.function.is_kernel:
        yield from _with_method(statement, "contiguous")


def _atomic(statement: Statement) -> Iterator[Edit]:
    stores = (call for call in _calls(statement) if method_of(call) == "store")
    return (_renamed(statement.function.file, call, "atomic_add") for call in stores)


def _keeping_an_axis(statement: Statement) -> Iterator[Edit]:
    for call in _calls(statement):
        if method_of(call) == "squeeze" and not call.args and not call.keywords:
            end = statement.function.file.span(call)[1] - 1
            yield from (Edit(end, end, axis) for axis in ("1", "-1", "0"))
        elif method_of(call) == "nonzero" and not call.keywords:
            end = statement.function.file.span(call)[1]
            yield Edit(end, end, ".squeeze(1)")


def _like_a_variable(keyword: str, statement: Statement) -> Iterator[Edit]:
    """Give a new tensor the dtype or the device of one that is there."""
    file = statement.function.file
    arrays = [name for name, kind in statement.variables().items() if kind == "array"]
    for call in (call for call in _calls(statement) if method_of(call) in _CONSTRUCTORS):
        given = next((word.value for word in call.keywords if word.arg == keyword), None)
        for value in (f"{name}.{keyword}" for name in arrays[:MAX_MODELS]):
            yield Edit(*file.span(given), value) if given else file.with_argument(call, f"{keyword}={value}")


def _ignoring(label: object, statement: Statement) -> Iterator[Edit]:
    losses = (call for call in _calls(statement) if method_of(call) in ("cross_entropy", "nll_loss"))
    return (statement.function.file.with_argument(call, f"ignore_index={label}") for call in losses)


def _off_zero(statement: Statement) -> Iterator[Edit]:
    """Keep a divisor, or the operand of a root or a logarithm, away from zero."""
    file = statement.function.file
    for node in ast.walk(statement.values[0]):
        operand, bounds = None, ["1e-12"]
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            operand, bounds = node.right, ["1", *bounds] if method_of(node.right) == "sum" else bounds
        elif isinstance(node, ast.Call) and method_of(node) in ("sqrt", "rsqrt", "log"):
            operand = node.args[0] if node.args else base_of(node)
        if operand is not None:
            text = OPEN + file.segment(operand) + CLOSE
            yield from (Edit(*file.span(operand), f"{text}.clamp(min={bound})") for bound in bounds)


EditsOf = Callable[[Statement], Iterator[Edit]]
_BY_CODE: dict[str, EditsOf] = {
    "inplace-modified": _out_of_place,
    "mutates-input": _on_a_copy,
    "mutates-upstream": _on_a_copy,
    "layout-dependent": _for_any_layout,
    "data-race": _atomic,
    "index-rank": _keeping_an_axis,
    "dtype-mismatch": functools.partial(_like_a_variable, "dtype"),
    "precision-loss": functools.partial(_like_a_variable, "dtype"),
    "device-mismatch": functools.partial(_like_a_variable, "device"),
}


def usual_edits(finding: Finding, *, has_reference: bool) -> EditsOf | None:
    """An edit that decides what the result should be is made only where a reference or a trial has confirmed that."""
    if finding.code == "index-range" and has_reference:
        return functools.partial(_ignoring, finding.evidence.get("value"))
    if finding.code == "non-finite" and (finding.verified or has_reference):
        return _off_zero
    return _BY_CODE.get(finding.code)


def usual_candidates(
    edits_of: EditsOf, sites: Sequence[Site], subject: RepeatableCall, upstream: Sequence[Tensor]
) -> list[Candidate]:
    """Return the edits in the functions that a finding shows, those of its own lines first and in their order."""
    functions = (function for function in functions_of(subject, upstream) if any(map(function.holds, sites)))
    statements = [statement for function in functions for statement in statements_of(function)]
    statements.sort(key=lambda one: next((rank for rank, site in enumerate(sites) if one.is_at(site)), len(sites)))
    return [Candidate(statement, edit, True) for statement in statements for edit in edits_of(statement)]
