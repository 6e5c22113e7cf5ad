"""Writing to stdout and stderr: colour and progress on a terminal, plain text anywhere else."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from ..._report import escaping
from ..._report.page import WIDTH, Page

NARROWEST, WIDEST = 40, 120


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def has_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return _is_terminal(stream) or os.environ.get("FORCE_COLOR", "") not in ("", "0")


def width(stream: TextIO) -> int:
    columns = os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0
    return max(NARROWEST, min(columns or WIDTH, WIDEST))


def emit(stream: TextIO, text: str, encoding: str | None = None) -> None:
    """Write text to a stream. A reader that has gone, such as `head`, is no error and keeps the verdict."""
    try:
        stream.flush()
        stream.buffer.write(text.encode(encoding or stream.encoding, errors="backslashreplace"))
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError) and stream is sys.stdout:
            raise


def show(page: Page, stream: TextIO) -> None:
    emit(stream, page.render(colour=has_colour(stream)))


def print_error(message: str) -> None:
    """Print an error on stderr. Its first line is not wrapped, so that it can be copied and searched for."""
    page = Page(width(sys.stderr))
    first, *rest = message.split("\n")
    page.line(("error: ", "bold red"), (first, ""))
    for line in rest:
        page.prose(line)
    show(page, sys.stderr)


@contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """Show a progress bar on a terminal. Yields a function of the cases done, those known, and what is running."""
    if not _is_terminal(sys.stderr):
        yield lambda done, total, current: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
    from rich.table import Column

    running = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.elapsed:.0f}s"), running)
    console = Console(stderr=True, no_color=not has_colour(sys.stderr))
    with Progress(*columns, console=console, transient=True, expand=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=None)

        def update(done: int, total: int, current: str) -> None:
            bar.update(task, completed=done, total=total or None, description=escaping.one_line(current), refresh=True)

        yield update
