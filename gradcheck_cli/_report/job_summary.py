"""The summary of a GitHub Actions job, which has room for what the annotations leave out.

Each block is one line of HTML. Markdown is not read inside one, so users' text stays text.
"""

from collections.abc import Iterator
from itertools import accumulate

from .._model.records import Result
from . import escaping, text, values
from .record import VERDICT_WORDS, Report

LARGEST = 500_000  # bytes; GitHub drops a step's whole summary past 1 MiB, and other commands may add to it
OPEN_CASES = 10


def render(report: Report) -> str:
    blocks = list(_blocks(report))
    fitting = sum(size <= LARGEST for size in accumulate(len(block.encode()) + 2 for block in blocks))
    if fitting < len(blocks):
        blocks[fitting:] = [f"<p>{len(blocks) - fitting:,} more did not fit here; the log has them all.</p>"]
    return escaping.for_markup("".join(f"\n{block}\n" for block in blocks))


def _blocks(report: Report) -> Iterator[str]:
    yield f"<h3>gradcheck-cli: {_text(report.summary)}</h3>"
    yield f"<p><code>{_text(values.environment(report.environment))}</code></p>"
    for problem in (*report.problems, *(f.message for f in report.findings)):
        yield f"<pre>{_text(problem)}</pre>"
    notable = [result for result in report.results if result.findings or result.verdict == "inconclusive"]
    notable.sort(key=lambda result: list(VERDICT_WORDS).index(result.verdict))
    for result in notable:
        yield _case(result, is_open=len(notable) <= OPEN_CASES and result.verdict != "pass")


def _case(result: Result, *, is_open: bool) -> str:
    codes = ", ".join(dict.fromkeys(finding.code for finding in result.findings))
    title = f"<b>{result.verdict.upper()}</b> <code>{_text(result.id)}</code> {_text(codes)}"
    body = _text(text.render_result(result).rstrip())
    return f"<details{' open' if is_open else ''}><summary>{title}</summary><pre>{body}</pre></details>"


def _text(words: str) -> str:
    return escaping.html_text(words).replace("\n", "&#10;")
