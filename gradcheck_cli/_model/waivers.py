"""Waivers: `CODE`, or `CODE:NAME` for one case, Function or input."""

import re
from collections.abc import Iterable
from dataclasses import replace

from .records import Finding, Result

_FLAG = re.compile(r"--ignore (\S+?)(?=[.,:]?(?:\s|$))")


def matches(waiver: str, finding: Finding, case_name: str | None) -> bool:
    code, _, name = waiver.partition(":")
    return code == finding.code and (not name or name == case_name or name in finding.names)


def waive(finding: Finding, waivers: Iterable[str], case_name: str | None) -> Finding:
    waived = any(matches(waiver, finding, case_name) for waiver in waivers)
    return replace(finding, severity="waived") if waived else finding


def as_configured(result: Result) -> Result:
    """Its hints with each waiver as pyproject.toml spells it. pytest's own `--ignore` takes paths."""
    spelling = r'ignore = ["\1"] under [tool.gradcheck-cli] in pyproject.toml'
    return replace(result, findings=tuple(replace(one, hint=_FLAG.sub(spelling, one.hint)) for one in result.findings))


def unused_waiver(waiver: str) -> Finding:
    return Finding(
        "unused-waiver",
        f"the waiver {waiver} matches no finding",
        "Remove it, so that it cannot hide a new fault.",
        severity="warning",
        evidence={"waiver": waiver},
    )
