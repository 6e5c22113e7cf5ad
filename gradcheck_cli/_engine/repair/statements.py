"""The statements of a function that may be edited: arithmetic on tensors and numbers, and nothing that acts outside."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from ..util.source import Site
from .functions import Editable, Kind

# The calls that are worth editing although their result is not used. So is any method whose name ends in "_".
_WRITING = {"save_for_backward", "store", "atomic_add", "at", "append"}
ARITHMETIC = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant, ast.BinOp, ast.UnaryOp)


@dataclass(frozen=True, eq=False)
class Statement:
    function: Editable
    node: ast.stmt | ast.expr  # the latter is the body of a lambda
    values: tuple[ast.expr, ...]  # the expressions in it that may change
    is_in_a_loop: bool

    @property
    def lines(self) -> range:
        return range(self.node.lineno, max(value.end_lineno or 0 for value in self.values) + 1)

    @property
    def site(self) -> Site:
        return Site(self.function.file.path, self.node.lineno, self.function.code.co_name)

    def is_at(self, site: Site) -> bool:
        return site.file == self.function.file.path and site.line in self.lines

    @property
    def saves(self) -> bool:
        """Whether it keeps something for backward."""
        if isinstance(self.node, ast.Expr):
            return method_of(self.node.value) == "save_for_backward"
        targets = self.node.targets if isinstance(self.node, ast.Assign) else []
        stored = (part for target in targets for part in ast.walk(target) if isinstance(part, ast.Attribute))
        return any(ast.unparse(part) in self.function.kinds for part in stored)

    @property
    def only_hands_on(self) -> bool:
        """Whether it saves or unpacks values. An edit there can make up for a wrong use of them further on."""
        return self.saves or (isinstance(self.node, ast.Assign) and isinstance(self.node.targets[0], ast.Tuple))

    def variables(self) -> dict[str, Kind]:
        """Return the tensors and numbers that have a value by the time that it runs."""
        first: dict[str, int] = {}
        for node in ast.walk(self.function.node):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                first[node.id] = min(node.lineno, first.get(node.id, node.lineno))
        parameters = {node.arg for node in ast.walk(self.function.node.args) if isinstance(node, ast.arg)}
        later = {name for name, line in first.items() if line >= self.node.lineno} - parameters
        return {name: kind for name, kind in self.function.kinds.items() if self.is_in_a_loop or name not in later}


def method_of(node: ast.AST) -> str:
    """Return the name of the method or library function that a node calls, if it calls one."""
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""


def base_of(node: ast.expr) -> ast.expr | None:
    """Return `x` for `x.T`, `x.sum(1)` or `x[0]`."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        return node.value
    return node.func.value if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def is_a_value(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) in (int, float)
    return isinstance(node, ARITHMETIC) and not isinstance(getattr(node, "ctx", None), ast.Store)


def expressions_in(node: ast.expr, parent: ast.expr | None = None) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    """Yield a node and those inside it, each with its parent. What is called, a string and a test are left out."""
    if isinstance(node, ast.JoinedStr):
        return
    yield node, parent
    children = [child.value if isinstance(child, ast.keyword) else child for child in ast.iter_child_nodes(node)]
    if isinstance(node, ast.Call):
        grid = [node.func.slice] if isinstance(node.func, ast.Subscript) else []  # of a kernel's launch
        children = [*([node.func.value] if isinstance(node.func, ast.Attribute) else grid), *children[1:]]
    if isinstance(node, ast.IfExp):
        children = [node.body, node.orelse]
    for child in children:
        if isinstance(child, ast.expr):
            yield from expressions_in(child, node)


def ends_without_return(function: Editable, last: ast.stmt) -> bool:
    has_return = any(isinstance(node, ast.Return) for node in ast.walk(function.node))
    return isinstance(function.node, ast.FunctionDef) and function.node.body[-1] is last and not has_return


def statements_of(function: Editable) -> Iterator[Statement]:
    if isinstance(function.node, ast.Lambda):
        yield Statement(function, function.node.body, (function.node.body,), is_in_a_loop=False)
    else:
        yield from _statements(function, function.node, is_in_a_loop=False)


def _statements(function: Editable, block: ast.AST, *, is_in_a_loop: bool) -> Iterator[Statement]:
    """The test of an `if` or a `while` is never edited: another path around a fault would pass every check."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.stmt):
            if values := _values(node, is_last=node is function.node.body[-1]):  # type: ignore[index]
                yield Statement(function, node, values, is_in_a_loop)
            yield from _statements(function, node, is_in_a_loop=is_in_a_loop or isinstance(node, ast.For | ast.While))


def _values(node: ast.stmt, *, is_last: bool) -> tuple[ast.expr, ...]:
    if isinstance(node, ast.Assign):
        return node.value, *node.targets
    if isinstance(node, ast.AugAssign):
        return node.value, node.target
    if isinstance(node, ast.AnnAssign | ast.Return):
        return (node.value,) if node.value else ()
    if isinstance(node, ast.For):
        return (node.iter,)
    if not isinstance(node, ast.Expr):
        return ()
    is_launch = isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Subscript)
    is_write = method_of(node.value) in _WRITING or method_of(node.value).endswith("_")
    lacks_its_return = is_last and isinstance(node.value, ast.BinOp | ast.Tuple | ast.Name)
    return (node.value,) if is_launch or is_write or lacks_its_return else ()
