"""Whether two runs gave the same outputs and gradients, up to rounding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Evaluation
from ..call.traced_run import TracedRun
from ..util.precision import Array, norm
from ..util.tensors import element, position, to_array

FLOOR_SHARE = 0.03  # of the largest gradient: the least that a smaller one is measured against
CANCELLED = 1e-6  # float64's rounding of terms that cancel is a billionth of float32's


@dataclass(frozen=True)
class Difference:
    role: str  # output or gradient
    name: str
    index: list[int]
    ours: float
    theirs: float
    count: int  # of the elements that differ
    size: int

    @property
    def what(self) -> str:
        return self.name if self.role == "output" else f"the gradient of {self.name}"

    def evidence(self, ours: str, theirs: str) -> dict[str, Any]:
        where = element(self.name, self.index)
        return {self.role: where, ours: self.ours, theirs: self.theirs, "differing": f"{self.count} of {self.size}"}


@dataclass(frozen=True)
class TensorPair:
    """One output or gradient of two runs."""

    role: str
    name: str
    shaped: Tensor
    ours: Array
    theirs: Array
    floor: float  # a magnitude to measure against, in case the true values are all zero

    @property
    def gaps(self) -> Array:
        same = (self.ours == self.theirs) | (np.isnan(self.ours) & np.isnan(self.theirs))
        return np.where(same, 0, np.nan_to_num(np.abs(self.ours - self.theirs), nan=np.inf, posinf=np.inf))

    @property
    def scale(self) -> float:
        return max(rms(self.theirs), self.floor)

    def difference(self, tolerance: float, slack: float = 0.0) -> Difference | None:
        gaps = self.gaps
        beyond = gaps > tolerance * (np.abs(finite(self.theirs)) + self.scale) + slack
        if not beyond.any():
            return None
        worst = int(np.argmax(gaps * beyond if np.isfinite(gaps).all() else np.isinf(gaps)))
        values = float(self.ours[worst]), float(self.theirs[worst])
        return Difference(self.role, self.name, position(worst, self.shaped), *values, int(beyond.sum()), gaps.size)


def finite(values: Array) -> Array:
    return values if math.isfinite(values.sum()) else np.where(np.isfinite(values), values, 0)


def rms(values: Array) -> float:
    return norm(finite(values)) / math.sqrt(values.size) if values.size else 0.0


def output_pairs(run: TracedRun, ours: Evaluation, theirs: Evaluation) -> Iterator[TensorPair]:
    floor = 0.01 * largest_rms(theirs.outputs)
    for output, a, b in zip(run.forward.outputs, ours.outputs, theirs.outputs, strict=False):
        yield TensorPair(
            "output", output.name, a, to_array(a), to_array(b.to(torch.complex128) if a.is_complex() else b), floor
        )


def gradient_pairs(run: TracedRun, ours: Evaluation, theirs: Evaluation) -> Iterator[TensorPair]:
    """A gradient whose true value is zero is all rounding, so it is measured against the others and the outputs."""
    inputs = run.subject.inputs
    upstream, largest = largest_rms(run.upstream), largest_rms(theirs.gradients)
    reach = largest_rms(ours.outputs) * upstream / (largest_rms(inputs) or 1.0)
    floor = max(FLOOR_SHARE * largest, FLOOR_SHARE * reach / max(1.0, _most(inputs) / max(_most(ours.outputs), 1)))
    if largest < CANCELLED * largest_rms(ours.gradients):  # all that is left is the upstream's scale
        floor = max(floor, FLOOR_SHARE * upstream)
    for name, value, a, b in zip(run.subject.names, inputs, ours.gradients, theirs.gradients, strict=False):
        if a is not None or b is not None:
            first, second = (to_array(torch.zeros_like(value) if g is None else g) for g in (a, b))
            yield TensorPair("gradient", name, value, first, second, floor)


def largest_rms(tensors: Sequence[Tensor | None]) -> float:
    """The largest root mean square, from a sample of each tensor."""
    samples = (t.detach().reshape(-1)[:: t.numel() // 4096 | 1] for t in tensors if t is not None)
    return max((rms(to_array(sample)) for sample in samples), default=0.0)


def _most(tensors: Sequence[Tensor]) -> int:
    return max((tensor.numel() for tensor in tensors), default=0)


def same_shapes(ours: Evaluation, theirs: Evaluation) -> bool:
    return [output.shape for output in ours.outputs] == [output.shape for output in theirs.outputs]


def first_difference(run: TracedRun, ours: Evaluation, theirs: Evaluation, tolerance: float) -> Difference | None:
    if not same_shapes(ours, theirs):
        sizes = (float(sum(output.numel() for output in evaluated.outputs)) for evaluated in (ours, theirs))
        return Difference("output", "the number of output elements", [], next(sizes), next(sizes), 1, 1)
    pairs = zip((*ours.outputs, *ours.gradients), (*theirs.outputs, *theirs.gradients), strict=False)
    if all(
        a is b or (a is not None and b is not None and a.device == b.device and a.dtype == b.dtype and a.equal(b))
        for a, b in pairs
    ):
        return None
    for pairs_of in (output_pairs, gradient_pairs):
        for pair in pairs_of(run, ours, theirs):
            if difference := pair.difference(tolerance):
                return difference
    return None
