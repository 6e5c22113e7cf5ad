"""Pointing a difference between two runs at the kernel's store that wrote it."""

from ..._model.records import Finding
from ..call.traced_run import TracedRun
from ..call.writers import writer_of_named
from ..messages.kernels import at_writer
from ..numeric.closeness import Difference


def at_its_store(finding: Finding, run: TracedRun, difference: Difference) -> Finding:
    writer = writer_of_named(run, difference.role, difference.name, difference.index)
    return at_writer(finding, run.kernel_log, difference, writer)
