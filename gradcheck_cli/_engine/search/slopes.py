"""How forward behaves around a variant, which says whether a finding there is backward's fault."""

import contextlib
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch

from ..call.repeatable import Raised, RepeatableCall
from ..util.precision import Array, signs
from ..util.tensors import from_array, laid_out_like, to_array
from .mutations import Invalid, Variant
from .variants import VariantRunner

Slope = Literal["smooth", "kinked", "infinite"]

FEW = 0.02  # of the outputs: no more than these lie so near to a step that a small move crosses it
LONG_STEP, SHORT_STEP = 1e-6, 1e-8  # in float64. The slope of a root at zero is ten times larger for the short one
STEEPER = 3.0
MIN_ROUNDINGS = 8  # times the dtype's epsilon: the shortest move by which to see that forward is flat
SAME_SLOPE = 1e-3  # between the two sides, with room for the curvature


def is_stepped(runner: VariantRunner, variant: Variant) -> bool:
    """Tell whether forward depends on some input, and yet is flat around its value."""
    with contextlib.suppress(Invalid, Raised), runner.staged(variant) as staged:
        subject = staged.subject
        directions = _directions(subject, runner.example.rng("steps"))
        step = max(MIN_ROUNDINGS * torch.finfo(subject.dtype).eps, 10 * LONG_STEP)
        for moving in directions:
            alone = [direction if direction is moving else np.zeros_like(direction) for direction in directions]
            centre, near, far = (_outputs_at(subject, alone, distance) for distance in (0, step, 2))
            if centre.shape == near.shape and np.mean(centre != near) < FEW and not np.array_equal(centre, far):
                return True
    return False


def slope_at(runner: VariantRunner, variant: Variant) -> Slope:
    """Tell how forward behaves around a variant whose gradient is not finite."""
    with contextlib.suppress(Invalid, Raised), runner.staged(variant) as staged:
        subject = staged.subject.upcast_inputs(torch.float64)
        directions = _directions(subject, runner.example.rng("slope"))
        centre, steps = _outputs_at(subject, directions, 0), (LONG_STEP, SHORT_STEP, -SHORT_STEP)
        quotients = [(_outputs_at(subject, directions, step) - centre) / step for step in steps]
        if any(quotient.shape != centre.shape for quotient in quotients):
            return "kinked"
        far, near, other = (np.where(np.isfinite(centre), quotient, 0) for quotient in quotients)
        noise = LONG_STEP * (1 + np.nan_to_num(abs(centre), posinf=0).max(initial=0))
        steepest = min(STEEPER * abs(far).max(initial=0) + noise, torch.finfo(staged.subject.dtype).max)
        if not all((abs(quotient) <= steepest).all() for quotient in (near, other)):
            return "infinite"
        return "smooth" if (abs(near - other) <= SAME_SLOPE * abs(near) + noise).all() else "kinked"
    return "kinked"


def _directions(subject: RepeatableCall, rng: np.random.Generator) -> list[Array]:
    """Draw a move for each input, of about the size of its typical element."""
    directions = []
    for value in subject.inputs:
        sizes = abs(to_array(value))
        finite = np.isfinite(sizes)
        typical = float(np.median(sizes[finite])) if finite.any() else 0.0
        directions.append((typical or 1.0) * rng.uniform(0.5, 1, sizes.size) * signs(rng, sizes.size) * finite)
    return directions


def _outputs_at(subject: RepeatableCall, directions: Sequence[Array], step: float) -> Array:
    moved = [
        laid_out_like(value, value + from_array(step * direction, value).to(value.dtype).to(value.device))
        for value, direction in zip(subject.inputs, directions, strict=True)
    ]
    return np.concatenate([[], *map(to_array, subject.evaluate(fresh_inputs=moved).outputs)])
