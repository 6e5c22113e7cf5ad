"""The patches of a run: the lines that one changes, and all of them as one diff for `git apply`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .._model.diffs import lines_of, unified
from .._model.records import PATCH
from .record import Report


class Row(NamedTuple):
    sign: str  # " ", "-" or "+"
    number: int  # of the line: in the new file for "+", and otherwise in the old one
    text: str  # with its line end


def rows_of(diff: str) -> list[Row]:
    """Read a diff that `diffs.unified` wrote."""
    rows: list[Row] = []
    old = new = 0
    for line in lines_of(diff)[2:]:
        sign = line[0]
        if start := re.match(r"@@ -(\d+)\S* \+(\d+)", line):
            old, new = map(int, start.groups())
        elif sign == "\\":  # the file has no line end there
            rows[-1] = rows[-1]._replace(text=rows[-1].text.removesuffix("\n"))
        else:
            rows.append(Row(sign, new if sign == "+" else old, line[1:]))
            old, new = old + (sign != "+"), new + (sign != "-")
    return rows


def changed_rows(diff: str) -> list[Row]:
    """Return the lines that go and those that come, without the indentation that they share."""
    rows = [row._replace(text=row.text.expandtabs(4).strip("\ufeff\r\n")) for row in rows_of(diff) if row.sign != " "]
    indent = min(len(row.text) - len(row.text.lstrip()) for row in rows)
    return [row._replace(text=row.text[indent:]) for row in rows]


def render(report: Report) -> str:
    by_file: defaultdict[str, list[str]] = defaultdict(list)
    for result in report.results:
        for finding in result.findings:
            if finding.severity != "waived" and (diff := finding.evidence.get(PATCH)):
                by_file[lines_of(diff)[0].removeprefix("--- a/").rstrip("\t\n")].append(diff)
    return "".join(_merged(name, diffs) for name, diffs in by_file.items())


def _merged(name: str, diffs: Iterable[str]) -> str:
    """Join patches of one file, whose context may overlap. Of two that change the same line, the first is kept."""
    old: dict[int, str] = {}
    replaced: dict[int, list[str]] = {}
    for rows in map(rows_of, diffs):
        old |= {row.number: row.text for row in rows if row.sign != "+"}
        if not (own := _replacements(rows)).keys() & replaced.keys():
            replaced |= own
    # No patch has the lines between its hunks, so they never show as context.
    before = [old.get(number, f"{number}\0") for number in range(1, max(old) + 1)]
    after = [new for number, line in enumerate(before, 1) for new in replaced.get(number, [line])]
    return unified(before, after, name)


def _replacements(rows: Iterable[Row]) -> dict[int, list[str]]:
    """Return what each changed line becomes, by its number in the old file."""
    replaced: dict[int, list[str]] = {}
    last = Row(" ", 0, "")
    for row in rows:
        if row.sign == "+":
            replaced.setdefault(last.number, [last.text]).append(row.text)
        else:
            last = row
        if row.sign == "-":
            replaced[row.number] = []
    return replaced
