"""Pointing a difference between two runs at the kernel's store that wrote it."""

import numpy as np

from ..._model.records import Finding
from ..call.traced_run import Modification, TracedRun
from ..call.writers import writer_of_change, writer_of_named
from ..messages.kernels import at_writer, written_by
from ..numeric.closeness import Difference


def at_its_store(finding: Finding, run: TracedRun, difference: Difference) -> Finding:
    writer = writer_of_named(run, difference.role, difference.name, difference.index)
    return at_writer(finding, run.kernel_log, difference, writer)


def at_the_overwriting_store(
    finding: Finding, run: TracedRun, change: Modification, rng: np.random.Generator
) -> Finding:
    writer = writer_of_change(run, change, rng)
    return written_by(finding, writer) if writer else finding
