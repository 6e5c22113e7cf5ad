"""The report for people. A failure reads like a compiler's diagnostic."""

import math
import os
import textwrap
from collections.abc import Collection, Sequence

from rich.cells import cell_len

from .._model.records import Comparison, Finding, Location, Picture, Result
from . import escaping, flow, gaps, patches, relevance, values
from .page import WIDTH, Page
from .record import INCOMPLETE, Report

VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow", "skipped": "bold dim"}
SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "waived": "bold dim"}
STATUS_STYLES = {0: "bold green", 1: "bold red", 2: "bold red", 3: "bold yellow"}
SIGN_STYLES = {"|": "", "-": "red", "+": "green"}
ORDER = ("skipped", "pass", "inconclusive", "fail")  # what needs reading comes last, where the terminal leaves it
UNTROUBLED = ("skipped", "pass")

TABLE_ROWS = 12
OUTPUT_LINES = 20
MAP_ROWS = 16


def render(report: Report, *, width: int = WIDTH, colour: bool = False) -> str:
    page = Page(width)
    if report.environment:
        page.prose(values.environment(report.environment), style="dim")
    results = sorted(report.results, key=lambda result: (ORDER.index(result.verdict), _has_warning(result)))
    shared: list[str] = []
    if len(results) > 1 and not report.verbose:
        shared = relevance.shared_notes(results)
        _listing(page, [result for result in results if result.verdict in UNTROUBLED], shared)
        results = [result for result in results if result.verdict not in UNTROUBLED]
    for result in results:
        page.blank()
        _case(page, result, verbose=report.verbose, told=shared)
    for finding in report.findings:
        page.blank()
        _finding(page, finding, 0)
    page.blank()
    _summary(page, report)
    return page.render(colour=colour)


def render_result(result: Result) -> str:
    page = Page()
    _case(page, result, verbose=False)
    return page.render().rstrip("\n")


def _summary(page: Page, report: Report) -> None:
    troubled = [result for result in report.results if result.verdict not in UNTROUBLED]
    if len(report.results) > 1:
        for result in sorted(troubled, key=lambda result: ORDER.index(result.verdict)):
            codes = ", ".join(dict.fromkeys(finding.code for finding in result.findings if report.fails_on(finding)))
            page.prose(f"{escaping.one_line(result.id)}  {codes}", lead=_verdict(result), hang=5)
    if report.incomplete:
        page.prose(INCOMPLETE, style="bold yellow")
    if report.errors:
        page.prose(f"Not everything ran: {'; '.join(text.splitlines()[0] for text in report.errors)}", style="red")
    page.prose(report.summary, style=STATUS_STYLES[report.status])


def _verdict(result: Result) -> tuple[str, str]:
    return f"{result.verdict.upper()} ", VERDICT_STYLES[result.verdict]


def _has_warning(result: Result) -> bool:
    return any(finding.severity == "warning" for finding in result.findings)


def _listing(page: Page, results: Sequence[Result], shared: Sequence[str]) -> None:
    """Write one line for each case. Each note is written once, below them, and the lines refer to it by number."""
    numbers: dict[str, int] = {}
    page.blank()
    for result in results:
        if result.verdict == "skipped":
            page.line(_verdict(result), (result.id, ""), (f"  {result.reason or 'no reason given'}", "dim"))
            continue
        text, measured = values.closeness(result.checks)
        text += values.breadth(result.checks)
        if waived := dict.fromkeys(finding.code for finding in result.findings if finding.severity == "waived"):
            text += f"; waived[{', '.join(waived)}]"
        own = sorted({numbers.setdefault(note, len(numbers) + 1) for note in result.notes if note not in shared})
        marks = "".join(f" [{number}]" for number in own)
        page.line(_verdict(result), (result.id, ""), (f"  {text}", "dim" if measured else "yellow"), (marks, "cyan"))
        for finding in result.findings:
            if finding.severity != "waived":
                _finding(page, finding, 2)
                page.blank()
    page.blank()
    for note, number in numbers.items():
        page.prose(note, lead=(f"[{number}] ", "cyan"))
    for note in shared:
        page.prose(note, lead=("every checked case: ", "cyan"), hang=4)


def _case(page: Page, result: Result, *, verbose: bool, told: Collection[str] = ()) -> None:
    """Write one case in full, but for the notes in `told`, which the page already has."""
    title = f"{escaping.one_line(result.id)} ({values.seconds(result.seconds)})"
    page.prose(title, lead=_verdict(result), style="bold", hang=2)
    if result.verdict == "skipped":
        page.prose(result.reason or "no reason given", 2)
        return
    for finding in result.findings:
        _finding(page, finding, 2)
        page.blank()
    if result.verdict == "fail" and not verbose:
        result = relevance.trimmed(result)
    rows = values.checks(result.checks) + [("note", note) for note in result.notes if note not in told]
    for label, text in rows:
        page.prose(text, 2, lead=(f"{label:<8} ", "yellow" if label == "unsure" else "dim"))
    if result.tensors:
        _table(page, values.tensor_table(result.tensors), verbose)
    if result.comparisons:
        _comparisons(page, result.comparisons, verbose)
    if result.gaps and (verbose or result.verdict != "pass"):
        page.blank()
        gaps.draw(page, result.gaps, verbose=verbose)
    if result.flow:
        page.blank()
        flow.draw(page, result.flow, result.findings)
    if result.output.strip():
        _output(page, result.output, verbose)


