"""One record, and one writer for each format."""

from collections.abc import Callable

from . import github, html_report, json_report, junit, text
from .record import Report

WRITERS: dict[str, Callable[[Report], str]] = {
    "text": text.render,
    "json": json_report.render,
    "junit": junit.render,
    "github": github.render,
    "html": html_report.render,
}
