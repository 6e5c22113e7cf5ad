"""Whether a call hands memory to compiled code, which may read it as one dtype whatever the tensor says."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..compat import op_names
from ..util.callbacks import profiled
from .repeatable import Raised
from .traced_run import TracedRun

_NOT_EXTENSIONS = {*sys.stdlib_module_names, "torch", "numpy", ""}
_HANDING_OUT = {"data_ptr", "__dlpack__", *op_names.TO_NUMPY}


def uses_native_code(run: TracedRun) -> bool:
    """Tell whether either pass takes a pointer, launches a kernel or calls a function of an extension module."""
    if run.kernel_log.launches or any(op.name in _HANDING_OUT for op in run.trace.ops):
        return True
    if any(op_names.is_custom_op(op.name) and op.call is None for op in run.trace.ops):
        return True
    with contextlib.suppress(Raised), _modules_of_c_calls() as modules:
        run.subject.evaluate(run.upstream)
    return not modules <= _NOT_EXTENSIONS


@contextlib.contextmanager
def _modules_of_c_calls() -> Iterator[set[str]]:
    """Collect the packages of the C functions that Python calls, which no trace of torch's ops can see."""
    modules: set[str] = set()

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            modules.add((function.__module__ or "").partition(".")[0])

    with profiled(note):
        yield modules
