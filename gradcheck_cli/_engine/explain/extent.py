"""Which gradients of a call are right and which are wrong, for each input and through each output.

It needs no source, so it serves a compiled kernel too.
"""

import contextlib

from ..._model.records import Finding
from ..call.repeatable import OutOfTime, RepeatableCall
from ..call.targets import Target
from ..messages.extent import Extent, with_extent
from ..repair.expectation import Expectation
from .protocol import Trials

MAX_TENSORS = 12  # inputs, and outputs. Each input takes about twenty calls
MAX_ELEMENTS = 2_000_000


def with_its_extent(finding: Finding, target: Target, context: Trials, subject: RepeatableCall, index: int) -> Finding:
    """`subject` is the target's call in the dtype to measure in, and `index` the input that the finding is about."""
    inputs, outputs = subject.inputs, target.run.forward.outputs
    if 1 < max(len(inputs), len(outputs)) <= MAX_TENSORS and sum(value.numel() for value in inputs) <= MAX_ELEMENTS:
        with contextlib.suppress(OutOfTime):
            expectation = Expectation.of(subject, target.run.lowest_precision, context.rng("extent"))
            if expectation and (extent := _measure(expectation, index, [output.name for output in outputs])):
                return with_extent(finding, target, extent)
    return finding


def _measure(expectation: Expectation, index: int, outputs: list[str]) -> Extent | None:
    """Return None if these few slopes do not show the fault, since they then prove nothing of the other inputs."""
    function, gradient = expectation.function, expectation.gradient()
    if gradient is None or index not in (wrong := expectation.wrong_inputs(gradient)):
        return None
    names = function.subject.names
    extent = Extent([names[i] for i in sorted(wrong)], [names[i] for i in sorted(expectation.right_inputs(gradient))])
    for place, number in enumerate(function.kept if len(function.kept) > 1 else ()):
        alone = expectation.through(place)
        if (share := alone.gradient()) is None:
            return Extent(extent.wrong, extent.right)
        if index in alone.wrong_inputs(share):
            extent.wrong_through[number] = outputs[number]
            extent.is_ignored = not share.any()
        elif index in alone.right_inputs(share):
            extent.right_through.append(outputs[number])
    return extent
