"""A call inside vmap or another transform, checked on plain values: under vmap, those of a few samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..checks.protocol import Waive
from ..compat import torch_modes, torch_transforms
from ..messages import functions as words
from ..trace.calls import unwrapped_sample
from ..trace.facts import Call, Sample
from ..trace.schedule import kind_of
from ..util.randomness import probe_generator
from ..util.trees import tensors_in
from .jobs import CheckedCall, Job
from .sampler import CallSampler, has_other_ranks

# A sample may be one number, and show only one branch. Samples are taken until they hold this many, or are this many.
ENOUGH_ELEMENTS, MAX_SAMPLES = 32, 8


def check_transformed(
    sampler: CallSampler, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], waive: Waive
) -> Iterator[CheckedCall]:
    """Check the call at once if it is due, since no backward pass of the program will hand it a plain gradient."""
    log = sampler.log_of(call.callee)
    log.add(obstacle=words.IN_A_TRANSFORM)
    if has_other_ranks() or not sampler.is_due(log, kind_of(call, args, kwargs)):
        return
    for sample in _samples(call, args, kwargs, probe_generator(sampler.seed(log), "samples").random()):
        settings = replace(sampler.settings, order=max(sampler.settings.order, 1 + sample.twice))
        with torch_transforms.outside_transforms():
            checked = sampler.check(log, Job(sample, settings, "tests", waive))
        yield checked
        if log.is_closed:
            return


def _samples(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], offset: float) -> Iterator[Sample]:
    """Yield different samples from all over the batch."""
    seen: list[list[Any]] = []
    elements = 0
    for number in range(MAX_SAMPLES):
        if (sample := unwrapped_sample(call, args, kwargs, (number + offset) / MAX_SAMPLES)) is None:
            return
        tensors = tensors_in(sample.args, sample.kwargs)
        with torch_modes.untraced(), torch_transforms.outside_transforms():
            is_new = not any(all(a.equal(b) for a, b in zip(tensors, other, strict=True)) for other in seen)
        if is_new:
            yield sample
            seen.append(tensors)
            elements += min(tensor.numel() for tensor in tensors if tensor.requires_grad)
        if elements >= ENOUGH_ELEMENTS:
            return
