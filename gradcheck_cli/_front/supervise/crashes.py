"""The findings for code that killed its process, did not return, or passed the memory cap."""

import signal
from dataclasses import replace

from ..._model.options import GIB, Limits
from ..._model.ranks import as_waiting
from ..._model.records import Finding, Location, Outcome
from ..._wire import stacks
from .process import WorkerLost

BAD_MEMORY = "Check the indices, sizes, strides and dtypes that the native code called here takes for granted."
SIGNAL_HINTS = {
    "SIGSEGV": ("a segmentation fault", BAD_MEMORY),
    "SIGBUS": ("a bus error", f"{BAD_MEMORY} A full /dev/shm has the same effect."),
    "SIGABRT": ("an abort", "Native code gave up, often on a failed assertion. Read what it printed last."),
    "SIGFPE": ("an arithmetic fault", "Look for an integer division by zero in native code, such as by an empty size."),
    "SIGILL": ("an illegal instruction", "Rebuild the native code for this processor."),
    "SIGKILL": ("a kill", "The system does this when memory runs out. Set a lower --max-memory to see the line."),
}
DEVICE_FAILED = Finding(
    "crash",
    "a kernel failed, after which the device ran nothing more",
    "If such an input is not allowed, refuse it before the launch. Otherwise check the kernel's indices.",
    severity="warning",
)


def outcome_of(lost: WorkerLost, limits: Limits, definition: Location | None) -> Outcome:
    """The outcome of a case whose worker crashed, hung or ran out of memory.

    `definition` is the location when no frame of the user's was on the stack, as in a backward written in C++.
    """
    evidence: dict[str, object] = {"stage": lost.stage}
    if lost.code == "timeout":
        awaited = "no training step ended" if limits.overall else "no call returned"
        message, role = f"{awaited} within {limits.timeout:g} s", "it was still running here"
        hint = "Look for a loop that never ends or a wait that nothing answers. If it is only slow, raise --timeout."
    elif lost.code == "out-of-memory":
        cap = (limits.memory or 0) / GIB
        message, role = f"it took more than the {cap:.3g} GiB of memory allowed", "it passed the cap here"
        hint = "Look for a tensor far larger than meant, or a list that keeps growing. Otherwise raise --max-memory."
        evidence["GiB in use"] = round(lost.memory / GIB, 2)
    else:
        (message, hint), role = _crash(lost.status), "the process ended here"
    locations = stacks.locate(lost.stack, role) or ((definition,) if definition else ())
    return Outcome(findings=(Finding(lost.code, message, hint, locations, evidence),))


def outcome_on_rank(lost: WorkerLost, limits: Limits, definition: Location | None, *, timed_out: bool) -> Outcome:
    """The outcome of one rank whose worker was lost. `timed_out` says whether any rank timed out.

    A rank that was waiting, or was ended for another's sake, is not at fault.
    """
    was_ended = lost.status == -stacks.DUMP_AND_EXIT
    if was_ended and timed_out:
        lost, was_ended = replace(lost, code="timeout"), False
    if was_ended or (lost.code == "timeout" and stacks.is_waiting(lost.stack)):
        return Outcome(findings=(as_waiting(stacks.locate(lost.stack, "it waited here")),), needs_new_process=True)
    return replace(outcome_of(lost, limits, definition), needs_new_process=True, broke_off=True)


def _crash(status: int | None) -> tuple[str, str]:
    if status is None:
        return "it raised KeyboardInterrupt", "Raise an ordinary exception, or remove the line."
    if status >= 0:
        message = f"the process exited with status {status} before the checks were done"
        return message, "Remove the call that exits, or raise an exception there."
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    if name not in SIGNAL_HINTS:
        return f"the process was ended by {name}", "Find what sends that signal: this code, or another process."
    what, hint = SIGNAL_HINTS[name]
    return f"the process was ended by {what} ({name})", hint
