"""Backward against finite differences, and what to blame when they disagree."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..._records import Check, Finding
from .. import source
from ..faults.cuts import cut_finding
from ..faults.gradient import evidence, gradient_finding, upstream_scale
from ..numeric.causes import find_cause
from ..numeric.locate import Culprit, locate, relative_gap
from ..numeric.probe import MARGIN, probe
from ..numeric.surface import Surface
from ..numeric.verify import Agreement, Doubt, Mismatch
from ..subject import Raised
from ..tensors import dtype_name
from ..trace import vocabulary
from ..trace.facts import Cut
from ..trace.hold import Place, held
from .context import Examination, Part, Reported, skipped
from .widening import Excess, Judged, find_excess, judge, widen

# A gap that float64 can measure is no fault in a case whose own dtype cannot hold it: float32 code may use a
# polynomial for erf, or stop an iteration at float32's precision.
HARMLESS = {torch.float64: 0.0, torch.float32: 3e-5, torch.float16: 5e-4, torch.bfloat16: 2e-3}
SENSITIVITY_MARGIN = 1.5  # a mismatch must also show at a nearby point, where the bound is a little different
MAX_BLAMED_CALLS = 48
MAX_CUT_TRIALS = 12


@dataclass(frozen=True)
class Blame:
    finding: Finding
    places: tuple[Place, ...] = ()  # what to hold constant, if the finding is waived


def gradient(exam: Examination) -> Reported:
    seen = exam.seen
    if len(seen.run.outputs) == len(seen.subject.left_out):
        yield _no_outputs(exam)
        return
    places = {(cut.op, cut.site) for cut in seen.trace.cuts if cut.by_design}
    if places:
        yield "values that torch's own reparametrisations keep out of the graph were held constant"
    while True:
        result, blame = _assess(exam, exam.whole, places)
        if blame is None:
            yield from _conclude(exam, result, places)
            return
        yield blame.finding
        if not exam.waived(blame.finding):
            return
        if exam.whole.call or set(blame.places) <= places:
            yield skipped("gradient", "its finding is waived, and nothing else can be verified around it")
            return
        places |= set(blame.places)
        yield "the waived values were held constant, and the rest of the gradient was checked"


def _no_outputs(exam: Examination) -> Finding:
    seen = exam.seen
    if seen.trace.cuts:
        return cut_finding(seen.trace.cuts[-1:], "the result", {"returned": type(seen.returned).__name__})
    message = "the function returns no tensor that can be differentiated"
    hint = "Return a floating-point tensor, or a list, tuple, dict or dataclass that holds some."
    return Finding(
        "load-error",
        message,
        hint,
        source.locations(exam.whole.forward_places[:1]),
        {"returned": type(seen.returned).__name__},
    )


def _assess(exam: Examination, part: Part, places: Collection[Place]) -> tuple[Judged, Blame | None]:
    subject, rng = held(part.seen.subject, places), exam.rng("gradient")
    result = judge(part, subject, rng)
    if isinstance(result.judgement, Mismatch):
        blame = _blame(exam, part, result.judgement, places, HARMLESS[part.seen.coarsest])
        if blame is not None:
            return result, blame
        result = judge(part, subject, rng, floor=HARMLESS[part.seen.coarsest])
        if isinstance(result.judgement, Mismatch):
            return result, _blame(exam, part, result.judgement, places, 0.0)
    if result.excess is not None:
        return result, next(_imprecise_calls(exam, part), None) or Blame(_excess_finding(part, result.excess, result))
    if isinstance(result.judgement, Doubt):
        return result, next(_wrong_calls(exam, part, places), None)
    return result, next(_imprecise_calls(exam, part), None)


def _conclude(exam: Examination, result: Judged, places: Collection[Place]) -> Reported:
    judgement = result.judgement
    if isinstance(judgement, Doubt):
        yield Check("gradient", "inconclusive", judgement.reason)
        return
    assert isinstance(judgement, Agreement)
    yield from judgement.notes
    # Holding a waived Function constant also hides whatever lies behind it.
    if {name for name, _ in places} & {call.name for call in exam.calls}:
        for blame in _wrong_calls(exam, exam.whole, places):
            yield blame.finding
            if not exam.waived(blame.finding):
                return
    sensitivity = stated_sensitivity(judgement, exam.whole)
    if sensitivity is None:
        yield "the gradient is zero at these inputs, and so are the finite differences"
    yield Check("gradient", "pass", dtype=dtype_name(result.subject.dtype), sensitivity=sensitivity)


def stated_sensitivity(agreement: Agreement, part: Part) -> float | None:
    """Rounded up to two digits, and never below what would be waved through as harmless."""
    if agreement.sensitivity is None:
        return None
    value = max(SENSITIVITY_MARGIN * agreement.sensitivity, (MARGIN + 2) * HARMLESS[part.seen.coarsest])
    unit = 10.0 ** np.floor(np.log10(value) - 1)
    return float(f"{np.ceil(value / unit) * unit:.2g}")


def _blame(
    exam: Examination, part: Part, mismatch: Mismatch, places: Collection[Place], harmless: float
) -> Blame | None:
    """None if the gap is too small to matter in the case's own dtype."""
    cuts = _guilty_cuts(part, mismatch, places)
    if not cuts and (blame := next(_wrong_calls(exam, part, places), None)):
        return blame
    culprit = locate(mismatch)
    if relative_gap(mismatch, culprit) <= harmless:
        return None
    name = mismatch.surface.subject.names[culprit.input]
    if cuts:
        whole = not culprit.whole.gradient[mismatch.surface.spans[culprit.input]].any()
        found = evidence(mismatch, culprit, upstream_scale(culprit))
        finding = cut_finding(cuts, name if whole else f"a part of the dependence on {name}", found, names=(name,))
        return Blame(finding, tuple((cut.op, cut.site) for cut in cuts))
    if part.seen.run.gradients[culprit.input] is None:
        return Blame(_no_gradient(part, mismatch, culprit), _place(part))
    return Blame(_wrong(exam, part, mismatch, culprit), _place(part))


