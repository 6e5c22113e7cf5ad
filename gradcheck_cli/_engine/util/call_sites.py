"""What the source of a call says about the layout of its arguments."""

import ast
import linecache
from collections.abc import Iterator

from .source import Site

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


def made_contiguous(site: Site | None, count: int) -> set[int]:
    """Return the places of the arguments that the caller passes through `.contiguous()`.

    The call is the one on that line with `count` positional arguments.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(site.file)) if site else "")
    except (SyntaxError, ValueError):
        return set()
    calls = [(call, scope) for call, scope in _calls(tree, tree) if site and _is_the_call(call, site.line, count)]
    applies = [(call, scope) for call, scope in calls if _is_method(call, "apply")]
    if len(chosen := applies or calls[-1:]) != 1:
        return set()
    call, scope = chosen[0]
    return {place for place, argument in enumerate(call.args) if _is_contiguous(argument, scope, call.lineno)}


def _calls(node: ast.AST, scope: ast.AST) -> Iterator[tuple[ast.Call, ast.AST]]:
    """Yield each call, outermost first, with the function that it is in."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call):
            yield child, scope
        yield from _calls(child, child if isinstance(child, _SCOPES) else scope)


def _is_the_call(call: ast.Call, line: int, count: int) -> bool:
    is_plain = len(call.args) == count and not any(isinstance(argument, ast.Starred) for argument in call.args)
    return is_plain and call.lineno <= line <= (call.end_lineno or call.lineno)


def _is_method(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == name


def _is_contiguous(value: ast.expr, scope: ast.AST, line: int) -> bool:
    """Tell whether an expression is a call of `.contiguous()`, or a variable that was last given one before `line`."""
    if not isinstance(value, ast.Name):
        return _is_method(value, "contiguous")
    is_contiguous = False
    for statement in _statements_before(scope, line):
        if any(_stores(node, value.id) for node in ast.walk(statement)):
            is_contiguous = _assigns_contiguous(statement, value.id)
    return is_contiguous


def _statements_before(block: ast.AST, line: int) -> Iterator[ast.stmt]:
    """Yield the statements that are sure to have run, as wholes, when `line` is reached."""
    for _, body in ast.iter_fields(block):
        statements = [one for one in body if isinstance(one, ast.stmt)] if isinstance(body, list) else []
        if not statements or not statements[0].lineno <= line <= (statements[-1].end_lineno or 0):
            continue
        for statement in statements:
            if (statement.end_lineno or 0) < line:
                yield statement
            elif statement.lineno <= line:
                yield from _statements_before(statement, line)


def _stores(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)


def _assigns_contiguous(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.If):  # as in `if not x.is_contiguous(): x = x.contiguous()`
        is_guard = isinstance(statement.test, ast.UnaryOp) and _is_method(statement.test.operand, "is_contiguous")
        return is_guard and _assigns_contiguous(statement.body[-1], name)
    if not isinstance(statement, ast.Assign):
        return False
    target, value = statement.targets[0], statement.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        pairs = zip(target.elts, value.elts, strict=False)
        return any(_stores(own, name) and _is_method(given, "contiguous") for own, given in pairs)
    if isinstance(target, ast.Tuple) and isinstance(value, ast.GeneratorExp | ast.ListComp):
        return _is_method(value.elt, "contiguous")
    return _stores(target, name) and _is_method(value, "contiguous")
