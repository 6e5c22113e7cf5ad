"""A kernel's source as a Python function that keeps its lines, and whose every step calls a helper."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

from ....util.source import Site

_PREFIX = "<triton>"  # no name in the source can begin so


def defined_at(kernel: Any) -> Site:
    """Return the line of a kernel's `def`, from which Triton counts."""
    skipped = next(i for i, line in enumerate(kernel.raw_src) if line.lstrip().startswith("def "))
    return Site(kernel.fn.__code__.co_filename, kernel.starting_line_number + skipped, kernel.fn.__name__)


def _call(helper: str, at: ast.AST, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(_PREFIX + helper, ast.Load()), list(args), []), at)


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


class _Rewriter(ast.NodeTransformer):
    def __init__(self, helpers: Mapping[str, Any], local_names: set[str]) -> None:
        self._helpers, self._local_names = helpers, local_names
        self._declared: dict[str, ast.expr] = {}  # annotations that wait for their assignment

    def _operator(self, node: ast.expr, operator: ast.AST, *operands: ast.expr) -> Any:
        if (name := type(operator).__name__) not in self._helpers:
            return self.generic_visit(node)
        return _call(name, node, *map(self.visit, operands))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self._operator(node, node.op, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self._operator(node, node.op, node.operand)

    def visit_Compare(self, node: ast.Compare) -> Any:
        return self._operator(node, node.ops[0], node.left, *node.comparators)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operands = (ast.Lambda(_parameters(), self.visit(value)) for value in node.values)
        return _call("logical", node, ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return node if node.id in self._local_names or isinstance(node.ctx, ast.Store) else _call("plain", node, node)

    def visit_List(self, node: ast.List) -> ast.expr:
        return ast.copy_location(ast.Tuple([*map(self.visit, node.elts)], node.ctx), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        self.generic_visit(node)
        return _call("plain", node, node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if isinstance(node.ctx, ast.Store):
            return node
        return _call("attribute", node, self.visit(node.value), ast.Constant(node.attr))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if isinstance(node.ctx, ast.Store):
            return node
        return _call("item", node, self.visit(node.value), self.visit(node.slice))

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        bounds = (self.visit(bound or ast.Constant(None)) for bound in (node.lower, node.upper, node.step))
        return _call("slice", node, *bounds)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = _call("callee", node, node.func)
        return node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("goes_on" if isinstance(node, ast.While) else "truth", node.test, node.test)
        return node

    visit_IfExp = visit_While = visit_If

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self.visit(node.msg or ast.Constant(""))
        return ast.copy_location(ast.Expr(_call("asserted", node, self.visit(node.test), message)), node)

    def _annotation_of(self, target: ast.expr) -> ast.expr:
        if isinstance(target, ast.Tuple):
            return ast.Tuple([*map(self._annotation_of, target.elts)], ast.Load())
        return self._declared.pop(ast.unparse(target), ast.Constant(None))

    def _assignment(self, node: ast.stmt, target: ast.expr, value: ast.expr, annotation: ast.expr | None) -> ast.stmt:
        assigned = _call("assigned", node, self.visit(value), annotation or self._annotation_of(target))
        return ast.copy_location(ast.Assign([target], assigned), node)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        return self._assignment(node, node.targets[0], node.value, None)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        old = ast.parse(ast.unparse(node.target), mode="eval").body
        for inner in ast.walk(old):
            ast.copy_location(inner, node)
        return self._assignment(node, node.target, ast.copy_location(ast.BinOp(old, node.op, node.value), node), None)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value is not None:
            return self._assignment(node, node.target, node.value, node.annotation)
        self._declared[ast.unparse(node.target)] = node.annotation
        return ast.copy_location(ast.Pass(), node)


def rewritten(kernel: Any, helpers: Mapping[str, Any]) -> Callable[..., Any]:
    """Compile a kernel's source to a Python function whose steps call `helpers`.

    It reads the kernel's own globals, and adds nothing to them.
    """
    original, site = kernel.fn, defined_at(kernel)
    code, definition = original.__code__, ast.increment_lineno(ast.parse(kernel.src), site.line - 1).body[0]
    assert isinstance(definition, ast.FunctionDef)
    rewriter = _Rewriter(helpers, {*code.co_varnames, *code.co_cellvars})
    definition.body = [rewriter.visit(statement) for statement in definition.body]
    definition.args.defaults, definition.returns = [], None
    for parameter in ast.walk(definition.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    cells = zip(code.co_freevars, original.__closure__ or (), strict=True)
    enclosed = {name: cell.cell_contents for name, cell in cells} | {_PREFIX + k: v for k, v in helpers.items()}
    # Under another name, since a wrapper such as `def exp(x): return exp(x)` may mean a global by its own.
    name, definition.name = definition.name, _PREFIX
    module: Any = ast.parse("def enclosing(): pass")
    module.body[0].args = _parameters(*enclosed)
    module.body[0].body = [definition, ast.Return(ast.Name(_PREFIX, ast.Load()))]
    scope: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(module), site.file, "exec", dont_inherit=True), original.__globals__, scope)
    function: Callable[..., Any] = scope["enclosing"](*enclosed.values())
    function.__code__ = function.__code__.replace(co_name=name)
    function.__defaults__ = helpers["plain"](original.__defaults__)
    return function