def _comparisons(page: Page, comparisons: Sequence[Comparison], verbose: bool) -> None:
    """Write the table against the CPU. If it must be cut short, the largest differences come first."""
    if len(comparisons) > TABLE_ROWS and not verbose:
        comparisons = sorted(comparisons, key=lambda item: item.relative, reverse=True)
    _table(page, values.comparison_table(comparisons), verbose)


def _finding(page: Page, finding: Finding, indent: int) -> None:
    lead = (f"{finding.severity}[{finding.code}]: ", SEVERITY_STYLES[finding.severity])
    page.prose(finding.message, indent, lead=lead, style="bold", hang=2)
    for number, location in enumerate(finding.locations):
        _location(page, location, indent + 2, finding.diff if number == 0 else None)
    helps = bool(finding.hint) and finding.severity != "waived"
    if helps:
        label = "help (verified): " if finding.verified else "help: "
        page.prose(finding.hint, indent + 2, lead=(label, "bold cyan"), hang=len("help: "))
    pairs = values.evidence(finding.evidence) + ([("cause", finding.cause)] if finding.cause else [])
    if pairs and (finding.locations or helps):
        page.blank()
    column = min(max((cell_len(key) for key, _ in pairs), default=0), page.width // 3)
    for key, text in pairs:
        page.prose(text, indent + 2, lead=(f"{key:<{column}}  ", "dim"), hang=column + 2)
    if finding.picture and finding.severity != "waived":
        page.blank()
        _map(page, finding.picture, indent + 2)


def _location(page: Page, location: Location, indent: int, diff: str | None) -> None:
    """Write a place with its source, or with the lines that a patch changes there."""
    place = f"{_fitted(values.path(location.file), page.width - indent - 10)}:{location.line}"
    page.line((" " * indent + "--> ", "blue"), (place, ""))
    lines = textwrap.dedent(location.source.expandtabs(4)).split("\n") if location.source.strip() else []
    digits = max(len(str(location.line + len(lines))), 3)
    margin = " " * (indent + digits) + " | "
    rows = patches.changed_rows(diff) if diff else [("|", *row) for row in enumerate(lines, location.line)]
    for sign, number, line in rows:
        page.verbatim(line, f"{number:>{indent + digits}} {sign} ", continued=margin, style=SIGN_STYLES[sign])
    if location.role:
        page.prose(location.role, indent + digits + 1, lead=("^ ", "blue"), style="blue")


def _fitted(path: str, room: int) -> str:
    """Shorten an absolute path to `room` by dropping its first folders. A relative one stays whole, to be opened."""
    if not os.path.isabs(path) or cell_len(path) <= room:
        return path
    parts = path.split(os.sep)[1:]
    while len(parts) > 1 and cell_len(os.sep.join(parts)) > room - 4:
        del parts[0]
    return os.sep.join(["...", *parts])


def _map(page: Page, picture: Picture, indent: int) -> None:
    """Draw one mark for each cell, or for each band of rows in a tall map. A band is right only if all of it is."""
    grids = (picture.wrong, picture.analytic, picture.numeric)
    marks = [[_mark(*cell) for cell in zip(*row, strict=True)] for row in zip(*grids, strict=True)]
    if sum(map(len, marks)) < 2 or all(mark == "X" for row in marks for mark in row):  # neither shows a pattern
        return
    step = math.ceil(len(marks) / MAP_ROWS)
    bands = [marks[start : start + step] for start in range(0, len(marks), step)]
    rows = [[max(column, key=".?X".index) for column in zip(*band, strict=True)] for band in bands]
    page.prose(picture.title, indent, style="dim")
    gap = " " if indent + 2 + 2 * len(rows[0]) <= page.width else ""
    for row in rows:
        page.line((" " * (indent + 2), ""), *((mark + gap, "bold red" if mark == "X" else "dim") for mark in row))
    page.prose(_legend(picture, rows, step), indent, style="dim")


def _mark(is_wrong: bool, analytic: float, expected: float) -> str:
    if is_wrong:
        return "X"
    return "?" if math.isnan(analytic - expected) else "."


def _legend(picture: Picture, rows: Sequence[Sequence[str]], step: int) -> str:
    """What a map's marks and axes mean. Each of its `rows` stands for `step` rows of the picture."""
    parts = ["X wrong, . right, ? not resolved" if any("?" in row for row in rows) else "X wrong, . right"]
    if step > 1:
        parts.append(f"down: {picture.rows}, {step} to a line")
    elif len(rows) > 1:
        parts.append(f"down: {picture.rows}")
    if len(rows[0]) > 1:
        parts.append(f"across: {picture.columns}")
    return "; ".join(parts)


def _table(page: Page, rows: Sequence[Sequence[str]], verbose: bool) -> None:
    """Write a table. Unless `verbose`, a long one keeps only the first rows of each role."""
    header, *body = rows
    kept = body
    if len(body) > TABLE_ROWS and not verbose:
        roles = dict.fromkeys(row[0] for row in body)
        kept = [row for role in roles for row in [row for row in body if row[0] == role][: TABLE_ROWS // len(roles)]]
    page.table([header, *kept], 2)
    if len(kept) < len(body):
        page.prose(f"and {len(body) - len(kept)} more, which --verbose shows", 2, style="dim")


def _output(page: Page, output: str, verbose: bool) -> None:
    lines = output.replace("\r\n", "\n").strip("\n").split("\n")
    hidden = 0 if verbose else max(len(lines) - OUTPUT_LINES, 0)
    page.prose(f"it printed (the last {OUTPUT_LINES} lines)" if hidden else "it printed", 2, style="dim")
    for line in lines[hidden:]:
        page.verbatim(line, "  | ")
