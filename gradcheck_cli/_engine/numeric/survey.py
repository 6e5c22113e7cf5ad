"""Probing at one point until every input's gradient has been measured, or shown to be zero."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..call.repeatable import Raised
from ..util.precision import DIFFERENCING, Array, dot, epsilon, norm
from .judgements import Agreement, Caveat, Mismatch, Obstacle, Unmeasured, Unresolved
from .probe import Probe, StepSizes, probe, reweighed, unmeasured
from .vector import VectorFunction

MAX_ROUNDS = 4  # of probes on ever weaker inputs
MAX_APART = 8  # inputs to probe one by one
BLIND_SHARE = 0.25  # of one output, beyond which a pass would say too little about it
NEGLIGIBLE = 1e-5  # beside the largest gradient; float32 would round it away in their sum
EXACT = 1e-3  # a sensitivity below which the second oracle could add nothing
SHARP_ENOUGH = 200  # times the floor: an input measured as closely as that needs no probe of its own
WEAKER = 4  # times the best input's sensitivity, from which another gets a probe of its own
SILENT_SHARE = 0.05  # of the bound, below which a gradient is no more than backward's own rounding...
SILENT_FLOORS = 16  # ...if it is also below this many floors,
SILENT_BESIDE_OTHERS = 1e-3  # or below this share of the strongest input's
TINY = 0.25  # an input below this may be too small to move its output, as beside the 0.5 of a sigmoid


def _holds_along_the_step(function: VectorFunction, failed: Probe) -> bool:
    """Tell whether backward misses the measured slope where the samples were taken, too.

    Steps that dwarf the input measure the slope out there. It may be another, as when they change the order of a sort.
    """
    shift = float(failed.slopes.step.min()) * failed.direction
    try:
        ends = [function.at(function.point + way * shift) for way in (-1, 1)]
        if any(end.centre.size != failed.upstream.size for end in ends):
            return False
        mean = sum(dot(end.gradient(failed.upstream), failed.direction) for end in ends) / 2
    except Raised:
        return False
    return abs(mean - failed.numeric) > failed.gap / 2


class Survey:
    """What the probes so far have covered."""

    def __init__(
        self, function: VectorFunction, rng: np.random.Generator, sizes: StepSizes, lowest_precision: torch.dtype
    ) -> None:
        """`lowest_precision` is the narrowest dtype that the values pass through."""
        self.rng, self.sizes, self._lowest_precision = rng, sizes, lowest_precision
        self._loosest = max(DIFFERENCING[lowest_precision].loosest, function.precision.loosest, 8 * sizes.floor)
        count = len(function.inputs)
        self.blind = function.live.copy()  # the outputs that no probe has measured
        self._sensitivity = np.full(count, np.inf)  # to a wrong factor in each input's gradient
        self._silent = np.zeros(count, dtype=bool)  # backward gives no more than the noise
        self._zero = ~np.isin(np.arange(count), function.movable)  # and the differences could have shown more
        self._resolution = np.full(count, np.inf)  # the least error that would show, for a unit of upstream gradient
        self._strongest = 0.0  # the largest share of any input, for a unit of upstream gradient

    def run(self, function: VectorFunction, first: Array | None) -> Mismatch | None:
        """Probe all inputs together, and then again those whose share was too small to judge."""
        pending = function.movable
        upstream = function.random_upstream(self.rng) if first is None else first
        lead = function.gradient(upstream)
        for round_ in range(MAX_ROUNDS):
            for kind in ("aligned", "random", "relative")[: 2 if round_ else 3]:
                aligned = kind == "aligned"
                direction = function.direction(
                    self.rng, pending, relative=kind == "relative", along=lead if aligned else None
                )
                result = probe(
                    function, direction, upstream if aligned else self._other_upstream(function, upstream), self.sizes
                )
                if kind == "random" and not round_ and not result.mismatch:
                    others = reweighed(function, result, self.rng, self.sizes)
                    result = next((other for other in others if other.mismatch), result)
                if result.mismatch:
                    return Mismatch(function, result, self.sizes)
                self._record(function, result, pending, whole=round_ == 0, aligned=aligned)
                if round_ == 0 and aligned and self.blind[function.live].all():
                    return None
            pending = self._weak(pending)
            if self._silent[pending].all():
                break
        return self._run_tiny(function, upstream, lead) or self._run_silent(function, upstream, lead)

    def _weak(self, pending: list[int]) -> list[int]:
        goal = min(max(SHARP_ENOUGH * self.sizes.floor, WEAKER * self._sensitivity[pending].min()), self._loosest)
        weak = [i for i in pending if self._sensitivity[i] > goal]
        if len(weak) == len(pending) and not self._silent[weak].all():
            weak.remove(min(weak, key=lambda i: self._sensitivity[i]))
        return weak

    def _unjudged(self, function: VectorFunction) -> list[int]:
        return [i for i in function.movable if self._sensitivity[i] > self._loosest and not self._zero[i]]

    def _run_tiny(self, function: VectorFunction, upstream: Array, lead: Array) -> Mismatch | None:
        """Probe with steps of an absolute size, for the inputs whose own size is no guide."""
        chosen = [i for i in self._unjudged(function) if function.usual(i) < TINY]
        if not chosen:
            return None
        for along in (lead, None):
            sizes = replace(self.sizes, best=function.precision.start, steps=function.precision.steps)
            direction = function.direction(self.rng, chosen, along=along, least=1.0)
            result = probe(function, direction, upstream, sizes)
            # A long step can pass over a feature that is too small to show in the output. That leaves it flat.
            if result.mismatch and abs(result.numeric) > result.bound and _holds_along_the_step(function, result):
                return Mismatch(function, result, sizes)
            if not result.mismatch:
                self._record(function, result, chosen, whole=False, aligned=along is not None)
        return None

    def _run_silent(self, function: VectorFunction, upstream: Array, lead: Array) -> Mismatch | None:
        """Probe the inputs with no gradient to speak of alone, since the others' share would hide a small true one."""
        if not (chosen := [i for i in self._unjudged(function) if self._silent[i]]):
            return None
        # Random signs cancel in a mean over many elements. Growing them all, or raising them all, does not.
        leads = (None,) if self._lowest_precision == torch.float64 else (None, function.point, np.ones_like(lead))
        tight = True
        for along in leads:
            direction = function.direction(self.rng, chosen, along=along)
            far = function.direction(self.rng, chosen, along=direction, least=1.0)
            moves = np.abs([function.change(direction, -0.5), function.change(far, 1.0)])[:, function.live]
            if not moves.any() and not lead[direction != 0].any():
                continue
            sizes = (
                replace(self.sizes, target=np.inf) if self._lowest_precision == torch.float64 else replace(self.sizes)
            )
            result = probe(function, direction, function.random_upstream(self.rng), sizes)
            if result.mismatch:
                return Mismatch(function, result, sizes)
            variation = np.nan_to_num(moves).max(axis=0)
            # A gradient that is silent only because its input is tiny is not zero.
            negligible = norm(lead * far) <= NEGLIGIBLE * norm(upstream[function.live] * variation)
            tight = tight and (
                self._lowest_precision == torch.float64 or (negligible and self._is_tight(function, result, variation))
            )
        self._zero[chosen] = tight
        return None

    def _is_tight(self, function: VectorFunction, result: Probe, variation: Array) -> bool:
        """Tell whether a slope would have shown that is small beside what a long move does to the output."""
        narrow = DIFFERENCING[self._lowest_precision]
        rounding = epsilon(self._lowest_precision) * np.abs(function.centre) * 2.0 ** narrow.steps[0] / 2
        bound = np.maximum(result.slopes.bound, rounding)[function.live]
        moved = variation > 0
        return bool(moved.any() and (bound[moved] > narrow.loosest * variation[moved]).mean() <= BLIND_SHARE)

    def _other_upstream(self, function: VectorFunction, first: Array) -> Array:
        """Draw another. A single number gets the other sign, which it might otherwise never have."""
        drawn = function.random_upstream(self.rng)
        return np.copysign(drawn, -first) if drawn.size == 1 else drawn

    def run_apart(self, function: VectorFunction) -> Mismatch | None:
        """Probe each input alone, at this very point, where a jump in one of them blinds the joint probes."""
        if len(function.spans) == 1 or self.blind.mean() <= BLIND_SHARE:
            return None
        for i in function.movable[:MAX_APART]:
            direction = function.direction(self.rng, [i])
            result = probe(function, direction, function.random_upstream(self.rng), replace(self.sizes))
            if result.mismatch:
                return Mismatch(function, result, self.sizes)
        return None

    def _record(
        self, function: VectorFunction, result: Probe, chosen: Sequence[int], *, whole: bool, aligned: bool
    ) -> None:
        blind = unmeasured(function, result.slopes)
        if whole:
            self.blind = self.blind & blind if blind.size == self.blind.size else blind
        if blind[function.live].all() or not np.isfinite(result.threshold):
            return
        spans, sent = function.spans, float(np.abs(result.upstream).sum())
        shares = {i: abs(dot(result.gradient[spans[i]], result.direction[spans[i]])) for i in chosen}
        self._strongest = max(self._strongest, *(np.divide(share, sent) for share in shares.values()))
        for i, share in shares.items():
            self._sensitivity[i] = min(self._sensitivity[i], np.divide(result.threshold, share) if share else np.inf)
            self._resolution[i] = min(self._resolution[i], np.divide(result.threshold, sent))
            # A gradient below the bound may be backward's own rounding, or a real one under a large constant.
            rounding = max(NEGLIGIBLE, SILENT_FLOORS * self.sizes.floor) * max(
                1, (spans[i].stop - spans[i].start) / result.upstream.size
            )
            if aligned:
                self._silent[i] = share <= min(
                    SILENT_SHARE * result.bound, sent * max(rounding, SILENT_BESIDE_OTHERS * self._strongest)
                )

    def conclusion(self, function: VectorFunction) -> Agreement | Unresolved:
        """Say whether the probes, none of which failed, were sharp enough for a pass."""
        if self.blind.size == function.centre.size:
            for span in function.output_spans:
                if self.blind[span].sum() > BLIND_SHARE * (span.stop - span.start):
                    return Unresolved(Obstacle.NOT_SMOOTH)
        names, unjudged = function.subject.names, self._unjudged(function)
        is_wide = self._lowest_precision == torch.float64
        faint = [i for i in unjudged if is_wide and self._resolution[i] <= NEGLIGIBLE * self._strongest]
        judged = self._sensitivity[self._sensitivity <= self._loosest]
        exact = is_wide and judged.size == len(function.movable) and bool((judged < EXACT).all())
        sensitivity = float(judged.max()) if judged.size else None
        caveats = tuple(Caveat("faint input", names[i]) for i in faint[:1])
        agreement, dtype = Agreement(sensitivity, caveats, self.sizes, exact=exact), self._lowest_precision
        if not (weak := [i for i in unjudged if i not in faint]):
            return agreement
        left = tuple(Unmeasured(function, i, dtype, self._loosest) for i in weak)
        return Unresolved(Obstacle.NOISE, names[weak[0]], self._sensitivity[weak[0]], dtype, left, agreement)
