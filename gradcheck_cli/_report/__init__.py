"""One record of a run, and one writer for each format. It imports no torch, and writes to no file or stream.

Others may import `WRITERS`, `record.Report`, `text`, `page` (wrapped, styled lines) and `escaping`.
"""

from collections.abc import Callable

from . import github, html_report, job_summary, json_report, junit, patches, text
from .record import Report

WRITERS: dict[str, Callable[[Report], str]] = {
    "text": text.render,
    "json": json_report.render,
    "junit": junit.render,
    "github": github.render,
    "summary": job_summary.render,  # goes along with `github`
    "html": html_report.render,
    "patch": patches.render,
}
