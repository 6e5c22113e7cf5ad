"""The JSON report, as docs/report.schema.json describes it."""

import dataclasses
import json
import math
from collections.abc import Mapping

from . import escaping
from .record import Report

SCHEMA = 1


def render(report: Report) -> str:
    document = {
        "schema": SCHEMA,
        "environment": report.environment,
        "incomplete": report.incomplete,
        "seconds": round(report.seconds, 6),
        "summary": report.counts,
        "errors": report.errors,
        "findings": report.findings,
        "cases": report.results,
    }
    return escaping.for_json(json.dumps(_strict(document), indent=1, allow_nan=False)) + "\n"


def _strict(value: object) -> object:
    if isinstance(value, str):
        # A lone surrogate is not Unicode text.
        return escaping.unstyled(value).encode(errors="backslashreplace").decode()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {_strict(key): _strict(item) for key, item in value.items()}
    return value
