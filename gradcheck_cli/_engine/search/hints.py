"""What the source of a case suggests trying: its strings, its block sizes, and its names for axes."""

import ast
import contextlib
import linecache
import math
from collections.abc import Iterator

from ..._model.frames import is_machinery
from ..sources.case.examiner import Examined
from ..util import source

MAX_FILES = 8
BLOCKS = range(8, 4097)
MAX_BLOCKS = 4


class Hints:
    def __init__(self, first: Examined) -> None:
        own = source.returns_at(first.case.fn)
        sites = [
            own,
            *(op.site for op in first.run.trace.ops),
            *(source.returns_at(c.backward) for c in first.run.calls),
        ]
        sites += [launch.site for launch in first.run.kernel_log.launches.values()]
        self._lines = {(site.file, site.line) for site in sites if site}
        self._strings: list[tuple[str, list[str]]] = []
        self._axes: dict[tuple[str, int], list[str]] = {}
        self._numbers: list[int] = []
        shapes = [launch.block for launch in first.run.kernel_log.launches.values() if launch.block]
        self._launched = {size for shape in shapes for size in (*shape, math.prod(shape)) if size in BLOCKS}
        for file in [*dict.fromkeys(site.file for site in sites if site and not is_machinery(site.file))][:MAX_FILES]:
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                self._read(file, ast.parse("".join(linecache.getlines(file))))

    def strings(self, name: str, value: str) -> list[str]:
        """Return the strings that the source compares a variable with, if it has this name or may have this value."""
        names = {name.rpartition(".")[2], *(name for name, strings in self._strings if value in strings)} - {""}
        found = (strings for name, strings in self._strings if name in names or value in strings)
        return [*dict.fromkeys(string for strings in found for string in strings)]

    def axis(self, tensor: str, rank: int, axis: int) -> str | None:
        """Return the source's name for an axis of a tensor, as in `batch, length = x.shape`."""
        names = self._axes.get((tensor, rank))
        return names[axis] if names and names[axis].strip("_") else None

    @property
    def blocks(self) -> list[int]:
        """Return the sizes of CUDA's blocks, and then the ints in the source that may be such, powers of two first."""
        guessed = sorted(set(self._numbers) - self._launched, key=lambda number: (number.bit_count() > 1, -number))
        return [*sorted(self._launched, reverse=True), *guessed][:MAX_BLOCKS]

    def _read(self, file: str, module: ast.Module) -> None:
        for node in ast.walk(module):
            self._strings += _compared(node)
        for statement in module.body:
            span = range(statement.lineno, (statement.end_lineno or 0) + 1)
            ran = any(other == file and line in span for other, line in self._lines)
            if ran or isinstance(statement, ast.Assign | ast.AnnAssign):
                for node in ast.walk(statement):
                    self._note(node)

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Constant(int() as number) if number in BLOCKS:
                self._numbers.append(number)
            case ast.Assign(
                [ast.Tuple(names)],
                ast.Attribute(ast.Name(tensor), "shape") | ast.Call(ast.Attribute(ast.Name(tensor), "size"), []),
            ) if all(isinstance(name, ast.Name) for name in names):
                self._axes.setdefault((tensor, len(names)), list(map(ast.unparse, names)))


def _compared(node: ast.AST) -> Iterator[tuple[str, list[str]]]:
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        yield "".join(map(_name, sides)), [string for side in sides for string in _constants(side)]
    elif isinstance(node, ast.Match):
        patterns = (part for case in node.cases for part in ast.walk(case.pattern) if isinstance(part, ast.MatchValue))
        yield _name(node.subject), [string for pattern in patterns for string in _constants(pattern.value)]
    elif isinstance(node, ast.Dict):
        yield "", [string for key in node.keys if key for string in _constants(key)]


def _name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _constants(node: ast.expr) -> list[str]:
    items = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)]
