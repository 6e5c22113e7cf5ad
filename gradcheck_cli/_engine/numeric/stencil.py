"""The slope of each output along one direction, with a bound on its error, from nine evenly spaced samples.

A quartic is fitted to the samples. Its linear term is the slope. What the fit leaves over has four degrees of freedom,
and holds everything that could spoil that slope: rounding noise, higher derivatives, kinks and jumps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..util.precision import Array, dot, norm, typical

OFFSETS = (-4, -3, -2, -1, 1, 2, 3, 4)  # in steps; the ninth sample is the centre


def _weights() -> Array:
    """Return one row of weights for the slope and four for the residual, to apply to differences from the centre."""
    powers = np.vander(np.array([*OFFSETS, 0], dtype=float), increasing=True)
    residual = np.linalg.qr(powers)[0][:, 5:].T / 2  # halved, so that the norm of the four is a standard deviation
    return np.vstack([np.linalg.pinv(powers[:, :5])[1], residual])[:, :-1]


WEIGHTS = _weights()

# The slope's error, in standard deviations of the residual: 0.34 for white noise, 1.1 for a fifth derivative,
# and at most 4.6 for a kink at or near the centre.
COVER = 5.0
# The same, in half units of the last place: three standard deviations of what rounding the outputs does.
ROUNDING_COVER = 0.5
# A residual above this share of the samples' spread means that the quartic does not describe them at all...
UNRESOLVED_SHARE = 0.02
# ...unless it is this small beside the values themselves, which is a constant output computed in float32.
NOISE_SHARE = 1e-5
DUST_SLOPE = 1e-2
ROUGH = 16  # a residual of this many times the rounding is not the dtype's
ALIASED = 32  # how many times smoother than the fine samples the coarse ones may be


@dataclass(frozen=True)
class Slopes:
    """The slope of each output element along one direction, and how well it is known."""

    value: Array
    bound: Array  # infinite where the samples say nothing
    scatter: Array  # what the bound would be, were the samples to be believed
    step: Array
    residual: Array  # (4, elements), in the units of `value`; zero where rounding explains it
    flat: Array  # the nine samples were equal, or zero but for rounding
    rough: Array  # the bound comes from the residual, and not from the dtype's rounding

    def where(self, chosen: Array, other: "Slopes") -> "Slopes":
        """Return these slopes, with the other's in the chosen elements."""
        return Slopes(
            *(np.where(chosen, theirs, ours) for ours, theirs in zip(self._parts(), other._parts(), strict=True))
        )

    def _parts(self) -> tuple[Array, ...]:
        return self.value, self.bound, self.scatter, self.step, self.residual, self.flat, self.rough

    def project(self, upstream: Array) -> tuple[float, float]:
        """Return the slope of `upstream · outputs` and its bound.

        Rounding errors are independent and add in quadrature. Errors that the outputs share add up in full, and show in
        the projected residual.
        """
        known = np.isfinite(self.bound)
        if not known.all() and upstream[~known].any():
            return 0.0, np.inf
        independent = norm(np.where(known, self.bound, 0) * upstream)
        shared = COVER * norm(np.einsum("km,m->k", self.residual, upstream))
        return dot(self.value, upstream), max(independent, shared)


def fit(centre: Array, differences: Array, step: float, spans: Sequence[slice], epsilons: Sequence[float]) -> Slopes:
    """Fit the quartic to the samples, and return the slopes with their bounds.

    `differences` holds the outputs at each of `OFFSETS`, less `centre`. `spans` are the output tensors.
    """
    spread = np.maximum(differences.max(axis=0), -differences.min(axis=0))
    sampled = np.isfinite(spread)
    known = sampled.copy()
    if not known.all():
        differences, spread, centre = (np.where(known, part, 0) for part in (differences, spread, centre))
    fitted = np.einsum("kp,pm->km", WEIGHTS, differences)
    deviation = np.sqrt(np.einsum("km,km->m", fitted[1:], fitted[1:]))
    flat, size = (spread == 0) & known, np.abs(centre) + spread
    erratic = deviation > UNRESOLVED_SHARE * spread
    levels = [typical(size[span]) for span in spans]
    overall = max(levels) if max(levels) > NOISE_SHARE else 1.0
    bound, rough = np.empty_like(size), np.zeros_like(flat)
    for span, epsilon, level in zip(spans, epsilons, levels, strict=True):
        rounding, noise = epsilon / 2 * size[span], max(NOISE_SHARE, 4 * epsilon)
        # Four degrees of freedom can be small by luck, so the rest of the tensor sets a floor.
        excess = np.maximum(np.maximum(deviation[span], typical(deviation[span], 0.25)) - rounding, 0)
        bound[span] = ROUNDING_COVER * rounding + COVER * excess
        # An output that is zero but for rounding is as good as constant. Its error is that of the terms that cancelled.
        # A kink at zero is small too, but as large as the step.
        dust = erratic[span] & (size[span] < min(noise, NOISE_SHARE * 10, DUST_SLOPE * step) * overall) & known[span]
        flat[span] |= dust
        if flat[span].any():
            cancelled = overall if level < noise * overall else level
            floor = typical(bound[span][~flat[span]]) or epsilon * cancelled
            bound[span] = np.where(flat[span], np.maximum(bound[span], floor), bound[span])
        rough[span] = ~dust & (deviation[span] > ROUGH * np.maximum(rounding, epsilon * level))
        known[span] &= dust | ~erratic[span] | (deviation[span] <= noise * np.maximum(size[span], level))
    fitted /= step
    fitted[1:] *= known & (deviation > bound / (2 * COVER))
    scatter = np.where(sampled, bound / step, np.inf)
    return Slopes(
        fitted[0], np.where(known, scatter, np.inf), scatter, np.array(step), fitted[1:], flat, rough | ~known
    )


def merge(fine: Slopes, coarse: Slopes) -> Slopes:
    """Keep the better of two step sizes for each element.

    Where they contradict each other the fine one is right, since that is what a derivative is. The exception is a
    fine one that saw no change at all: its step was too small to register. A coarse one that is much smoother than the
    fine one has been aliased.
    """
    agree = np.abs(fine.value - coarse.value) <= 2 * (fine.scatter + coarse.bound)
    agree &= np.isinf(fine.scatter) | (ALIASED * coarse.bound * coarse.step >= fine.scatter * fine.step)
    unseen = fine.flat & (np.abs(coarse.value) > 4 * coarse.bound)
    return fine.where((agree & (coarse.bound < fine.bound) & ~(fine.flat & coarse.flat)) | unseen, coarse)
