"""Lines of styled text within a width. Everything passes through `escaping`, and nothing is read as markup."""

import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.style import Style

from . import escaping

Span = tuple[str, str]  # text, and a style in rich's words

WIDTH = 80
LONGEST_TEXT = 4000  # characters; an exception can carry a whole data set in its message
WORD = re.compile(r" *(?:--[a-z-]+ )?[^ ]+")  # a flag stays with its value, so that the two can be copied


class Page:
    def __init__(self, width: int = WIDTH) -> None:
        self.width = width
        self._lines: list[Sequence[Span]] = []

    def line(self, *spans: Span) -> None:
        """Add one line, which is never wrapped."""
        self._lines.append([(escaping.one_line(text), style) for text, style in spans])

    def blank(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append([])

    def prose(self, text: str, indent: int = 0, *, lead: Span = ("", ""), style: str = "", hang: int = -1) -> None:
        """Add wrapped text after a lead. Later lines hang under the text, or by `hang` columns."""
        used = cell_len(escaping.one_line(lead[0]))
        hang = used if hang < 0 else hang
        rows = _wrap(escaping.printable(text), self.width - indent - used, self.width - indent - hang)
        self.line((" " * indent, ""), lead, (next(rows), style))
        for row in rows:
            self.line((" " * (indent + hang), ""), (row, style))

    def verbatim(self, text: str, gutter: str, *, continued: str | None = None, style: str = "") -> None:
        """Add one line of source or output, folded if need be."""
        text = escaping.one_line(text).rstrip()
        room = self.width - len(gutter)
        lead = len(text) - len(text.lstrip())
        hang = min(lead + 4, room // 2)
        for number, row in enumerate(_wrap(text, room, room - hang)):
            margin = (gutter if continued is None else continued) + " " * hang if number else gutter
            self.line((margin, "blue"), (row, style))

    def table(
        self, rows: Sequence[Sequence[str]], indent: int, *, headings: Sequence[int] = (0,), alarm: str | None = None
    ) -> None:
        """Add columns. The second holds names, and is shortened when the table is too wide.

        A row that begins with `alarm` stands out.
        """
        cells = [[escaping.one_line(cell) for cell in row] for row in rows]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        excess = indent + sum(widths) + 2 * (len(widths) - 1) - self.width
        widths[1] = max(widths[1] - max(excess, 0), min(widths[1], 12))
        for number, row in enumerate(cells):
            row[1] = _shorten(row[1], widths[1])
            style = "dim" if number in headings else "yellow" if row[0] == alarm else ""
            text = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
            if cell_len(text.rstrip()) + indent > self.width:
                self.prose("  ".join(row), indent, hang=4, style=style)
            else:
                self.line((" " * indent, ""), (text, style))

    def render(self, *, colour: bool = False) -> str:
        return "".join(_render(spans, colour) + "\n" for spans in self._lines)


def _render(spans: Sequence[Span], colour: bool) -> str:
    plain = "".join(text for text, _ in spans).rstrip()
    safe = escaping.for_log(plain)
    if not colour or safe != plain:
        return safe
    return "".join(Style.parse(style).render(text) if style else text for text, style in spans).rstrip()


def _shorten(text: str, width: int) -> str:
    """Cut a name to `width` from the front. Its end and the number of its block tell one layer from the next."""
    if cell_len(text) <= width:
        return text
    block = re.search(r"\.\d+\.", text[: max(len(text) - width + 3, 0) + 3])
    front, text = (f"..{block[0]}..", text[block.end() :]) if block else ("...", text)
    while cell_len(text) > width - len(front):
        text = text[1:]
    return front + text


def _wrap(text: str, first: int, rest: int) -> Iterator[str]:
    """Break text into rows at spaces, counting terminal cells. Only a word longer than a line is split."""
    room, rest = max(first, 1), max(rest, 8)
    if len(text) > LONGEST_TEXT:
        text = f"{text[:LONGEST_TEXT]} [{len(text) - LONGEST_TEXT:,} more characters]"
    for paragraph in text.split("\n"):
        row = ""
        for word in WORD.findall(paragraph):
            if cell_len(row + word) > room and (row or cell_len(word.lstrip(" ")) <= rest != room):
                yield row
                row, word, room = "", word.lstrip(" "), rest
            row += word
            while cell_len(row) > room:
                head = chop_cells(row, max(room, 2))[0]
                yield head
                row, room = row[len(head) :], rest
        yield row
        room = rest
