"""Pointing a difference between two runs at the kernel's store that wrote it."""

from ..._model.records import Finding
from ..findings.kernels import at_writer
from ..numeric.closeness import Difference
from ..subject.observation import Observation
from ..subject.writers import writer_of_named


def at_its_store(finding: Finding, seen: Observation, difference: Difference) -> Finding:
    writer = writer_of_named(seen, difference.role, difference.name, difference.index)
    return at_writer(finding, seen.journal, difference, writer)
