"""Wording parameters that have come apart between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..._model.records import Finding
from ..util import source
from ..util.source import Label, Site
from .training import MAX_NAMES_SHOWN


@dataclass(frozen=True)
class Suspects:
    """The lines of one step that could have made it differ from rank to rank."""

    bypassed: Site | None = None  # calls a module without its DistributedDataParallel
    unsynced: Site | None = None  # the last forward, which ran under `no_sync`
    backward: Site | None = None
    reduced: bool = False  # a collective ran between the start of that backward and the step
    rescaled: Site | None = None  # the last to change the gradients after that backward
    written: Site | None = None  # writes to a parameter between two steps
    step: Site | None = None


def _likely(when: str, suspects: Suspects) -> tuple[Label, str]:
    """The line that most likely made the ranks differ, and the hint for it."""
    if when == "step":
        hint = "Its gradient was the same on both. Give each rank's optimiser the same learning rate and state."
        return (suspects.step, "the step differs from rank to rank"), hint
    if when == "before" and suspects.written:
        hint = "It differed before the step began. Write the same values on every rank, or broadcast them afterwards."
        return (suspects.written, "this writes to a parameter"), hint
    if suspects.bypassed:
        hint = (
            "Call the DistributedDataParallel wrapper, and not the module inside it: only that averages the gradients."
        )
        return (suspects.bypassed, "the module is called without its wrapper here"), hint
    if suspects.unsynced:
        hint = "Run the last forward and backward before each step outside no_sync()."
        return (suspects.unsynced, "the last forward before the step runs under no_sync"), hint
    if suspects.reduced and suspects.rescaled:
        hint = "Scale the gradients by the same number on every rank: all_reduce a norm before clipping by it."
        return (suspects.rescaled, "the gradients are last changed here"), hint
    if when == "before":
        hint = "It differed before this step began. Look for a step or a load that only some ranks take."
        return (suspects.step, "it is stepped here"), hint
    hint = (
        "Each rank steps on a gradient of its own. Put it inside DistributedDataParallel, or all_reduce its gradient."
    )
    return (suspects.backward, "its gradient is not averaged over the ranks after this"), hint


def came_apart(
    names: Sequence[str], step: int, ranks: tuple[int, int], gap: float, when: str, suspects: Suspects
) -> Finding:
    """The finding for parameters that began alike on two ranks and then differed.

    `when` is the first thing that differed: its value `before` the step, its `gradient`, or the `step` itself.
    """
    label, hint = _likely(when, suspects)
    what = f"{names[0]} and {len(names) - 1} more of the parameters" if len(names) > 1 else names[0]
    return Finding(
        "replica-divergence",
        f"{what} began alike on ranks {ranks[0]} and {ranks[1]}, and came apart",
        f"{hint} If it is meant, as in local SGD, waive it with --ignore replica-divergence.",
        source.locations([label, (suspects.step, "the step is taken here")]),
        {
            "step": step,
            "rank": ranks[1],
            "parameters": list(names[:MAX_NAMES_SHOWN]),
            "relative difference": float(f"{gap:.3g}"),
        },
        names=tuple(names),
    )
