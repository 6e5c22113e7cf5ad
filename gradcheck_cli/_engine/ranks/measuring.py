"""Backward against finite differences, for the joint function of all ranks."""

import functools
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..._model.records import CheckStatus, Finding
from ..call.repeatable import Meter, OutOfTime, Raised
from ..call.targets import Target
from ..checks.gradient.measuring import measure_gradient, passed
from ..messages.gradient import disagrees, with_figures, worked_out
from ..numeric.causes import find_cause
from ..numeric.closeness import rms
from ..numeric.discrepancy import from_differences, upstream_scale
from ..numeric.locate import find_input, locate
from ..numeric.survey import Mismatch, Unresolved
from ..numeric.tolerances import MARGIN
from ..util.precision import HARMLESS, TOLERANCE, loose_tolerance
from ..util.randomness import probe_generator
from ..util.tensors import to_array
from .joint import SUMMED, Joint, lead
from .link import sendable
from .view import RankView

MAX_VIEWS = 3  # of the ranks whose gradients for a shared input differ


@sendable
@dataclass(frozen=True)
class Ruling:
    """How the joint function stands. Every rank gets the same one."""

    status: CheckStatus
    notes: tuple[str, ...] = ()
    name: str = ""  # of the input whose gradient is wrong, or of the shared output that has come apart
    rank: int = 0  # that has it so
    finding: Finding | None = None  # for a wrong gradient that was explained; it has no lines yet
    factor: float | None = None  # by which that is off
    apart: float | None = None  # the relative gap between two copies of that output
    gradients_differ: bool = False  # between the holders of some shared input
    is_partial: bool = False  # the sum of the holders' gradients is right

    @property
    def fails(self) -> bool:
        return self.status.status == "fail"


_WRONG = CheckStatus("gradient", "fail")


def unsure(reason: str) -> Ruling:
    return Ruling(CheckStatus("gradient", "inconclusive", reason))


def measure(share: RankView, meter: Meter, seed: int, *, explains: bool = True) -> Ruling:
    """Every rank calls this together."""
    return lead(share, meter, functools.partial(_within_limits, seed=seed, explains=explains))


def _within_limits(joint: Joint, seed: int, explains: bool) -> Ruling:
    try:
        return _measure(joint, seed, explains)
    except OutOfTime:
        return unsure("the time limit was reached although every call returned; raise --timeout, or use smaller inputs")
    except Raised as raised:
        return unsure(f"the code raised {raised.error} in a repeated call; make it safe to call again")


def _measure(joint: Joint, seed: int, explains: bool) -> Ruling:
    if not joint.outputs or not joint.inputs:
        return Ruling(CheckStatus("gradient", "skipped", "nothing in it is differentiable"))
    if (run := joint.observed(joint.leader, seed)).raised:
        raise run.raised
    for piece in joint.outputs:
        for rank, gap in _gaps(joint.copies(piece, gradient=False), loose_tolerance(run.lowest_precision)).items():
            return Ruling(_WRONG, name=piece.name, rank=rank, apart=gap)
    gradients = (joint.copies(piece, gradient=True) for piece in joint.inputs)
    views = sorted({rank for copies in gradients for rank in _gaps(copies, TOLERANCE[run.lowest_precision])})
    rulings = []
    for view in (joint.leader, *views[: MAX_VIEWS - 1]):
        target = Target(run if view == joint.leader else joint.observed(view, seed))
        judged = measure_gradient(target, target.run.subject, rng := probe_generator(seed, "gradient"))
        if isinstance(judged.judgement, Mismatch):
            ruling = _wrong(joint, target, judged.judgement, view, rng if explains else None)
            return replace(ruling, gradients_differ=bool(views))
        if isinstance(judged.judgement, Unresolved):
            return unsure(judged.judgement.reason)
        result = passed(judged, target)
        rulings.append(Ruling(CheckStatus("gradient", "pass", None, result.dtype, result.sensitivity), result.notes))
    return max(rulings, key=lambda ruling: ruling.status.sensitivity or 0.0)


def _gaps(copies: dict[int, Tensor], tolerance: float) -> dict[int, float]:
    """The ranks whose copy is further than that from the first one's, and by how much."""
    first = to_array(next(iter(copies.values())))
    arrays = {rank: to_array(copy) for rank, copy in copies.items()}
    gaps = {
        rank: rms(array - first) / (max(rms(first), rms(array)) or 1.0) if array.shape == first.shape else 1.0
        for rank, array in arrays.items()
    }
    return {rank: gap for rank, gap in gaps.items() if gap > tolerance}


def _wrong(joint: Joint, target: Target, mismatch: Mismatch, view: int, rng: np.random.Generator | None) -> Ruling:
    if rng is None:
        return Ruling(_WRONG)
    index, along_it = find_input(mismatch)
    piece = joint.inputs[index]
    ruling = Ruling(_WRONG, name=piece.name, rank=view if view in piece.holders else piece.holders[0])
    finding = disagrees(joint.label(piece), [], ())
    try:
        culprit = locate(mismatch, index, along_it)
        cause = find_cause(mismatch, culprit, None, rng, assigns=False)
        tolerance = max(8 * mismatch.sizes.floor, HARMLESS[target.run.lowest_precision])
        found = from_differences(mismatch, culprit, upstream_scale(culprit), None, tolerance)
        finding = worked_out(with_figures(finding, found), target, found, cause, None, apart=False)
        ruling = replace(ruling, factor=cause.factor if cause and cause.name == "scaled" else None)
        if len(piece.holders) > 1:
            summed = mismatch.function.gradient(
                along_it.upstream, mismatch.function.source.calling(joint.function(SUMMED))
            )
            gap = abs(float(summed @ along_it.direction) - along_it.numeric)
            ruling = replace(ruling, is_partial=gap <= max(MARGIN * along_it.bound, along_it.gap / 100))
    except (Raised, OutOfTime):  # the fault stands, with less to say about it
        pass
    return replace(ruling, finding=replace(finding, names=(piece.name,)))
