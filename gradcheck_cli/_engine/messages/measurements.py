"""Wording why a measurement was inconclusive, and what the reader of a pass should know."""

import torch

from ..numeric.judgements import Caveat, Obstacle, Unresolved
from ..util.precision import dtype_name

BY_PARTS = "the whole was too noisy to difference, so each hand-written call was checked by itself; the rest is torch's"
ALL_TORCHS = "finite differences cannot resolve it, but the graph is unbroken and every derivative in it is torch's own"
TOO_SMALL = "the gradient is too small beside the outputs to be measured, and so are the finite differences"
ONLY_A_CALL = "a call in it is wrong, and the rest is torch's own"
ZERO = "the gradient is zero at these inputs, and so are the finite differences"

_OBSTACLES = {
    Obstacle.NOT_SMOOTH: (
        "the output is not smooth at any step tried, here or at nearby points; "
        "choose inputs away from kinks, jumps and the edge of the domain, or give a reference"
    ),
    Obstacle.OWN_ROUNDING: (
        "the gradient is lost in backward's own rounding, since its terms cancel or underflow; "
        "use better scaled inputs, or let the code run in a wider dtype"
    ),
    Obstacle.MIXED: (
        "finite differences disagree with backward at some nearby points and agree at others; "
        "choose inputs away from kinks and ties, or give a reference"
    ),
    Obstacle.PROBE_RAISED: "the code raised {} for a probe; give it inputs well inside its domain",
    Obstacle.LOOSE_SOLVER: (
        "the code iterates to a tolerance, and its result is too irregular to difference; "
        "tighten that tolerance for the check, or give a reference"
    ),
    Obstacle.LONG_STEPS: (
        "the output bends sharply within the shortest step that 16 bits can resolve; "
        "let the code compute and return float32, or choose inputs away from poles and kinks"
    ),
    Obstacle.ROUNDED_AWAY: "the change of the output is lost in rounding; use better scaled inputs",
    Obstacle.OFF_ALONG_A_PATH: (
        "differences cannot resolve the gradient of {} at these values, and along a longer path it does not add up to "
        "the output's change; look at that gradient, or let the code compute more precisely"
    ),
    Obstacle.NO_MEMORY: (
        "a first look did not confirm the gradient, and a closer one would not fit in the free memory; "
        "check it at a smaller size"
    ),
    Obstacle.SMALL_BUDGET: "a quick look did not settle it",
}
_CAVEATS = {
    "no elements": "there are no finite elements to differentiate",
    "nearby": "the output is not smooth here, as at a kink or a tie, so the gradient was checked at nearby points",
    "other steps": "the forward pass is irregular at other scales, so steps near {} were used",
    "faint input": "the gradient of {} is vanishingly small, and was checked only against the others",
    "along a path": "differences cannot resolve some of the gradient here, so it was summed along paths from here",
    "by autograd": "finite differences cannot resolve {}, so it was checked against autograd's derivative of forward",
}


def reason_for(unresolved: Unresolved) -> str:
    if unresolved.obstacle is not Obstacle.NOISE:
        return _OBSTACLES[unresolved.obstacle].format(unresolved.detail)
    seen = f"could notice only an error above {unresolved.reach:.0%}" if unresolved.reach < 1 else "cannot resolve it"
    wider = "" if unresolved.dtype == torch.float64 else "let the code compute and return float64, "
    return (
        f"the gradient of {unresolved.detail} is too small beside the noise of the output: "
        f"differences in {dtype_name(unresolved.dtype)} {seen}; "
        f"{wider}return the terms before they are summed, or use smaller or better scaled inputs"
    )


def note_for(caveat: Caveat) -> str:
    return _CAVEATS[caveat.kind].format(caveat.detail)
