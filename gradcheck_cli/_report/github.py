"""GitHub Actions workflow commands, which put each finding on its line in a pull request."""

import os
from collections import Counter

from .._model.records import Finding, Result
from . import escaping, values
from .record import INCOMPLETE, Report

SHOWN = 10
TOO_MANY = (
    f"GitHub shows only {SHOWN} errors and {SHOWN} warnings for a step. The job summary and the log have the rest."
)


def render(report: Report) -> str:
    lines = []
    for result in report.results:
        lines += [_annotation(finding, result, report) for finding in result.findings]
        if result.verdict == "inconclusive":
            title = f"inconclusive: {result.id}"
            lines.append(_command("warning", result.reason or "", file=_path(result.file), title=title))
    lines += [_annotation(finding, None, report) for finding in report.findings]
    lines += [_command("error", message, title="gradcheck-cli") for message in report.errors]
    if report.incomplete:
        lines.append(_command("error", INCOMPLETE, title="gradcheck-cli"))
    counts = Counter(line.partition(" ")[0] for line in lines)
    if max(counts["::error"], counts["::warning"]) > SHOWN:
        lines.insert(0, _command("notice", TOO_MANY, title="gradcheck-cli"))
    return "".join(f"{line}\n" for line in (*lines, f"gradcheck-cli: {report.summary}"))


def _annotation(finding: Finding, result: Result | None, report: Report) -> str:
    properties = {"file": _path(result.file)} if result else {}
    # A library's line cannot be annotated, so the first one in the repository stands in, or else the case's file.
    if places := [place for place in finding.locations if not values.is_installed(place.file)]:
        place = min(places, key=lambda place: os.path.isabs(_path(place.file)))
        properties = {"file": _path(place.file), "line": str(place.line)}
    waived = " (waived)" if finding.severity == "waived" else ""
    properties["title"] = f"{finding.code}{waived}: {result.id}" if result else f"{finding.code}{waived}"
    body = [
        finding.message,
        *(f"{_path(place.file)}:{place.line}: {place.role}" for place in finding.locations),
        "; ".join(f"{key}: {text}" for key, text in values.evidence(finding.evidence)),
        finding.hint,
    ]
    return _command(_level(finding, report), "\n".join(filter(None, body)), **properties)


def _level(finding: Finding, report: Report) -> str:
    if report.fails_on(finding):
        return "error"
    return "notice" if finding.severity == "waived" else "warning"


def _path(file: str) -> str:
    """A file's path from the root of the checkout. GitHub resolves paths from there, wherever the step ran."""
    root = os.environ.get("GITHUB_WORKSPACE")
    if root and (real := os.path.realpath(file)).startswith(inside := os.path.join(os.path.realpath(root), "")):
        return real[len(inside) :]
    return file


def _command(level: str, message: str, **properties: str) -> str:
    fields = (f"{key}={_escape(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in properties.items())
    return f"::{level} {','.join(fields)}::{_escape(message)}"


def _escape(text: str) -> str:
    return escaping.for_log(escaping.printable(text)).replace("%", "%25").replace("\n", "%0A")
