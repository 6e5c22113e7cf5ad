"""What a right gradient has to give: a few measured slopes for each input, against which one backward is held."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ..call.repeatable import Raised, RepeatableCall
from ..numeric.probe import StepSizes, measure, probe_with, weigh
from ..numeric.stencil import Slopes
from ..numeric.vector import VectorFunction, flatten
from ..util.precision import HARMLESS, Array, epsilon, loose_tolerance, norm

DIRECTIONS = 2  # for each input. A wrong gradient meets one slope by chance, and not two
SHARP = 0.02  # of the slopes' size: under a wider bound, a wrong gradient could be called right
FINE = 1e-3  # the same for one input, before the report says that its gradient is right


@dataclass(frozen=True)
class Expectation:
    function: VectorFunction
    upstream: Array
    slopes: dict[int, list[tuple[Array, Slopes]]]  # by input, with the direction of each
    floor: float

    @classmethod
    def of(cls, subject: RepeatableCall, dtype: torch.dtype, rng: np.random.Generator) -> "Expectation | None":
        """Measure the call's slopes. `dtype` is the narrowest that it really computes in. None if they are blunt."""
        try:
            function = VectorFunction(subject)
        except Raised:
            return None
        if not function.movable or not function.live.all():
            return None
        sizes, slopes = StepSizes.of(function.precision), {}
        for index in function.movable:
            directions = [function.direction(rng, [index]) for _ in range(DIRECTIONS)]
            slopes[index] = [(direction, measure(function, direction, sizes)) for direction in directions]
        every = [one for pairs in slopes.values() for _, one in pairs]
        worst = replace(every[0], bound=np.max([one.bound for one in every], axis=0))
        upstream = weigh(function, worst, function.random_upstream(rng))
        values, bounds = zip(*(one.project(upstream) for one in every), strict=True)
        is_sharp = norm(np.array(bounds)) < SHARP * norm(np.array(values))
        return cls(function, upstream, slopes, max(sizes.floor, HARMLESS[dtype])) if is_sharp else None

    def gradient(self) -> Array | None:
        """Run the call as its code is now. None if it raises, or if its outputs have changed."""
        function = self.function
        try:
            evaluation = function.subject.evaluate(function.upstream_tensors(self.upstream))
        except Raised:
            return None
        outputs = flatten([output for i, output in enumerate(evaluation.outputs) if i in function.kept])
        tolerance = min(loose_tolerance(function.subject.dtype), 1e3 * epsilon(function.subject.dtype))
        if outputs.shape != function.centre.shape or not norm(outputs - function.centre) <= tolerance * norm(outputs):
            return None
        pairs = zip(evaluation.gradients, function.inputs, strict=True)
        return flatten([torch.zeros_like(value) if given is None else given for given, value in pairs])

    def wrong_inputs(self, gradient: Array | None) -> set[int]:
        if gradient is None or not np.isfinite(gradient).all():
            return set(self.slopes)

        def is_off(direction: Array, slopes: Slopes) -> bool:
            probe = probe_with(self.function, direction, self.upstream, gradient, slopes, self.floor)
            return probe.mismatch or not np.isfinite(probe.threshold)  # a huge gradient overflows its own bound

        return {index for index, pairs in self.slopes.items() if any(is_off(*pair) for pair in pairs)}

    def right_inputs(self, gradient: Array) -> set[int]:
        """Return the inputs whose gradients agree with slopes that were measured finely enough to say so."""

        def is_fine(index: int) -> bool:
            values, bounds = zip(*(one.project(self.upstream) for _, one in self.slopes[index]), strict=True)
            return norm(np.array(bounds)) < FINE * norm(np.array(values))

        return set(filter(is_fine, self.slopes)) - self.wrong_inputs(gradient)

    def through(self, output: int) -> "Expectation":
        """Return it for an upstream gradient of zero at every other of the function's outputs."""
        span, upstream = self.function.output_spans[output], np.zeros_like(self.upstream)
        upstream[span] = self.upstream[span]
        return replace(self, upstream=upstream)

    def is_flat(self, index: int) -> bool:
        """Tell whether the outputs do not move with an input."""
        return all(abs(value) <= bound for value, bound in (s.project(self.upstream) for _, s in self.slopes[index]))

    def runs(self) -> bool:
        return self.gradient() is not None

    def is_met(self) -> bool:
        return not self.wrong_inputs(self.gradient())
