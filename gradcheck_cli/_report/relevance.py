"""What a short report keeps: the tensors that a failure is about, and the notes that need telling only once."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from .._model.records import Finding, Result

NAMING_KEYS = ("input", "output", "gradient", "element")  # evidence that holds a tensor's name, or one of its elements
# The findings that the shapes, dtypes, devices or ranges of the tensors help with.
ABOUT_RANGES = re.compile(r"non-finite|precision-loss|.*-(mismatch|shape)|index-.*")
INDEX = re.compile(r"\[[\d, ]*\]$")


def shared_notes(results: Sequence[Result]) -> list[str]:
    """The notes that every checked case has. A case that crashed has neither checks nor notes, and is left out."""
    notes = [result.notes for result in results if result.verdict != "skipped" and (result.checks or result.notes)]
    return [note for note in notes[0] if all(note in others for others in notes)] if len(notes) > 1 else []


def trimmed(result: Result) -> Result:
    """A failed result with only the checks that passed, the Functions in doubt and the tensors that it names.

    A check that failed, or that a failure cut short, says nothing that the findings have not.
    """
    names = _tensor_names(result)
    is_about_ranges = any(ABOUT_RANGES.fullmatch(finding.code) for finding in result.findings)
    return replace(
        result,
        checks=tuple(
            check
            for check in result.checks
            if check.status == "pass" or (check.status == "inconclusive" and check.functions)
        ),
        tensors=tuple(tensor for tensor in result.tensors if tensor.name in names and is_about_ranges),
        comparisons=tuple(item for item in result.comparisons if item.name in names),
    )


def _tensor_names(result: Result) -> set[str]:
    """The names of the tensors that a result's findings are about. An input and its gradient share a name."""
    known = {tensor.name for tensor in result.tensors} | {item.name for item in result.comparisons}
    return {name for finding in result.findings if finding.severity != "waived" for name in _named(finding, known)}


def _named(finding: Finding, known: Collection[str]) -> Iterator[str]:
    yield from finding.names
    for key, value in finding.evidence.items():
        spellings = (value, INDEX.sub("", value)) if key in NAMING_KEYS and isinstance(value, str) else ()
        if names := [name for name in spellings if name in known]:
            yield names[0]
        elif not finding.names:  # a failed op lists its operands under their own names
            yield key
