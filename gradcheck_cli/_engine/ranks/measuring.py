"""Backward against finite differences, for the joint function of all ranks."""

import functools
from dataclasses import dataclass, replace

from torch import Tensor

from ..._model.records import CheckStatus, Finding, Verdict
from ..call.repeatable import Meter, OutOfTime, Raised
from ..call.targets import Target
from ..checks.gradient.alone import passed
from ..checks.gradient.cancelling import wrong_input
from ..messages.gradient import disagrees, outside_kink, with_figures, worked_out
from ..messages.measurements import reason_for
from ..messages.standings import OUT_OF_TIME, raised_again
from ..numeric.causes import find_cause
from ..numeric.closeness import rms
from ..numeric.decision import Budget, Wrong, judge
from ..numeric.discrepancy import from_differences, upstream_scale
from ..numeric.judgements import Agreement, Mismatch, Unresolved
from ..numeric.kinks import Outside
from ..numeric.locate import find_input, locate
from ..util.precision import HARMLESS, TOLERANCE, loose_tolerance
from ..util.randomness import probe_generator
from ..util.tensors import to_array
from .joint import SUMMED, Joint, lead
from .link import sendable
from .view import RankView

MAX_VIEWS = 3  # of the ranks whose gradients for a shared input differ


@sendable
@dataclass(frozen=True)
class JointVerdict:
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

    share: float = 1.0  # of the error in that gradient
    could_cancel: bool = False  # it is off at nearby points too, and for any upstream gradient

    @property
    def verdict(self) -> Verdict:
        return self.status.status

    @property
    def fails(self) -> bool:
        return self.status.status == "fail"


_WRONG = CheckStatus("gradient", "fail")


def unsure(reason: str) -> JointVerdict:
    return JointVerdict(CheckStatus("gradient", "inconclusive", reason))


def measure(
    share: RankView, meter: Meter, seed: int, *, explains: bool = True, budget: Budget = Budget.FULL
) -> JointVerdict:
    """Judge the backward of the joint function. Every rank calls this together."""
    return lead(share, meter, functools.partial(_within_limits, seed=seed, explains=explains, budget=budget))


def _within_limits(joint: Joint, seed: int, explains: bool, budget: Budget) -> JointVerdict:
    try:
        return _measure(joint, seed, explains, budget)
    except OutOfTime:
        return unsure(OUT_OF_TIME)
    except Raised as raised:
        return unsure(raised_again(str(raised.error)))


def _measure(joint: Joint, seed: int, explains: bool, budget: Budget) -> JointVerdict:
    if not joint.outputs or not joint.inputs:
        return JointVerdict(CheckStatus("gradient", "skipped", "nothing in it is differentiable"))
    if (run := joint.observed(joint.leader, seed)).raised:
        raise run.raised
    for piece in joint.outputs:
        for rank, gap in _gaps(joint.copies(piece, gradient=False), loose_tolerance(run.lowest_precision)).items():
            return JointVerdict(_WRONG, name=piece.name, rank=rank, apart=gap)
    gradients = (joint.copies(piece, gradient=True) for piece in joint.inputs)
    views = sorted({rank for copies in gradients for rank in _gaps(copies, TOLERANCE[run.lowest_precision])})
    rulings = []
    for view in (joint.leader, *views[: MAX_VIEWS - 1]):
        target = joint.target(run if view == joint.leader else joint.observed(view, seed))
        measurement = judge(target, target.run.subject, functools.partial(probe_generator, seed), budget)
        if isinstance(measurement.judgement, Unresolved):
            return unsure(reason_for(measurement.judgement))
        if not isinstance(measurement.judgement, Agreement):
            ruling = _wrong(joint, target, measurement.judgement, view, seed) if explains else JointVerdict(_WRONG)
            return replace(ruling, gradients_differ=bool(views))
        result = passed(target, measurement)
        rulings.append(
            JointVerdict(CheckStatus("gradient", "pass", None, result.dtype, result.sensitivity), result.notes)
        )
    return max(rulings, key=lambda ruling: ruling.status.sensitivity or 0.0)


def _gaps(copies: dict[int, Tensor], tolerance: float) -> dict[int, float]:
    """Return the ranks whose copy is further than that from the first one's, and by how much."""
    first = to_array(next(iter(copies.values())))
    arrays = {rank: to_array(copy) for rank, copy in copies.items()}
    gaps = {
        rank: rms(array - first) / (max(rms(first), rms(array)) or 1.0) if array.shape == first.shape else 1.0
        for rank, array in arrays.items()
    }
    return {rank: gap for rank, gap in gaps.items() if gap > tolerance}


def _wrong(joint: Joint, target: Target, wrong: Wrong, view: int, seed: int) -> JointVerdict:
    index, along_it = find_input(wrong) if isinstance(wrong, Mismatch) else (wrong.input, None)
    piece, error = joint.inputs[index], wrong_input(target, wrong, index)
    ruling = JointVerdict(
        _WRONG, name=piece.name, rank=view if view in piece.holders else piece.holders[0], share=error.share
    )
    finding = disagrees(joint.label(piece), [], ())
    if isinstance(wrong, Outside):
        finding = outside_kink(finding, target, wrong)
    if not isinstance(wrong, Mismatch) or along_it is None:
        return replace(ruling, finding=replace(finding, names=(piece.name,)))
    mismatch, rng = wrong, probe_generator(seed, "cause")
    try:
        ruling = replace(ruling, could_cancel=not error.only_here and error.could_cancel())
        culprit = locate(mismatch, index, along_it)
        cause = find_cause(mismatch, culprit, None, rng, assigns=False)
        tolerance = max(8 * mismatch.sizes.floor, HARMLESS[target.run.lowest_precision])
        found = from_differences(mismatch, culprit, upstream_scale(culprit), None, tolerance)
        finding = worked_out(with_figures(finding, found), replace(target, call=None), found, cause, None, apart=False)
        ruling = replace(ruling, factor=cause.factor if cause and cause.name == "scaled" else None)
        if len(piece.holders) > 1:
            summed = mismatch.function.gradient(
                along_it.upstream, mismatch.function.source.calling(joint.function(SUMMED))
            )
            ruling = replace(ruling, is_partial=along_it.is_met_by(summed))
    except (Raised, OutOfTime):  # the fault stands, with less to say about it
        pass
    return replace(ruling, finding=replace(finding, names=(piece.name,)))
