"""What a case needs in order to run on a device as its author would run it there."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...call.repeatable import RepeatableCall
from ...compat import op_names, torch_modes
from ...hooks import intercept
from ...util.tensors import is_inexact


def with_integers_on_cpu(subject: RepeatableCall, on_cpu: RepeatableCall) -> Iterator[RepeatableCall]:
    """Yield the subject with each integer argument left on the CPU, and then with all of them.

    Some, such as lengths, are wanted there by torch.
    """
    integers = [i for i, slot in enumerate(subject.slots) if not is_inexact(slot.tensor) and slot.tensor.is_cpu]
    choices = [[i] for i in integers]
    if len(integers) > 1:
        choices.append(integers)
    for staying in choices:
        pairs = enumerate(zip(subject.values, on_cpu.values, strict=True))
        yield replace(subject, values=tuple(host if i in staying else moved for i, (moved, host) in pairs))


class _DomainGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op_names.name_of(func) == "binary_cross_entropy":
            with torch_modes.untraced(), torch.no_grad():
                operands = (*args[:2], *(kwargs[name] for name in ("input", "target") if name in kwargs))
                if not all(((operand >= 0) & (operand <= 1)).all() for operand in operands):
                    raise RuntimeError("all elements of input should be between 0 and 1")
        return func(*args, **kwargs)


@contextlib.contextmanager
def domains_guarded() -> Iterator[None]:
    """Make a probe that leaves an op's domain raise as on the CPU, where the device's kernel would assert."""
    intercept.ambient.append(guard := _DomainGuard())
    try:
        with guard:
            yield
    finally:
        intercept.ambient.remove(guard)
