"""A custom op does what its schema and its fake kernel say."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch.utils._pytree import tree_map

from ..._model.records import Finding
from ..call.operators import (
    OperatorCall,
    Placeholder,
    Results,
    TensorMeta,
    Write,
    has_changed,
    operator_calls,
    results_of,
)
from ..call.repeatable import Meter, Raised
from ..call.targets import Target
from ..compat import torch_private
from ..compat.torch_messages import is_users_own
from ..devices import backend_of
from ..hooks import compiling, operators
from ..messages.operators import Misdescribed, breaks_schema, fake_differs, fake_raises
from ..util import callbacks, source
from ..util.tensors import duplicate
from ..util.trees import map_tensors
from .protocol import CheckResult, Context, Fault, Found, Passed, Skipped

_UNSEEN = Skipped("no custom op reached a kernel of its own with dense tensors")
_META = torch.device("meta")


def has_operators(context: Context) -> bool:
    return context.whole.run.trace.transforms.has_operators


def _calls(target: Target, context: Context) -> list[OperatorCall]:
    if context.memo.operator_calls is None:
        try:
            context.memo.operator_calls = operator_calls(target.run.subject, target.run.upstream)
        except Raised:  # some code refuses to run under a dispatch mode, and has then nothing to show
            context.memo.operator_calls = []
    return context.memo.operator_calls


def schema(target: Target, context: Context) -> CheckResult:
    if not (calls := _calls(target, context)):
        return _UNSEEN
    first = {call.operator: call for call in reversed(calls) if call.breach}
    faults = tuple(Fault(_breach(call, target.run.subject.meter)) for call in reversed(first.values()))
    return Found(faults) if faults else Passed()


def _breach(call: OperatorCall, meter: Meter) -> Finding:
    """Return the finding for a breach of the schema.

    The op runs once more, to see the line of its kernel that writes or returns.
    """
    assert call.copies is not None
    args, kwargs = map_tensors(call.copies, duplicate)
    is_written = None
    if isinstance(call.breach, Write):
        both = (operators.declared_arguments(call.operator, *pair) for pair in ((args, kwargs), call.copies))
        tensors = [one.tensor for declared in both for one in declared if one.name == call.breach.argument]
        is_written = functools.partial(has_changed, *tensors)
    with contextlib.suppress(Raised), callbacks.watching(is_written) as lines, meter.user_code(backward=False):
        source.enter(call.operator, *args, **kwargs)
    return breaks_schema(call, next(iter(lines), None))


def fake(target: Target, context: Context) -> CheckResult:
    calls = [call for call in _calls(target, context) if operators.has_fake(call.operator)]
    if not calls:
        return Skipped("no custom op has a fake kernel")
    findings: dict[object, Finding] = {}
    for call in calls:
        if call.operator not in findings and (finding := _check_fake(call)):
            findings[call.operator] = finding
    return Found.of(*findings.values()) if findings else Passed()


def _check_fake(call: OperatorCall) -> Finding | None:
    """Return a finding if the fake kernel raises, or describes the call's results wrongly.

    Fake tensors take seconds to import, so a kernel that is right for the CPU on meta tensors is spared them.
    """
    layouts = [layout for _, layout in call.results if layout]
    if all(_stand_in(layout.device).type == "cpu" for layout in layouts):
        with contextlib.suppress(Exception):
            if not any(_differences(call.results, _predict(call, lambda _: _META), lambda _: _META)):
                return None
    with compiling.quiet(), operators.faking(), callbacks.watching() as lines:
        try:
            predicted = _predict(call, _stand_in)
        except operators.NEEDS_VALUES:
            return None
        except Exception as error:
            if torch_private.is_out_of_memory(error):
                raise
            return None if is_refusal(error) else fake_raises(call, error, next(iter(lines), None))
    difference = next(_differences(call.results, predicted, _stand_in), None)
    return difference and fake_differs(call, difference, next(iter(lines), None))


def is_refusal(error: BaseException) -> bool:
    """Tell whether the error is a rule's own way to say that it does not cover a call. It then claims nothing."""
    return isinstance(error, NotImplementedError) and is_users_own(error)


def _stand_in(device: torch.device) -> torch.device:
    """Return the device on which to make fake tensors, which for a simulated one is the CPU."""
    return torch.device("cpu") if backend_of(device).shown_as else device


def _predict(call: OperatorCall, place: Callable[[torch.device], torch.device]) -> Results:
    def empty(leaf: object) -> object:
        if isinstance(leaf, torch.device):
            return place(leaf)
        if not isinstance(leaf, Placeholder):
            return leaf
        shape, strides = ([n or 0 for n in numbers] for numbers in (leaf.layout.shape, leaf.layout.strides))
        return torch.empty_strided(shape, strides, dtype=leaf.layout.dtype, device=place(leaf.layout.device))

    args, kwargs = tree_map(empty, call.layouts)
    return results_of(source.enter(call.operator, *args, **kwargs))


def _differences(
    real: Results, predicted: Results, place: Callable[[torch.device], torch.device]
) -> Iterator[Misdescribed]:
    counts = [sum(layout is not None for _, layout in results) for results in (real, predicted)]
    # A C++ kernel leaves a gradient that is not wanted undefined, and its fake kernel need not.
    if len(real) != len(predicted) or counts[0] > counts[1]:
        yield Misdescribed("the result", "number of tensors", *counts)
    for (name, ours), (_, theirs) in zip(real, predicted, strict=False):
        if ours is not None and theirs is not None:
            yield from _layout_differences(name, ours, theirs, place(ours.device))


def _layout_differences(
    name: str, real: TensorMeta, predicted: TensorMeta, device: torch.device
) -> Iterator[Misdescribed]:
    sizes = zip(real.shape, predicted.shape, strict=False)
    if len(real.shape) != len(predicted.shape) or any(theirs not in (None, ours) for ours, theirs in sizes):
        yield Misdescribed(name, "shape", real.shape, predicted.shape)
    if real.dtype != predicted.dtype:
        yield Misdescribed(name, "dtype", real.dtype, predicted.dtype)
    if device.type != predicted.device.type:
        yield Misdescribed(name, "device", device.type, predicted.device.type)
    # A stride addresses nothing along a dimension of one element, or in an empty tensor.
    strides = zip(real.shape, real.strides, predicted.strides, strict=False)
    if all(real.shape) and any(size != 1 and theirs not in (None, ours) for size, ours, theirs in strides):
        yield Misdescribed(name, "strides", real.strides, predicted.strides)
