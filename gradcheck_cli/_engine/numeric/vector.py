"""A subject seen as a map between two flat float64 vectors."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Raised, RepeatableCall
from ..devices import fits_in_memory
from ..util.precision import DIFFERENCING, Array, epsilon, signs, smallest, typical
from ..util.tensors import from_array, laid_out_like, real_size, to_array
from .stencil import OFFSETS, Slopes, fit

MAX_OUTPUTS_APART = 16
INPUT_BYTES, OUTPUT_BYTES = 120, 250  # of the host's memory that a measurement takes for each element, at its peak


def has_room(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    needed = INPUT_BYTES * sum(map(real_size, inputs)) + OUTPUT_BYTES * sum(map(real_size, outputs))
    return fits_in_memory(needed, torch.device("cpu"))


def spans_of(tensors: Sequence[Tensor]) -> list[slice]:
    ends = list(itertools.accumulate(map(real_size, tensors), initial=0))
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


def flatten(tensors: Sequence[Tensor]) -> Array:
    return np.concatenate([to_array(tensor) for tensor in tensors] or [np.zeros(0)])


class VectorFunction:
    def __init__(self, subject: RepeatableCall, native: RepeatableCall | None = None) -> None:
        """Evaluate the subject at its own inputs.

        With `native`, backward runs in the dtypes of that subject, and only the differences are in this one.
        """
        self.native = native
        self.source, self.subject = subject, subject.with_fresh_holds()
        self.inputs = subject.inputs
        self.spans = spans_of(self.inputs)
        self.precision = DIFFERENCING[subject.dtype]
        self.point = flatten(self.inputs)
        self._all_outputs = self.subject.evaluate().outputs
        self.free = self.constrained(np.ones_like(self.point), mirror=False) != 0  # the elements that may move
        self._select()

    def _select(self) -> None:
        self._kept = [i for i in range(len(self._all_outputs)) if i not in self.subject.left_out]
        self.outputs = [self._all_outputs[i] for i in self._kept]
        self.output_spans = spans_of(self.outputs)
        self.centre = flatten(self.outputs)
        self.live = np.isfinite(self.centre)  # a -inf that masks an output has no slope

    def tensors_at(self, point: Array) -> list[Tensor]:
        pairs = zip(self.inputs, self.spans, strict=True)
        return [laid_out_like(value, from_array(point[span], value)) for value, span in pairs]

    def at(self, point: Array) -> "VectorFunction":
        return VectorFunction(self.source.with_inputs(self.tensors_at(point)), self.native)

    def _moved(self, direction: Array, distance: float) -> list[Tensor]:
        moved = []
        for value, span in zip(self.inputs, self.spans, strict=True):
            fresh = torch.add(from_array(self.point[span], value), from_array(direction[span], value), alpha=distance)
            moved.append(fresh.to(value.device, value.dtype) if value.is_contiguous() else laid_out_like(value, fresh))
        return moved

    def change(self, direction: Array, distance: float) -> Array:
        """Return how the outputs change. NaN where the moved point is outside the domain or changes their shapes."""
        try:
            outputs = self.subject.evaluate(None, self._moved(direction, distance)).outputs
        except Raised:
            outputs = []
        if [output.shape for output in outputs] != [output.shape for output in self._all_outputs]:
            return np.full_like(self.centre, np.nan)
        change = flatten([outputs[i] for i in self._kept])
        change -= self.centre
        return change

    def slopes(self, direction: Array, exponent: int) -> Slopes:
        step = 2.0**-exponent
        differences = np.empty((len(OFFSETS), self.centre.size))
        for row, offset in zip(differences, OFFSETS, strict=True):
            row[:] = self.change(direction, offset * step)
        slopes = fit(self.centre, differences, step, self.output_spans, [epsilon(o.dtype) for o in self.outputs])
        noise = self.subject.noise
        return replace(slopes, bound=slopes.bound + noise, scatter=slopes.scatter + noise) if noise else slopes

    def upstream_tensors(self, upstream: Array) -> list[Tensor]:
        tensors = [torch.zeros(output.shape, dtype=output.dtype, device="cpu") for output in self._all_outputs]
        for i, span in zip(self._kept, self.output_spans, strict=True):
            tensors[i].copy_(from_array(upstream[span], tensors[i]))
        return tensors

    def flat_upstream(self, tensors: Sequence[Tensor]) -> Array:
        """Flatten upstream gradients, rounded to the outputs' dtypes so that backward gets exactly these numbers."""
        return np.where(self.live, flatten([tensors[i].to(self._all_outputs[i].dtype) for i in self._kept]), 0)

    def rounded(self, upstream: Array) -> Array:
        return self.flat_upstream(self.upstream_tensors(upstream))

    def gradient(self, upstream: Array, by: RepeatableCall | None = None) -> Array:
        """Run backward, and return the flat gradient.

        `by` is another way to run the same call, and is moved to this point.
        """
        subject = self.subject
        if (other := by or self.native) is not None:
            pairs = zip(other.inputs, self.inputs, strict=True)
            moved = other.with_inputs([laid_out_like(own, value) for own, value in pairs])
            subject = replace(moved, left_out=subject.left_out, sends_zeros=subject.sends_zeros).with_fresh_holds()
        flat = np.zeros_like(self.point)
        for span, gradient in zip(self.spans, subject.evaluate(self.upstream_tensors(upstream)).gradients, strict=True):
            if gradient is not None:
                flat[span] = to_array(gradient)
        return flat

    def underflow(self, direction: Array) -> float:
        """Return what the gradient along a direction loses where its elements are too small for float16."""
        pairs = zip((self.native or self.subject).inputs, self.spans, strict=True)
        return sum(
            smallest(value.dtype) * float(np.abs(direction[span]).sum()) / 2
            for value, span in pairs
            if value.dtype == torch.float16
        )

    @property
    def movable(self) -> list[int]:
        return [i for i, span in enumerate(self.spans) if self.free[span].any()]

    def usual(self, index: int) -> float:
        """Return the typical magnitude of an input's elements."""
        return typical(np.abs(self.point[self.spans[index]])) or 1.0

    @property
    def kept(self) -> list[int]:
        """Return the places of its outputs among all that the call returns."""
        return self._kept

    def outputs_apart(self) -> Iterator["VectorFunction"]:
        """Yield the function with one output at a time, and the others unused. Past a limit, they go in groups."""
        if len(self._kept) <= 1:
            return
        for group in np.array_split(self._kept, min(len(self._kept), MAX_OUTPUTS_APART)):
            alone = copy.copy(self)
            left_out = frozenset(range(len(self._all_outputs))) - set(group.tolist())
            alone.source, alone.subject = (replace(s, left_out=left_out) for s in (self.source, self.subject))
            alone._select()
            yield alone

    def sending_zeros(self) -> "VectorFunction":
        return VectorFunction(replace(self.source, sends_zeros=True), self.native)

    def random_upstream(self, rng: np.random.Generator) -> Array:
        size = self.centre.size
        return self.rounded(rng.uniform(0.5, 1.5, size) * signs(rng, size))

    def direction(
        self,
        rng: np.random.Generator,
        chosen: Sequence[int],
        *,
        relative: bool = False,
        along: Array | None = None,
        least: float = 0.0,
    ) -> Array:
        """Draw a random direction in the chosen inputs, with the signs of `along` where that has any.

        Each element moves by about its own magnitude, and unless `relative`, by at least its tensor's typical one
        and by at least `least`.
        It is a short multiple of a power of two, so that the step really taken is the step intended.
        """
        direction, levels = np.zeros_like(self.point), 2**self.precision.bits
        for i in chosen:
            span = self.spans[i]
            magnitude = np.abs(self.point[span])
            usual = max(self.usual(i), least)
            scale = np.where(magnitude > 0, magnitude, usual) if relative else np.maximum(magnitude, usual)
            multiple = rng.integers(levels, 2 * levels, scale.size, dtype=np.int8) * signs(rng, scale.size)
            if along is not None:
                multiple[along[span] * multiple < 0] *= -1
            direction[span] = np.ldexp(multiple / (2.0 * levels), np.frexp(scale)[1]) * np.isfinite(scale)
        return self.constrained(direction)

    def constrained(self, direction: Array, *, mirror: bool = True) -> Array:
        """Mirror the lower triangle of each symmetric input, and leave frozen elements alone. In place."""
        for i, mask in self.subject.frozen.items():
            direction[self.spans[i]][mask] = 0
        if not mirror:
            return direction
        for i in self.subject.symmetric:
            matrix = from_array(direction[self.spans[i]], self.inputs[i])
            lower = matrix.tril(-1)
            diagonal = torch.diag_embed(matrix.diagonal(dim1=-2, dim2=-1).real)
            direction[self.spans[i]] = to_array(lower + lower.mH + diagonal)
        return direction

    def perturbed(
        self, rng: np.random.Generator, distance: float, along: Array | None = None, side: Array | None = None
    ) -> "VectorFunction | None":
        """Return the function at a nearby point that is off every kink and tie, and still inside the domain.

        With `along`, only the inputs that it moves are nudged: another may be a label, which must stay exact.
        `side` gives the way in which to move each element.
        """
        magnitude = np.where(np.isfinite(self.point), np.abs(self.point), 0)
        usual = np.concatenate([np.full(s.stop - s.start, typical(magnitude[s]) or 1.0) for s in self.spans])
        shift = distance * rng.uniform(0.25, 1, magnitude.size) * np.where(magnitude > 0, magnitude, usual)
        for span in self.spans:
            shift[span] *= along is None or along[span].any()
        zero, outward = self.point == 0, np.sign(self.point)
        # In any direction; else inward, as for probabilities; else outward; else with the zeros left alone.
        first = signs(rng, magnitude.size) if side is None else side
        for way in (first, zero - outward, zero + outward, -outward):
            try:
                other = self.at(self.point + self.constrained(shift * way))
            except Raised:
                continue
            if other.centre.size != self.centre.size:
                if other.live.all():
                    return other
            elif other.live[self.live].all():
                return other
        return None
