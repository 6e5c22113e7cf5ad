"""Sampling the calls that have a jvp or a batching rule, in either pass and whether or not autograd records them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..compat import torch_private
from ..hooks import operators
from ..util.tensors import duplicate, is_inexact, is_readable, of_class
from ..util.trees import map_tensors, tensors_in
from .calls import autocast_on, signature
from .facts import UPSTREAM_BIT, Call, Callee, Op, Sample

MAX_ALIKE = 4  # different calls of one Function or op


def defines_jvp(callee: Callee) -> bool:
    cls = callee.cls
    return cls is not None and torch_private.is_hand_written(cls) and cls.jvp is not torch.autograd.Function.jvp


def defines_vmap(callee: Callee) -> bool:
    if isinstance(callee.identity, str):
        return operators.has_batching_rule(callee.fn)
    cls = callee.cls
    own = cls is not None and torch_private.is_hand_written(cls)
    return own and (bool(cls.generate_vmap_rule) or cls.vmap is not torch.autograd.Function.vmap)


class RuledCalls:
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.has_operators = False  # a custom op ran, and each of those has a schema
        self._seen: set[Any] = set()
        self._counts: Counter[Any] = Counter()

    def note(self, op: Op, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.has_operators |= isinstance(callee.identity, str)
        if self._counts[callee.identity] >= MAX_ALIKE or not (defines_jvp(callee) or defines_vmap(callee)):
            return
        operands = tensors_in(args, kwargs)
        if not operands or not all(map(is_readable, operands)):
            return
        backward = callee.cls and torch_private.user_backward(callee.cls)
        call = Call(callee, op.site, (), backward, autocast_on(operands[0].device))
        if (key := signature(call, args)) in self._seen:
            return
        self._seen.add(key)
        self._counts[callee.identity] += 1
        # Nothing requires grad in backward, but to differentiate that pass is to move its upstream gradient too.
        moving = {
            id(tensor)
            for tensor, fact in zip(operands, op.operands, strict=True)
            if tensor.requires_grad or (is_inexact(tensor) and fact.lineage.sources & UPSTREAM_BIT)
        }
        copies = {id(t): of_class(t, duplicate(t)).requires_grad_(id(t) in moving) for t in operands}
        own_args, own_kwargs = map_tensors((tuple(args), dict(kwargs)), lambda t: copies.get(id(t), t))
        self.samples.append(Sample(call, own_args, own_kwargs, ()))

    def having(self, defines: Callable[[Callee], bool]) -> list[Sample]:
        return [sample for sample in self.samples if defines(sample.call.callee)]
