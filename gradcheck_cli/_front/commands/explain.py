"""What `list` and `explain` print without running anything."""

import sys

from ..._model.codes import CODES
from ..._model.settings import UsageError
from ..._model.wording import nearest
from ..._report.page import Page
from ..request.targets import EXTENSIONS, OPS
from . import terminal


def list_bundled() -> None:
    page = Page(terminal.width(sys.stdout))
    _index(page, {**OPS, "all": "all five; they pass", **EXTENSIONS})
    page.blank()
    _index(page, {f"{op}-faults": f"the known ways to get {op} wrong; they fail" for op in OPS | EXTENSIONS})
    terminal.show(page, sys.stdout)


def explain(code: str | None) -> None:
    page = Page(terminal.width(sys.stdout))
    if code is None:
        _index(page, {name: entry.title for name, entry in CODES.items()})
        page.blank()
        page.prose("`gradcheck-cli explain CODE` says more, with a faulty and a mended example.")
    else:
        _code(page, code.strip().lower().replace("_", "-"))
    terminal.show(page, sys.stdout)


def _index(page: Page, entries: dict[str, str]) -> None:
    for name, text in entries.items():
        page.prose(text, lead=(f"{name:<20}", "bold"))


def _code(page: Page, code: str) -> None:
    if code not in CODES:
        raise UsageError(f"there is no code {code!r}{nearest(code, CODES) or '; `gradcheck-cli explain` lists them'}")
    entry = CODES[code]
    page.prose(entry.title, lead=(f"{code}: ", "bold red"), style="bold", hang=2)
    page.blank()
    page.prose(entry.explanation)
    words = entry.command or " ".join(entry.options)
    flags = f" (run with {words})" if words else ""
    for heading, source in ((f"Faulty{flags}:", entry.faulty), ("Mended:", entry.mended)):
        page.blank()
        page.prose(heading, style="bold")
        page.blank()
        for line in source.strip("\n").split("\n"):
            page.line((f"    {line}", ""))  # never folded, so that it can be pasted into a file
