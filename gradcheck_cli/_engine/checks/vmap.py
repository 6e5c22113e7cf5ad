"""A batching rule against a loop over the samples, on each call by itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..._model.records import Finding
from ..call.batching import Batching, Variety, batched, batchings, mappable, samples_of
from ..call.repeatable import Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import TracedRun, observe
from ..messages.transforms import Mapped, vmap_differs, vmap_raises, vmap_reshapes
from ..numeric.closeness import exact_difference
from ..numeric.departure import departure
from ..trace.finite import is_bad
from ..trace.recorder import Recorder
from ..trace.transforms import defines_vmap
from ..util import callbacks
from ..util.source import Site
from ..util.tensors import is_inexact
from .protocol import CheckResult, Context, Found, Passed, Skipped
from .transforms import check_rules, declines

_VARIETIES: tuple[Variety, ...] = ("elements", "scale", "none")


def has_vmap(context: Context) -> bool:
    return bool(context.whole.run.trace.transforms.having(defines_vmap))


def vmap(target: Target, context: Context) -> CheckResult:
    return check_rules(context, defines_vmap, _check, "vmap rule")


def _check(target: Target, context: Context) -> CheckResult:
    assert target.call is not None
    subject, cls = target.run.subject, target.call.callee.cls
    if cls and cls.setup_context is torch.autograd.Function.setup_context:
        return Skipped("torch.vmap refuses a Function that has no setup_context")
    changed = [change.slot for change in target.run.changes if not change.in_backward]
    written = [i for i in mappable(subject) if subject.slots[i] in changed]
    choices = [samples_of(subject, context.rng("vmap"), variety) for variety in _VARIETIES]
    results = [Skipped("the call has no positional tensor to map")]
    warning, checked = None, False
    # torch itself counts a gradient once for each sample, in a generated rule whose mapped argument reaches no output.
    for batching in batchings(subject, written, apart=not (cls and cls.generate_vmap_rule)):
        result = _compare(target, context, batching, choices, written)
        if isinstance(result, Finding) and result.severity == "error":
            return Found.of(result)
        warning = warning or (result if isinstance(result, Finding) else None)
        checked |= result is None
        results += [result] if isinstance(result, Skipped) else []
    return Found.of(warning) if warning else Passed() if checked else results[-1]


def _compare(
    target: Target,
    context: Context,
    batching: Batching,
    choices: Sequence[Mapping[int, Sequence[Tensor]]],
    written: Sequence[int],
) -> Finding | Skipped | None:
    was_finite = not any(map(is_bad, target.run.evaluation.outputs))
    for samples in choices:
        loop, mapped = batched(target, samples, batching, written)
        run = observe(loop, context.rng("vmap upstream"), Recorder(samples=False))
        runs = not run.raised or (run.raised.in_backward and target.run.raised)
        if runs and not (was_finite and any(map(is_bad, run.evaluation.outputs))):
            run = _named_as_returned(run)
            return _against_loop(target, context, batching, run, replace(mapped, left_out=run.subject.left_out))
    return Skipped("a loop over the samples does not run")


def _against_loop(
    target: Target, context: Context, batching: Batching, run: TracedRun, mapped: RepeatableCall
) -> Finding | Skipped | None:
    lines: list[Site] = []
    try:
        with mapped.entered() as invocation, callbacks.watching() as lines:
            invocation.forward()
        where = Mapped(target, batching.describe(mapped), next(iter(lines), None))
        ours, theirs = (_tensors(returned) for returned in (invocation.returned, run.forward.returned))
        if [(n, t.shape, t.dtype) for n, t in ours] != [(n, t.shape, t.dtype) for n, t in theirs]:
            return vmap_reshapes(where, ours, theirs)
        difference = departure(run, run.subject, mapped, context.rng("vmap points"))
    except Raised as raised:
        if declines(raised.error):
            return Skipped(f"it declines this call with {type(raised.error).__name__}")
        where = Mapped(target, batching.describe(mapped), next(iter(lines), None))
        return vmap_raises(where, raised, is_usual=_is_usual(target, batching))
    difference = difference or exact_difference(
        *([(n, t) for n, t in evaluated if not is_inexact(t)] for evaluated in (ours, theirs))
    )
    if difference and target.run.forward.draws:
        return Skipped("it draws other random numbers than a loop does")
    return vmap_differs(where, difference) if difference else None


def _named_as_returned(run: TracedRun) -> TracedRun:
    names = [name for name, tensor in run.forward.returned.items() if is_inexact(tensor)]
    outputs = tuple(replace(output, name=name) for output, name in zip(run.forward.outputs, names, strict=True))
    return replace(run, forward=replace(run.forward, outputs=outputs))


def _tensors(returned: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    return [(name, tensor.detach()) for name, tensor in returned.items()]


def _is_usual(target: Target, batching: Batching) -> bool:
    """Tell whether the author has to expect this use: of a rule that they wrote, mapping only what is differentiated.

    A generated rule promises less. A program that does use it so raises by itself.
    """
    assert target.call is not None
    slots, cls = target.run.subject.slots, target.call.callee.cls
    moving = {i for i in mappable(target.run.subject) if slots[i].differentiable}
    return not (cls and cls.generate_vmap_rule) and (not moving or batching.dims.keys() <= moving)
