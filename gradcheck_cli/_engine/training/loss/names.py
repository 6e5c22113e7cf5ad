"""What the user calls a term of the loss."""

import ast
import functools
import linecache
import sys
from types import FrameType

import executing

from ...._model.frames import is_machinery
from ...util.source import Site

MAX_LENGTH = 60


def operand_texts(count: int) -> list[str | None]:
    """Return the source of the tensors that the running op adds, for those that have one of their own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    node = executing.Source.executing(frame).node if frame else None
    operands: list[ast.expr | None] = []
    if isinstance(node, ast.BinOp):
        operands = [node.left, node.right]
    elif isinstance(node, ast.AugAssign):
        operands = [None, node.value]
    elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.List | ast.Tuple):
        operands = list(node.args[0].elts)
    if len(operands) != count:
        return [None] * count
    return [ast.unparse(operand)[:MAX_LENGTH] if operand else None for operand in operands]


def name_at(site: Site | None) -> str | None:
    """Return the variable that a line assigns to, or the function whose result it returns."""
    if site is None:
        return None
    return _names_in("".join(linecache.getlines(site.file))).get(site.line)


@functools.lru_cache(maxsize=8)
def _names_in(text: str) -> dict[int, str]:
    try:
        tree = ast.parse(text)
    except SyntaxError:  # the file has changed since it was run
        return {}
    names: dict[int, str] = {}
    for node in ast.walk(tree):  # inner statements come later
        if isinstance(node, ast.Assign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if not isinstance(target, ast.Tuple):
                names |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), ast.unparse(target)[:MAX_LENGTH])
        elif isinstance(node, ast.FunctionDef) and node.name not in ("forward", "__call__"):
            returns = (inner for inner in ast.walk(node) if isinstance(inner, ast.Return))
            names |= {inner.lineno: f"{node.name}()" for inner in returns}
    return names
