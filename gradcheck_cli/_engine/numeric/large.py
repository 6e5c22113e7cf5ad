"""The first look at a large call. It can agree, and otherwise leaves the call to the full measurement.

That one takes nine samples for each slope so as to bound its error, and holds them all on the host. A pass needs no
such bound: if a plain central difference meets backward within what correct code may be off by, there was no error to
allow for. So this makes the same probes with two samples each, and keeps every tensor on its own device.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Raised, RepeatableCall
from ..call.traced_run import TracedRun
from ..util.pages import contiguous_copy, fresh
from ..util.pieces import dot_and_norm, is_large, pieces, random_factors, sample_of, usual_size
from ..util.precision import DIFFERENCING
from ..util.tensors import is_finite
from .judgements import Agreement
from .points import Direction, Points
from .probe import MAX_WEIGHT, StepSizes
from .survey import MAX_ROUNDS, SHARP_ENOUGH
from .vector import MAX_OUTPUTS_APART

_PRECISION = DIFFERENCING[torch.float64]
STEP = 2.0**-_PRECISION.start
# An output whose two one-sided slopes differ by this share of its size has passed a kink. Curvature makes it STEP.
BENT = 1e-3
FEW_BENT = 1e-3  # the share of the outputs that one probe may leave to the others

Kind = Literal["aligned", "random", "relative"]


class _NotPlain(Exception):
    """The two samples do not show agreement, which is no verdict."""


def suits(run: TracedRun, subject: RepeatableCall) -> bool:
    """Tell whether the call is large, real and finite, and free to move in every direction."""
    tensors = (*subject.inputs, *run.evaluation.outputs)
    is_free = subject.hold is None and not (subject.frozen or subject.symmetric or subject.noise)
    is_plain = all(tensor.numel() and not tensor.is_complex() for tensor in tensors)
    return is_large(tensors) and is_free and is_plain and subject.has_float64 and all(map(is_finite, tensors))


def agreement(
    run: TracedRun, subject: RepeatableCall, centre: Sequence[Tensor], rng: np.random.Generator, floor: float
) -> Agreement | None:
    """Probe all outputs together and then each alone. `subject` is the run's call in float64, and gave `centre`."""
    floor, kept = max(floor, _PRECISION.floor), [i for i in range(len(centre)) if i not in subject.left_out]
    if not 0 < len(kept) <= MAX_OUTPUTS_APART:
        return None
    points = Points.of(subject, run.subject.inputs)
    try:
        found = _Look(subject, points, centre, rng, floor).survey(run.upstream, run.evaluation.gradients)
        for alone in kept if len(kept) > 1 else ():
            apart = replace(subject, left_out=frozenset(range(len(centre))) - {alone})
            lead = apart.evaluate(run.upstream, points.at({}, 0.0)).gradients
            found += _Look(apart, points, centre, rng, floor).survey(run.upstream, lead)
    except (_NotPlain, Raised):
        return None
    finally:
        points.give_back()
    return Agreement(max(found), (), replace(StepSizes.of(_PRECISION), floor=floor), exact=True) if found else None


def slope_beside_gradient(
    run: TracedRun, subject: RepeatableCall, rng: np.random.Generator, least_balance: float
) -> tuple[float, float, float] | None:
    """Return the slope along the signs of the run's gradient, the gradient's own, and the length of its terms.

    The steps of inputs with a large gradient are shortened, to `least_balance` at most, lest they drown the others.
    """
    # The inputs are widened as they are moved, so no copy of them is kept in float64.
    wide = subject.with_inputs([value.new_empty(0) for value in subject.inputs]).upcast_inputs(torch.float64)
    look, gradients = _Look(wide, Points(subject.inputs), run.evaluation.outputs, rng, 0.0), run.evaluation.gradients
    direction = look.direction(range(len(gradients)), "aligned", gradients)
    terms = {i: dot_and_norm(gradient, direction[i]) for i, gradient in enumerate(gradients) if gradient is not None}
    shares = [length for _, length in terms.values()]
    least = max(min(filter(None, shares), default=0.0), least_balance * max(shares, default=0.0))
    for i, (total, length) in terms.items():
        factor = 2.0 ** round(np.log2(least / length)) if length > least else 1.0
        direction[i].mul_(factor)
        terms[i] = total * factor, length * factor
    try:
        ahead, behind = look.outputs_around(direction)
    except (_NotPlain, Raised):
        return None
    numeric = sum(dot_and_norm(ahead[i].sub_(behind[i]), run.upstream[i])[0] for i in ahead) / (2 * STEP)
    return numeric, sum(total for total, _ in terms.values()), float(np.linalg.norm([n for _, n in terms.values()]))


