"""Sampling the calls that have a jvp or a batching rule, in either pass and whether or not autograd records them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..compat import torch_functions, torch_transforms
from ..hooks import operators
from ..util.tensors import is_inexact, is_readable
from ..util.trees import tensors_in
from .calls import autocast_on, take_sample, unwrapped_sample
from .facts import UPSTREAM_BIT, Call, Callee, Op, Sample
from .schedule import Schedule, kind_of

MAX_KINDS = 4  # of the calls of one Function or op: a batching rule takes dozens of calls to check


def defines_jvp(callee: Callee) -> bool:
    cls = callee.cls
    return cls is not None and torch_functions.is_hand_written(cls) and cls.jvp is not torch.autograd.Function.jvp


def defines_vmap(callee: Callee) -> bool:
    if isinstance(callee.identity, str):
        return operators.has_batching_rule(callee.fn)
    cls = callee.cls
    own = cls is not None and torch_functions.is_hand_written(cls)
    return own and (bool(cls.generate_vmap_rule) or cls.vmap is not torch.autograd.Function.vmap)


class TransformCalls:
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.has_operators = False  # a custom op ran, and each of those has a schema
        self._schedules: dict[Hashable, Schedule] = defaultdict(lambda: Schedule(repeats=False))

    def note(self, op: Op, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Sample the call, if it has such a rule and is of a new kind."""
        self.has_operators |= isinstance(callee.identity, str)
        taken = sum(sample.call.callee.identity == callee.identity for sample in self.samples)
        if taken >= MAX_KINDS or not (defines_jvp(callee) or defines_vmap(callee)):
            return
        operands = tensors_in(args, kwargs)
        is_transformed = any(map(torch_transforms.is_transformed, operands))
        if not operands or not (is_transformed or all(map(is_readable, operands))):
            return
        backward = callee.cls and torch_functions.user_backward(callee.cls)
        call = Call(callee, op.site, (), backward, autocast_on(operands[0].device))
        if not self._schedules[callee.identity].is_due(kind_of(call, args, kwargs)._replace(site=None)):
            return
        sample = (
            unwrapped_sample(call, args, kwargs, 0) if is_transformed else take_sample(call, args, kwargs, operands)
        )
        if sample is None:
            return
        sample = replace(sample, leaves=())
        # Nothing requires grad in backward, but to differentiate that pass is to move its upstream gradient too.
        for copy, info in zip(tensors_in(sample.args, sample.kwargs), op.operands, strict=True):
            if is_inexact(copy) and info.lineage.sources & UPSTREAM_BIT:
                with torch_transforms.outside_transforms():
                    copy.requires_grad_()
        self.samples.append(sample)

    def having(self, defines: Callable[[Callee], bool]) -> list[Sample]:
        return [sample for sample in self.samples if defines(sample.call.callee)]
