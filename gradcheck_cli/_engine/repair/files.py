"""A source file as text and as a tree, and an edit of it that keeps the user's own spelling."""

import ast
import io
import itertools
import tokenize
from dataclasses import dataclass
from pathlib import Path

from ..._model.diffs import lines_of, unified

# Brackets that an edit adds to be safe. Those that change nothing are left out of the patch.
OPEN, CLOSE = "\x01", "\x02"

Function = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class Edit:
    """The file's text from `start` to `end` becomes `text`."""

    start: int
    end: int
    text: str

    def applied_to(self, text: str, offset: int = 0) -> str:
        """`offset` is where `text` begins in the file."""
        return text[: self.start - offset] + _with_brackets(self.text) + text[self.end - offset :]


def _with_brackets(text: str) -> str:
    return text.replace(OPEN, "(").replace(CLOSE, ")")


class SourceFile:
    def __init__(self, path: str) -> None:
        data = Path(path).read_bytes()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        self.path, self.text = path, data.decode(encoding)
        self.mark = "\ufeff" if encoding == "utf-8-sig" else ""  # the byte-order mark, which a diff has to repeat
        self.tree = ast.parse(self.text)
        self._lines = lines_of(self.text)
        self._starts = list(itertools.accumulate(map(len, self._lines), initial=0))

    def span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, column: int) -> int:
        """The tree counts columns in bytes of UTF-8."""
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())

    def segment(self, node: ast.expr | ast.stmt) -> str:
        return self.text[slice(*self.span(node))]

    def with_argument(self, call: ast.expr, argument: str) -> Edit:
        end = self.span(call)[1] - 1
        is_open = self.text[:end].rstrip().endswith(("(", ","))
        return Edit(end, end, argument if is_open else f", {argument}")

    def line_of(self, edit: Edit) -> int:
        return len(lines_of(self.text[: edit.start] + "."))

    def end_of_line(self, line: int) -> tuple[int, str]:
        """Return where the text of a line ends, and the file's line end."""
        text = self._lines[line - 1].rstrip("\r\n")
        return self._starts[line - 1] + len(text), "\r\n" if self._lines[0].endswith("\r\n") else "\n"

    def function_at(self, name: str, line: int) -> Function | None:
        """Return the one function of that name whose decorators or `def` begin on the line."""
        found: list[Function] = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Lambda) and (name, line) == ("<lambda>", node.lineno):
                found.append(node)
            elif isinstance(node, ast.FunctionDef) and node.name == name:
                firsts = [node.lineno, *(decorator.lineno for decorator in node.decorator_list[:1])]
                found += [node] if line in firsts else []
        return found[0] if len(found) == 1 else None

    def tidied(self, edit: Edit) -> Edit:
        """Return the edit without the brackets that it does not need."""
        meaning = ast.dump(ast.parse(edit.applied_to(self.text)))
        text = edit.text
        while (close := text.find(CLOSE)) >= 0:
            opening = text.rindex(OPEN, 0, close)
            before, inner, after = text[:opening], text[opening + 1 : close], text[close + 1 :]
            is_needless = (
                _meaning_of(Edit(edit.start, edit.end, before + inner + after).applied_to(self.text)) == meaning
            )
            text = before + inner + after if is_needless else f"{before}({inner}){after}"
        return Edit(edit.start, edit.end, text)

    def diff(self, edit: Edit, name: str) -> str:
        """Return the edit as a unified diff of the file of that name."""
        old, new = (lines_of(self.mark + text) for text in (self.text, edit.applied_to(self.text)))
        return unified(old, new, name)


def _meaning_of(text: str) -> str | None:
    try:
        return ast.dump(ast.parse(text))
    except SyntaxError:
        return None