class _Look:
    def __init__(
        self, subject: RepeatableCall, points: Points, centre: Sequence[Tensor], rng: np.random.Generator, floor: float
    ) -> None:
        self._subject, self._points, self._centre, self._rng, self._floor = subject, points, centre, rng, floor
        self._unseen: dict[int, set[int]] = {}  # of each output, the elements that every probe has found bent

    def survey(self, upstream: Sequence[Tensor], lead: Sequence[Tensor | None]) -> list[float]:
        """Return the sensitivity for each input that has a gradient. `lead` is the gradient for that `upstream`."""
        pending = [i for i, gradient in enumerate(lead) if gradient is not None and gradient.any()]
        self._require_constant([i for i in range(len(lead)) if i not in pending])
        found: dict[int, float] = {}
        for round_ in range(MAX_ROUNDS):
            if not pending:
                break
            sensitivities = self._probe(self.direction(pending, "aligned", lead), upstream)
            self._probe(self.direction(pending, "random"), [self._opposite(own) for own in upstream])
            if not round_:
                self._probe(self.direction(pending, "relative"))
            found |= {i: value for i, value in sensitivities.items() if value <= SHARP_ENOUGH * self._floor}
            pending = [i for i in pending if i not in found]
        if pending or any(self._unseen.values()):
            raise _NotPlain
        return list(found.values())

    def _opposite(self, upstream: Tensor) -> Tensor | None:
        """Give a single number the other sign and a size above 1, which it might never draw. None means random."""
        return torch.full_like(upstream, -1.5).copysign_(-upstream) if upstream.numel() == 1 else None

    def direction(
        self, chosen: Sequence[int], kind: Kind, lead: Sequence[Tensor | None] = (), least: float = 0.0
    ) -> Direction:
        """Draw one as `VectorFunction.direction` does."""
        direction = {}
        for i in chosen:
            value, signs = self._points.inputs[i], lead[i] if kind == "aligned" else None
            usual = max(usual_size(value) or 1.0, least)
            direction[i] = fresh(value.shape, torch.float32, value.device)
            for piece, own, along in pieces(direction[i], value, value if signs is None else signs):
                factors, size = random_factors(self._rng, piece), own.float().abs()
                if signs is not None:
                    factors = torch.where(along * factors < 0, -factors, factors)
                scale = size.masked_fill_(size == 0, usual) if kind == "relative" else size.clamp_(min=usual)
                piece.copy_(factors.mul_(scale))
        return direction

    def outputs_around(self, direction: Direction) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Return the outputs one step ahead, as copies that may be written to, and those one step behind."""
        ahead = {i: contiguous_copy(output) for i, output in self._outputs_at(direction, STEP).items()}
        return ahead, self._outputs_at(direction, -STEP)

    def _outputs_at(self, direction: Direction, distance: float) -> dict[int, Tensor]:
        """Return the outputs that count, at a moved point."""
        outputs = self._subject.evaluate(None, self._points.at(direction, distance)).outputs
        if [output.shape for output in outputs] != [output.shape for output in self._centre]:
            raise _NotPlain
        return {i: output.double() for i, output in enumerate(outputs) if i not in self._subject.left_out}

    def _require_constant(self, chosen: Sequence[int]) -> None:
        """An input with no gradient at all must not change any output, even by a long move."""
        for distance, least in ((-0.5, 0.0), (1.0, 1.0)) if chosen else ():
            outputs = self._outputs_at(self.direction(chosen, "random", least=least), distance)
            if not all(output.equal(self._centre[i].double()) for i, output in outputs.items()):
                raise _NotPlain

    def _probe(self, direction: Direction, upstream: Sequence[Tensor | None] = ()) -> dict[int, float]:
        """Compare backward with the slope, and return the relative error in each input's share that would show."""
        numeric, weighted = self._weighted_slope(direction, upstream)
        # `evaluate` would keep copies of the outputs and of `weighted`.
        with self._subject.entered(self._points.at({}, 0.0)) as invocation:
            gradients = invocation.backward(invocation.forward(), weighted)
        terms = {i: dot_and_norm(own, step) for i, step in direction.items() if (own := gradients[i]) is not None}
        analytic = sum(total for total, _ in terms.values())
        allowed = self._floor * (abs(analytic) + float(np.linalg.norm([length for _, length in terms.values()])))
        if not abs(analytic - numeric) <= allowed < np.inf:
            raise _NotPlain
        return {i: (allowed + abs(analytic - numeric)) / abs(total) for i, (total, _) in terms.items() if total}

    def _weighted_slope(self, direction: Direction, upstream: Sequence[Tensor | None]) -> tuple[float, list[Tensor]]:
        """Return an upstream gradient under which small outputs count as much as large ones, and the slope for it."""
        ahead, behind = self.outputs_around(direction)
        weighted, numeric = (
            [ahead[i] if i in ahead else torch.zeros_like(own) for i, own in enumerate(self._centre)],
            0.0,
        )
        for i in ahead:
            change = (sample_of(ahead[i]) - sample_of(behind[i])).abs() / (2 * STEP)
            usual, bent = usual_size(change + sample_of(self._centre[i]).abs()) or 1.0, set[int]()
            given, start = upstream[i] if upstream else None, 0
            tensors = ahead[i], behind[i], self._centre[i], ahead[i] if given is None else given
            for up, down, centre, own in pieces(*tensors):
                bend = (up + down).sub_(centre, alpha=2).abs_()
                slope = (up - down).div_(2 * STEP)
                size = slope.abs().add_(centre.abs())
                size.masked_fill_(slope == 0, usual).clamp_(min=usual / MAX_WEIGHT)
                is_bent = bend > size * (BENT * STEP)
                torch.div(random_factors(self._rng, up) if given is None else own, size, out=up)
                up.mul_(usual).masked_fill_(is_bent, 0)
                bent.update(is_bent.nonzero().flatten().add_(start).tolist())
                numeric, start = numeric + float(slope.dot(up)), start + len(up)
                if len(bent) > FEW_BENT * ahead[i].numel():
                    raise _NotPlain
            self._unseen[i] = bent & self._unseen.get(i, bent)
        return numeric, weighted
