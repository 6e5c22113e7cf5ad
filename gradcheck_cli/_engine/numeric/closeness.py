"""Whether two runs gave the same outputs and gradients, up to rounding. `compare` is the one test of that."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Evaluation
from ..call.traced_run import TracedRun
from ..util.pieces import are_close, is_large
from ..util.precision import Array, norm
from ..util.tensors import element, is_inexact, position, to_array
from .tolerances import FAR, FAR_IN_ONE_ELEMENT

FLOOR_SHARE = 0.03  # of the largest gradient: the least that a smaller one is measured against
OUTPUT_FLOOR_SHARE = 0.01  # the same for outputs, which are sums of fewer terms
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
    floor = OUTPUT_FLOOR_SHARE * largest_rms(theirs.outputs)
    for output, a, b in zip(run.forward.outputs, ours.outputs, theirs.outputs, strict=False):
        yield TensorPair(
            "output", output.name, a, to_array(a), to_array(b.to(torch.complex128) if a.is_complex() else b), floor
        )


def gradient_pairs(run: TracedRun, ours: Evaluation, theirs: Evaluation) -> Iterator[TensorPair]:
    """Pair the gradients of two runs.

    A gradient whose true value is zero is all rounding, so it is measured against the others and the outputs.
    """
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
    """Return the largest root mean square, from a sample of each tensor."""
    samples = (t.detach().reshape(-1)[:: t.numel() // 4096 | 1] for t in tensors if t is not None)
    return max((rms(to_array(sample)) for sample in samples), default=0.0)


def _most(tensors: Sequence[Tensor]) -> int:
    return max((tensor.numel() for tensor in tensors), default=0)


def same_shapes(ours: Evaluation, theirs: Evaluation) -> bool:
    return [output.shape for output in ours.outputs] == [output.shape for output in theirs.outputs]


def all_pairs(run: TracedRun, ours: Evaluation, theirs: Evaluation) -> Iterator[TensorPair]:
    yield from output_pairs(run, ours, theirs)
    yield from gradient_pairs(run, ours, theirs)


class Noise(NamedTuple):
    """One sample of what rounding does: the same call as the expected one, rounded otherwise."""

    evaluation: Evaluation
    weight: float = 1.0


def compare(
    run: TracedRun,
    actual: Evaluation,
    expected: Evaluation,
    tolerance: float,
    noise: Iterable[Noise] = (),
    ceiling: float = math.inf,
) -> Difference | None:
    """Return the first output or gradient that differs by more than the tolerance, and by far more than the noise.

    The tolerance is relative to an element's size plus its tensor's. `noise` is drawn from only if that is exceeded,
    so it can be a generator of costly runs. It excuses no gap above `ceiling`, which is relative too.
    """
    if not same_shapes(actual, expected):
        ours, theirs = (float(sum(output.numel() for output in one.outputs)) for one in (actual, expected))
        return Difference("output", "the number of output elements", [], ours, theirs, 1, 1)
    if _are_identical(actual, expected) or are_large_and_close(actual, expected, tolerance):
        return None
    samples: list[Noise] | None = None
    for pair in all_pairs(run, actual, expected):
        if (difference := pair.difference(tolerance)) is None:
            continue
        if samples is None:
            samples = [sample for sample in noise if same_shapes(sample.evaluation, expected)]
        if _stands_out(run, pair, expected, samples) or pair.difference(tolerance + ceiling):
            return difference
    return None


def _are_identical(ours: Evaluation, theirs: Evaluation) -> bool:
    for a, b in zip((*ours.outputs, *ours.gradients), (*theirs.outputs, *theirs.gradients), strict=False):
        if a is None or b is None:
            if a is not b:
                return False
        elif (a.device, a.dtype) != (b.device, b.dtype) or not a.equal(b):
            return False
    return True


def are_large_and_close(actual: Evaluation, expected: Evaluation, tolerance: float) -> bool:
    """Tell whether large results agree beyond doubt, which takes no copy of them on the host."""
    pairs = list(zip((*actual.outputs, *actual.gradients), (*expected.outputs, *expected.gradients), strict=False))
    return is_large(a for a, _ in pairs) and all(
        a is b or (a is not None and b is not None and are_close(a, b, tolerance)) for a, b in pairs
    )


def _stands_out(run: TracedRun, pair: TensorPair, expected: Evaluation, samples: Sequence[Noise]) -> bool:
    """Tell whether the pair's gaps are far above those that the noise makes in the same tensor."""
    usual = largest = 0.0
    pairs_of = output_pairs if pair.role == "output" else gradient_pairs
    for evaluation, weight in samples:
        for other in pairs_of(run, evaluation, expected):
            if other.name == pair.name:
                gaps = weight * finite(other.gaps)
                usual, largest = max(usual, rms(gaps)), max(largest, float(gaps.max(initial=0)))
    return bool(rms(pair.gaps) > FAR * usual or pair.gaps.max(initial=0) > FAR_IN_ONE_ELEMENT * largest)


def tensors_differ(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compare two tensors that belong to no run. Integers have to be equal."""
    if actual.shape != expected.shape or actual.is_complex() != expected.is_complex():
        return True
    pair = TensorPair("output", "", actual, to_array(actual), to_array(expected), 0.0)
    return pair.difference(tolerance if is_inexact(actual) and is_inexact(expected) else 0.0) is not None


def exact_difference(ours: Sequence[tuple[str, Tensor]], theirs: Sequence[tuple[str, Tensor]]) -> Difference | None:
    """Compare outputs that are integers or booleans, and have the same shapes."""
    for (name, a), (_, b) in zip(ours, theirs, strict=False):
        if a.shape == b.shape and (
            found := TensorPair("output", name, a, to_array(a), to_array(b), 0.0).difference(0.0)
        ):
            return found
    return None
