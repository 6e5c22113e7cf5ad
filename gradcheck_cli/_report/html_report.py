"""One self-contained page: no scripts, no fonts, and nothing to fetch."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from importlib.resources import files

from .._model.records import Finding, Location, Result
from . import escaping, flow_plots, gaps, patches, pictures, values
from .escaping import html_text
from .record import VERDICT_WORDS, Report

ORDER = tuple(VERDICT_WORDS)
OPEN_CASES = 20  # a browser lays out only what is open, which keeps a report of thousands of failures quick
VERIFIED = ' <span class="quiet" title="With this remedy applied, the check passed.">(verified)</span>'
FLAG = re.compile(r"(?<= )--[a-z-]+")  # which a browser would otherwise break at a hyphen
POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(report: Report) -> str:
    results = sorted(report.results, key=lambda result: (ORDER.index(result.verdict), not result.findings))
    notable = [result for result in results if result.findings or result.verdict == "inconclusive"]
    opened = {result.id for result in (notable or results[:1])[:OPEN_CASES]}
    tone = ("pass", "fail", "fail", "inconclusive")[report.status]
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>gradcheck-cli: {html_text(report.summary)}</title>\n<style>\n{style}</style>\n</head>\n<body>",
        f'<header><h1>gradcheck-cli <span class="{tone}">{html_text(report.summary)}</span></h1>',
        f'<p class="quiet">{html_text(values.environment(report.environment))}</p></header>\n<main>',
        *(f'<p class="problem">{html_text(text)}</p>' for text in report.problems),
        *map(_finding, report.findings),
        *(_case(result, result.id in opened) for result in results),
        "</main>\n</body>\n</html>\n",
    ]
    return escaping.for_markup("\n".join(parts))


def _case(result: Result, opened: bool) -> str:
    codes = ", ".join(dict.fromkeys(finding.code for finding in result.findings))
    tried = result.searched
    pairs = values.checks(result.checks) + [("note", note) for note in result.notes if note not in tried]
    if result.verdict == "pass" and not codes and any(check.name == "gradient" for check in result.checks):
        codes = values.closeness(result.checks)[0] + values.breadth(result.checks)
    if result.verdict == "skipped":
        pairs = [("skipped", result.reason or "no reason given")]
    parts = [
        f'<details class="case"{" open" if opened else ""}><summary>',
        f'<span class="badge {result.verdict}">{result.verdict}</span>',
        f'<code>{html_text(result.id)}</code> <span class="codes">{html_text(codes)}</span>',
        f'<span class="quiet time">{values.seconds(result.seconds)}</span></summary>',
        *map(_finding, result.findings),
        flow_plots.render(result.flow, result.findings) if result.flow else "",
        gaps.plot(result.gaps) if result.gaps else "",
        _search(tried),
        _pairs(pairs, "checks"),
        _table(values.tensor_table(result.tensors)),
        _table(values.comparison_table(result.comparisons)),
        f'<h3>It printed</h3><pre class="output">{html_text(result.output)}</pre>' if result.output.strip() else "",
        "</details>",
    ]
    return "\n".join(filter(None, parts))


def _search(notes: Sequence[str]) -> str:
    items = "".join(f"<li>{html_text(note[:1].upper() + note[1:])}</li>" for note in notes)
    return f'<h3>What the search tried</h3><ul class="search">{items}</ul>' if items else ""


def _finding(finding: Finding) -> str:
    pairs = values.evidence(finding.evidence) + ([("cause", finding.cause)] if finding.cause else [])
    mark = VERIFIED if finding.verified else ""
    hint = FLAG.sub(r'<code class="flag">\g<0></code>', html_text(finding.hint or ""))
    parts = [
        f'<section class="finding {finding.severity}">',
        f"<h2><code>{finding.severity}[{html_text(finding.code)}]</code> {html_text(finding.message)}</h2>",
        *(_location(place, None if number else finding.diff) for number, place in enumerate(finding.locations)),
        _pairs(pairs, "evidence"),
        pictures.render(finding.picture) if finding.picture else "",
        f'<p class="hint"><b>Next step{mark}.</b> {hint}</p>' if finding.hint else "",
        "</section>",
    ]
    return "\n".join(filter(None, parts))


def _location(location: Location, diff: str | None) -> str:
    lines = textwrap.dedent(location.source).split("\n") if location.source.strip() else []
    rows = "\n".join(f"<i>{number}</i>{html_text(line)}" for number, line in enumerate(lines, location.line))
    if diff:
        rows = "\n".join(map(_changed_line, patches.changed_rows(diff)))
    place = f"<code>{html_text(values.path(location.file))}:{location.line}</code> {html_text(location.role)}"
    return f'<div class="location"><p>{place}</p>{f"<pre>{rows}</pre>" if rows else ""}</div>'


def _changed_line(row: patches.Row) -> str:
    tag = "ins" if row.sign == "+" else "del"
    return f"<i>{row.number} {row.sign}</i><{tag}>{html_text(row.text)}</{tag}>"


def _pairs(pairs: Iterable[tuple[str, str]], kind: str) -> str:
    items = "".join(f"<div><dt>{html_text(key)}</dt><dd>{html_text(text)}</dd></div>" for key, text in pairs)
    return f'<dl class="{kind}">{items}</dl>' if items else ""


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    if not body:
        return ""
    head = "".join(f"<th>{html_text(cell)}</th>" for cell in header)
    lines = "".join(f"<tr>{''.join(f'<td>{html_text(cell)}</td>' for cell in row)}</tr>" for row in body)
    return f'<div class="scroll"><table><tr>{head}</tr>{lines}</table></div>'
