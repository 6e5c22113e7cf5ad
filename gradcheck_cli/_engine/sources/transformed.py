"""A call inside vmap or another transform, checked on the plain values of its first sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..checks.protocol import Waive
from ..compat import torch_private
from ..messages import functions as words
from ..trace.calls import take_sample
from ..trace.facts import Call, Sample
from ..trace.schedule import kind_of
from ..util.trees import map_tensors, tensors_in
from .jobs import CheckedCall, Job
from .sampler import CallSampler, has_other_ranks


def check_transformed(
    sampler: CallSampler, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], waive: Waive
) -> CheckedCall | None:
    """Check the call at once if it is due, since no backward pass of the program will hand it a plain gradient."""
    log = sampler.log_of(call.callee)
    log.add(obstacle=words.IN_A_TRANSFORM)
    if has_other_ranks() or not sampler.is_due(log, kind_of(call, args, kwargs)):
        return None
    with torch_private.outside_transforms():
        if (sample := _first_sample(call, args, kwargs)) is None:
            return None
        return sampler.check(log, Job(sample, sampler.settings, "tests", waive))


def _first_sample(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sample | None:
    plain: dict[int, Tensor] = {}
    with torch_private.untraced():
        for tensor in tensors_in(args, kwargs):
            if (first := torch_private.first_sample(tensor)) is None:
                return None
            plain[id(tensor)] = first.detach().requires_grad_(torch_private.is_tracked(tensor))
        own_args, own_kwargs = map_tensors((tuple(args), dict(kwargs)), lambda tensor: plain[id(tensor)])
        sample = take_sample(call, own_args, own_kwargs, list(plain.values()))
    # Their graph lies inside the transform, where it cannot be followed.
    places = frozenset(range(len(tensors_in(args, kwargs))))
    return replace(sample, leaves=(), symmetry=dict.fromkeys(sample.symmetry), computed=places)
