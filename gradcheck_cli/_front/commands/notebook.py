"""Showing a result where its reader is: below a notebook's cell, or else on stdout."""

import sys
from dataclasses import replace
from typing import Any

from ..._model.records import Location, Result


def _shell() -> Any:
    """IPython's shell, if the code runs in one."""
    return ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None


def with_cell_names(result: Result) -> Result:
    """Name each location in a notebook by its cell's number, in place of a file that does not exist."""
    if (shell := _shell()) is None:
        return result

    def named(place: Location) -> Location:
        words = shell.compile.format_code_name(place.file)
        return replace(place, file=" ".join(words)) if words else place

    findings = tuple(replace(finding, locations=tuple(map(named, finding.locations))) for finding in result.findings)
    return replace(result, findings=findings)


def show(result: Result) -> None:
    if _shell() is None:
        print(result)
    else:
        sys.modules["IPython"].display.display(result)
