"""Equal values in another memory layout give the same result."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..._model.records import Finding
from ..call.layouts import INPUT_LAYOUTS, UPSTREAM_LAYOUTS, relaid, scattered
from ..call.remedies import with_contiguous_upstream
from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import TracedRun
from ..explain.stores import at_its_store
from ..messages.effects import after_contiguous, layout_changes, layout_raises
from ..numeric.closeness import compare
from ..numeric.decision import Budget
from ..numeric.noise import gross_difference
from ..util.call_sites import made_contiguous
from ..util.pages import contiguous_copy
from ..util.pieces import is_large
from ..util.precision import loose_tolerance
from ..util.tensors import is_dense
from .protocol import CheckResult, Context, Fault, Found, Passed, Skipped

MAX_ARGUMENTS_APART = 8


def layout(target: Target, context: Context) -> CheckResult:
    run = target.run
    if not target.call and not (run.unseen_functions or any(op.is_recorded for op in run.trace.raw_reads)):
        return Skipped("there is no hand-written backward")
    if context.budget is Budget.QUICK and _agrees_when_strided(run):
        return Passed()
    base, upstream = relaid(run.subject, _plainly_laid), list(map(contiguous_copy, run.upstream))
    try:
        baseline = run.evaluation if _is_as_given(run) else base.evaluate(upstream)
    except Raised:
        return Skipped("it runs only on the layout that it was given")
    if finding := next(_for_upstream(target, context, base, upstream, baseline), None):
        return Found((Fault(finding, functools.partial(_try_contiguous, finding, target, context)),))
    if run.forward.draws:  # random numbers are dealt out in memory order
        return Passed()
    findings = list(_for_inputs(target, base, upstream, baseline))
    if findings and (settled := _settled_by_the_caller(target, context)):
        findings = list(_for_inputs(target, base, upstream, baseline, settled))
    findings.sort(key=lambda finding: finding.severity != "error")
    return Found.of(findings[0]) if findings else Passed()


def _is_plainly_laid(value: Tensor) -> bool:
    return value.stride() == torch.empty(value.shape, device="meta").stride() and not value.storage_offset()


def _plainly_laid(value: Tensor) -> Tensor:
    """Each call copies its values anyway, so a large one that is contiguous already needs no other copy."""
    return value if is_large([value]) and _is_plainly_laid(value) else contiguous_copy(value)


def _is_as_given(run: TracedRun) -> bool:
    """Tell whether a large run has had only plain layouts, and so need not be made again."""
    tensors = [tensor for tensor in (*run.subject.values, *run.upstream) if tensor.numel() > 1]
    return is_large(tensors) and all(is_dense(tensor) and _is_plainly_laid(tensor) for tensor in tensors)


def _settled_by_the_caller(target: Target, context: Context) -> set[int]:
    """Return the slots that the caller makes contiguous: on the call's own lines, or anywhere in a case's trace."""
    call, subject, whole = target.call, target.run.subject, context.whole.run
    if call is None:
        return set()
    places = made_contiguous(call.site, len(subject.args))
    facts = (
        fact
        for op in whole.trace.ops
        if op.name == "contiguous" and op.is_recorded
        for fact in op.results or op.operands
    )
    serials = {fact.serial for fact in facts}
    traced = {place for place, info in enumerate(call.arguments) if info and info.serial in serials}
    # The result of `contiguous` may have been thrown away, which only the whole on strided inputs can show.
    if traced - places and target is not context.whole and context.source == "case" and _agrees_when_strided(whole):
        places |= traced
    given = {id(subject.args[place]) for place in places}
    return {i for i, slot in enumerate(subject.slots) if id(slot.tensor) in given}


def _agrees_when_strided(run: TracedRun) -> bool:
    """Try one layout for everything at once: with gaps between the elements, an offset, and the axes reversed."""
    subject = run.subject if run.forward.draws else relaid(run.subject, scattered)
    try:
        scattered_run = subject.evaluate([scattered(tensor) for tensor in run.upstream])
    except Raised:
        return False
    return compare(run, scattered_run, run.evaluation, loose_tolerance(run.lowest_precision)) is None


def _try_contiguous(finding: Finding, target: Target, context: Context) -> Finding:
    if target.call is None:
        return finding
    return after_contiguous(
        finding, context.trial(target, finding, functools.partial(with_contiguous_upstream, call=target.call))
    )


def _for_upstream(
    target: Target, context: Context, base: RepeatableCall, upstream: list[Tensor], baseline: Evaluation
) -> Iterator[Finding]:
    for name, lay in UPSTREAM_LAYOUTS.items():
        laid = [lay(tensor) for tensor in upstream]
        if name == "expanded" and context.has_drawn(target, "mutates-upstream"):  # that is the same fault
            continue
        if any(tensor.storage_offset() or not tensor.is_contiguous() for tensor in laid):
            with contextlib.suppress(Raised):
                expected = base.evaluate([tensor.contiguous() for tensor in laid]) if name == "expanded" else baseline
                given = f"{'an' if name == 'expanded' else 'a'} {name} upstream gradient"
                yield from _compare(target, base, laid, expected, given, of_input=False)


def _for_inputs(
    target: Target, base: RepeatableCall, upstream: list[Tensor], baseline: Evaluation, settled: Collection[int] = ()
) -> Iterator[Finding]:
    """Try each layout on all arguments, and where that matters on each alone. The `settled` slots stay contiguous."""
    for name, lay in {"non-contiguous": None, **INPUT_LAYOUTS}.items():
        variant = relaid(base, lay) if lay else target.run.subject
        moved = [i for i, value in enumerate(variant.values) if _is_relaid(value, base.values[i])]
        moved = [i for i in moved if i not in settled or variant.values[i].is_contiguous()]
        if not moved:
            continue
        together = list(
            _compare(target, _taking(base, variant, moved), upstream, baseline, f"{name} inputs", of_input=True)
        )
        if together:
            for i in moved[:MAX_ARGUMENTS_APART]:
                given = f"a {name} {base.slots[i].name}"
                yield from _compare(target, _taking(base, variant, [i]), upstream, baseline, given, of_input=True)
            yield from together


def _is_relaid(value: Tensor, base: Tensor) -> bool:
    return is_dense(value) and (value.stride(), value.storage_offset()) != (base.stride(), base.storage_offset())


def _taking(base: RepeatableCall, other: RepeatableCall, slots: Collection[int]) -> RepeatableCall:
    return replace(base, values=tuple((other if i in slots else base).values[i] for i in range(len(base.values))))


def _compare(
    target: Target, subject: RepeatableCall, upstream: list[Tensor], expected: Evaluation, given: str, *, of_input: bool
) -> Iterator[Finding]:
    try:
        actual = subject.evaluate(upstream)
        if compare(target.run, actual, expected, loose_tolerance(target.run.lowest_precision)) is None:
            return  # before the copies that it takes to measure the noise
        plain = relaid(subject, Tensor.contiguous)
        difference = gross_difference(target.run, plain, list(map(contiguous_copy, upstream)), actual, expected)
    except Raised as raised:
        yield layout_raises(target, given, raised, of_input=of_input)
    else:
        if difference:
            yield at_its_store(layout_changes(target, given, difference, of_input=of_input), target.run, difference)
