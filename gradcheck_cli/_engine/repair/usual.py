"""The usual edits for faults that are not in the arithmetic, such as a write in place or a missing `contiguous`."""

import ast
from collections.abc import Callable, Collection, Iterator, Sequence

from torch import Tensor

from ..call.repeatable import RepeatableCall
from ..util.source import Site
from .files import CLOSE, OPEN, Edit, SourceFile
from .functions import functions_of
from .search import Candidate
from .statements import Statement, method_of, statements_of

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


USUAL_EDITS: dict[str, Callable[[Statement], Iterator[Edit]]] = {  # by the code of the finding
    "inplace-modified": _out_of_place,
    "mutates-input": _on_a_copy,
    "mutates-upstream": _on_a_copy,
    "layout-dependent": _for_any_layout,
    "data-race": _atomic,
    "index-rank": _keeping_an_axis,
}


def usual_candidates(
    code: str, sites: Collection[Site], subject: RepeatableCall, upstream: Sequence[Tensor]
) -> list[Candidate]:
    """Return the usual edits in the functions that a finding shows, those of its own lines first and in their order."""
    ranked = []
    for function in functions_of(subject, upstream):
        lines = range(function.node.lineno, (function.node.end_lineno or 0) + 1)
        own = {site.line: rank for rank, site in enumerate(sites) if site.file == function.file.path}
        if not any(line in lines for line in own):
            continue
        for statement in statements_of(function):
            rank = min((own[line] for line in statement.lines if line in own), default=len(sites))
            ranked += [(rank, Candidate(statement, edit, True)) for edit in USUAL_EDITS[code](statement)]
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]
