"""Pieces of the plots. Their styles are attributes, so that they look the same in a notebook."""

import math
from collections.abc import Collection, Sequence

from .escaping import html_text

ALARM = "#e5484d"
LETTER, MAX_NAME = 6.7, 34  # pixels, and letters
_STYLE = 'role="img" font-family="ui-monospace,monospace" font-size="11" fill="currentColor" style="max-width:100%"'


def picture(label: str, width: float, height: float, parts: Sequence[str]) -> str:
    size = f'width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f'<svg aria-label="{label}" {size} {_STYLE}>{"".join(parts)}</svg>'


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "currentColor") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{html_text(words)}</text>'


def with_tip(shapes: str, tip: str) -> str:
    return f"<g><title>{html_text(tip)}</title>{shapes}</g>"


def _short(name: str) -> str:
    return name if len(name) <= MAX_NAME else "..." + name[3 - MAX_NAME :]


def room_for(names: Sequence[str]) -> float:
    return LETTER * max(map(len, map(_short, names)), default=0) + 14


def row_names(names: Sequence[str], marked: Collection[str], right: float, top: int, row: int) -> list[str]:
    """Label as many rows as there is room for, and put a bar beside each that is marked."""
    parts = []
    for number, name in enumerate(names):
        y, colour = top + number * row, ALARM if name in marked else "currentColor"
        if number % math.ceil(12 / row) == 0:
            parts.append(text(right - 10, y + row / 2 + 4, _short(name), "end", colour))
        if name in marked:
            parts.append(f'<rect x="{right - 7:.0f}" y="{y}" width="4" height="{row}" fill="{ALARM}"/>')
    return parts
