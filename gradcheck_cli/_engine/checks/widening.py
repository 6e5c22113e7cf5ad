"""Judging a gradient in the widest dtype that computes the same function, and holding the native one against it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..closeness import Difference, Pair, gradient_pairs, loose_tolerance, output_pairs, rms, same_shapes
from ..numeric.surface import signs
from ..numeric.verify import Agreement, Doubt, Judgement, Mismatch, verify
from ..observation import Observation
from ..subject import Raised, Run, Subject
from ..tensors import epsilon, laid_out_like
from ..trace.finite import is_bad
from .context import Part

# A gradient is far worse than its dtype explains at this many times the effect of rounding its inputs once.
EXCESS = 16.0
# Below these relative errors nothing is reported. A whole model gets more room: one ReLU that rounding flips moves
# every gradient behind it.
MIN_EXCESS_ALONE, MIN_EXCESS_WHOLE = 2e-4, 0.05


@dataclass(frozen=True)
class Excess:
    """The native gradient is further from the wide one than rounding explains."""

    difference: Difference
    error: float  # relative, over the whole tensor
    explained: float


@dataclass(frozen=True)
class Judged:
    judgement: Judgement
    subject: Subject  # what was differenced
    excess: Excess | None = None


def widen(seen: Observation, subject: Subject) -> tuple[Subject, Run] | None:
    """The subject in the widest dtype that it accepts, if that is wider than its own."""
    for real in (torch.float64, torch.float32):
        if epsilon(real) < epsilon(subject.dtype):
            try:
                run = (wide := subject.widened(real)).run(seen.upstream)
            except Raised:
                continue
            if same_shapes(run, seen.run) and not any(map(is_bad, run.gradients)):
                return wide, run
    return None


def jittered(subject: Subject, rng: np.random.Generator, distance: float, *, zeros_too: bool = False) -> Subject:
    def move(value: Tensor) -> Tensor:
        drawn = distance * rng.uniform(0.5, 1, value.numel()) * signs(rng, value.numel())
        shift = torch.from_numpy(drawn).view(value.shape).to(value.dtype.to_real()).to(value.device)
        return laid_out_like(value, value * (1 + shift) + (shift.abs() * (value == 0) if zeros_too else 0))

    return subject.with_inputs([move(value) for value in subject.inputs])


def _error(pair: Pair) -> float:
    return (rms(pair.gaps) if np.isfinite(pair.gaps).all() else np.inf) / (pair.scale or 1.0)


def _excess_at(
    seen: Observation, native: Run, wide: Subject, exact: Run, rng: np.random.Generator, least: float
) -> Excess | None:
    unit = epsilon(seen.coarsest) / 2
    suspects = [pair for pair in gradient_pairs(seen, native, exact) if _error(pair) > max(EXCESS * unit, least)]
    if not suspects or not same_shapes(native, exact):
        return None
    shaken = {
        pair.name: _error(pair)
        for pair in gradient_pairs(seen, jittered(wide, rng, 2 * unit).run(seen.upstream), exact)
    }
    for pair in suspects:
        explained = unit + shaken.get(pair.name, 0.0) / 2
        if _error(pair) > EXCESS * explained and (difference := pair.difference(unit)):
            return Excess(difference, _error(pair), explained)
    return None


def find_excess(part: Part, wide: Subject, exact: Run, rng: np.random.Generator) -> Excess | None:
    """It must show at two nearby points too, or it is a kink or a tie that rounding tipped the other way."""
    seen, least = part.seen, MIN_EXCESS_ALONE if part.call else MIN_EXCESS_WHOLE
    try:
        if (excess := _excess_at(seen, seen.run, wide, exact, rng, least)) is None:
            return None
        for _ in range(2):
            nearby = jittered(seen.subject, rng, max(16 * epsilon(seen.coarsest), 2**-12))
            nearby_wide = nearby.widened(wide.dtype)
            if not _excess_at(seen, nearby.run(seen.upstream), nearby_wide, nearby_wide.run(seen.upstream), rng, least):
                return None
    except Raised:
        return None
    return excess


def _verify(subject: Subject, rng: np.random.Generator, upstream: Sequence[Tensor] | None, floor: float) -> Judgement:
    try:
        return verify(subject, rng, upstream, floor)
    except Raised as raised:
        return Doubt(
            f"the code raised {type(raised.error).__name__} for a probe's inputs or upstream gradient; "
            "give it inputs well inside its domain"
        )


def judge(part: Part, subject: Subject, rng: np.random.Generator, floor: float = 0.0) -> Judged:
    """`subject` is the part's own, perhaps with some values held."""
    seen = part.seen
    upstream = seen.upstream if part.call else None
    if (widened := widen(seen, seen.subject)) is None:
        return Judged(_verify(subject, rng, upstream, floor), subject)
    wide = subject.widened(widened[0].dtype)
    same_outputs = not any(
        pair.difference(4 * loose_tolerance(seen.coarsest)) for pair in output_pairs(seen, seen.run, widened[1])
    )
    other_draws = seen.draws_forward and not same_outputs
    excess = None if other_draws else find_excess(part, *widened, rng)
    in_wide = Judged(_verify(wide, rng, upstream, floor), wide)
    if same_outputs and excess is None and not isinstance(in_wide.judgement, Doubt):
        return in_wide
    if same_outputs and isinstance(in_wide.judgement, Agreement):
        return replace(in_wide, excess=excess)
    # The wide run computes something else, or says nothing.
    native = Judged(_verify(subject, rng, upstream, floor), subject)
    if isinstance(native.judgement, Doubt) or (excess and getattr(native.judgement, "nearby", False)):
        if isinstance(in_wide.judgement, Agreement):
            return replace(in_wide, excess=excess)
        if isinstance(in_wide.judgement, Doubt) or other_draws or same_outputs:
            return in_wide
    elif other_draws and isinstance(in_wide.judgement, Mismatch):
        return in_wide
    return native