def _place(part: Part) -> tuple[Place, ...]:
    return ((part.call.name, part.call.site),) if part.call else ()


def _wrong(exam: Examination, part: Part, mismatch: Mismatch, culprit: Culprit) -> Finding:
    seen = part.seen
    steps = [step for step in seen.trace.steps if step.in_backward]
    writes = [step for step in steps if step.name in vocabulary.ASSIGNING]
    unseen = part.call is not None and (
        part.call.backward is None or any(step.name in vocabulary.ESCAPES for step in steps)
    )
    cause = find_cause(mismatch, culprit, exam.rng("cause"), assigns=bool(writes) or unseen)
    places, owners = part.backward_places, part.names
    if cause is not None and cause.name == "overwrites" and writes:
        places = [(writes[-1].site, "this assigns"), *places]
    if part.call is None and seen.backward and (opaque := seen.backward.opaque_nodes()):
        owners = tuple(dict.fromkeys(name for name, _, _ in opaque))[:1]
        places = [
            (source.returns_at(opaque[0][2]), f"the backward of {owners[0]} returns here"),
            *part.forward_places[:1],
            (opaque[0][1], "its result is used here"),
        ]
    return gradient_finding(mismatch, culprit, cause, places, owners, draws_backward=seen.draws_backward)


def _no_gradient(part: Part, mismatch: Mismatch, culprit: Culprit) -> Finding:
    name = mismatch.surface.subject.names[culprit.input]
    found = evidence(mismatch, culprit, upstream_scale(culprit))
    if part.call is not None and any(part.seen.tracked):
        message = f"the backward of {part.name} gives no gradient for {name}, although the output depends on it"
        hint = f"Return the gradient of {name} in place of None. If it is meant, waive it with --ignore backward-missing:{part.names[-1]}."
        return Finding(
            "backward-missing", message, hint, source.locations(part.backward_places), found, names=(*part.names, name)
        )
    hint = "It passes through code that autograd does not record, such as a compiled kernel. Wrap that in an autograd.Function."
    message = f"the output depends on {name}, but the graph does not connect them"
    return Finding("graph-cut", message, hint, source.locations(part.forward_places), found, names=(name,))


def _guilty_cuts(part: Part, mismatch: Mismatch, already: Collection[Place]) -> list[Cut]:
    """The cuts that must be held constant for the gap to close. The others lose nothing."""
    cuts = {(cut.op, cut.site): cut for cut in part.seen.trace.cuts if (cut.op, cut.site) not in already}

    def closes(places: Collection[Place]) -> bool:
        try:
            surface = Surface(held(mismatch.surface.unanchored, {*already, *places}))
            failed = mismatch.probe
            if surface.centre.size != failed.upstream.size:
                return False
            return not probe(surface, failed.direction, np.sign(failed.upstream), replace(mismatch.ladder)).mismatch
        except Raised:
            return False

    if not cuts or not closes(cuts):
        return []
    guilty = list(cuts)
    for place in list(cuts)[::-1][:MAX_CUT_TRIALS]:
        if len(guilty) > 1 and closes(rest := [other for other in guilty if other != place]):
            guilty = rest
    return [cuts[place] for place in guilty]


def _wrong_calls(exam: Examination, part: Part, already: Collection[Place]) -> Iterator[Blame]:
    """Check each hand-written call by itself."""
    calls = [] if part.call else [call for call in exam.calls if (call.name, call.site) not in already]
    blamed = set()
    for alone in itertools.islice(exam.isolated(calls), MAX_BLAMED_CALLS):
        if alone.name not in blamed and (blame := _assess(exam, alone, ())[1]) is not None:
            blamed.add(alone.name)
            yield replace(blame, places=tuple((call.name, call.site) for call in calls if call.name == alone.name))


def _imprecise_calls(exam: Examination, part: Part) -> Iterator[Blame]:
    """A fault in the native dtype alone does not show in a wide run of the whole."""
    for alone in [] if part.call else exam.parts:
        if alone.call is None or alone.seen.draws_forward or (widened := widen(alone.seen, alone.seen.subject)) is None:
            continue
        if find_excess(alone, *widened, exam.rng("precision")) and (blame := _assess(exam, alone, ())[1]):
            yield replace(blame, places=())


def _excess_finding(part: Part, excess: Excess, result: Judged) -> Finding:
    native, wide = dtype_name(part.seen.subject.dtype), dtype_name(result.subject.dtype)
    message = (
        f"{excess.difference.what}{f' from {part.name}' if part.call else ''} is right in {wide}, but off by {excess.error:.2%} in {native}, "
        f"where rounding explains {excess.explained:.1e}"
    )
    hint = "Carry long sums in a wider dtype, avoid subtracting nearly equal numbers, and compare any branch taken for this dtype alone."
    found = excess.difference.evidence(native, wide)
    return Finding(
        "precision-loss",
        message,
        hint,
        source.locations(part.backward_places),
        found,
        names=(*part.names, excess.difference.name),
    )
