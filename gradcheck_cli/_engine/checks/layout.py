"""Equal values in another memory layout give the same result."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..._model.records import Finding
from ..base.tensors import is_dense
from ..findings.effects import after_contiguous, layout_changes, layout_raises
from ..numeric.widening import beyond_rounding
from ..subject.layouts import INPUT_LAYOUTS, UPSTREAM_LAYOUTS, contiguous, relaid
from ..subject.parts import Part
from ..subject.remedies import with_contiguous_upstream
from ..subject.subject import Evaluation, Raised, Subject
from .protocol import CheckResult, Context, Fault, Found, Passed, Skipped
from .stores import at_its_store

MAX_ARGUMENTS_APART = 8


def layout(part: Part, context: Context) -> CheckResult:
    seen = part.seen
    if not part.call and not (seen.unseen_functions or any(op.is_recorded for op in seen.trace.raw_reads)):
        return Skipped("there is no hand-written backward")
    base, upstream = relaid(seen.subject, contiguous), list(map(contiguous, seen.upstream))
    try:
        baseline = base.evaluate(upstream)
    except Raised:
        return Skipped("it runs only on the layout that it was given")
    if finding := next(_for_upstream(part, context, base, upstream, baseline), None):
        return Found((Fault(finding, functools.partial(_try_contiguous, finding, part, context)),))
    if seen.forward.draws:  # random numbers are dealt out in memory order
        return Passed()
    findings = sorted(_for_inputs(part, base, upstream, baseline), key=lambda finding: finding.severity != "error")
    return Found.of(findings[0]) if findings else Passed()


def _try_contiguous(finding: Finding, part: Part, context: Context) -> Finding:
    if part.call is None:
        return finding
    return after_contiguous(
        finding, context.trial(part, finding, functools.partial(with_contiguous_upstream, call=part.call))
    )


def _for_upstream(
    part: Part, context: Context, base: Subject, upstream: list[Tensor], baseline: Evaluation
) -> Iterator[Finding]:
    for name, lay in UPSTREAM_LAYOUTS.items():
        laid = [lay(tensor) for tensor in upstream]
        if name == "expanded" and context.has_drawn(part, "mutates-upstream"):  # that is the same fault
            continue
        if any(tensor.storage_offset() or not tensor.is_contiguous() for tensor in laid):
            with contextlib.suppress(Raised):
                expected = base.evaluate([tensor.contiguous() for tensor in laid]) if name == "expanded" else baseline
                given = f"{'an' if name == 'expanded' else 'a'} {name} upstream gradient"
                yield from _compare(part, base, laid, expected, given, of_input=False)


def _for_inputs(part: Part, base: Subject, upstream: list[Tensor], baseline: Evaluation) -> Iterator[Finding]:
    variants = [
        ("non-contiguous", part.seen.subject),
        *((name, relaid(base, lay)) for name, lay in INPUT_LAYOUTS.items()),
    ]
    for name, subject in variants:
        pairs = enumerate(zip(subject.values, base.values, strict=True))
        moved = [
            i
            for i, (a, b) in pairs
            if is_dense(a) and (a.stride(), a.storage_offset()) != (b.stride(), b.storage_offset())
        ]
        together = list(_compare(part, subject, upstream, baseline, f"{name} inputs", of_input=True)) if moved else []
        for i in moved[:MAX_ARGUMENTS_APART] if together else ():
            one = replace(base, values=(*base.values[:i], subject.values[i], *base.values[i + 1 :]))
            yield from _compare(part, one, upstream, baseline, f"a {name} {subject.slots[i].name}", of_input=True)
        yield from together


def _compare(
    part: Part, subject: Subject, upstream: list[Tensor], expected: Evaluation, given: str, *, of_input: bool
) -> Iterator[Finding]:
    try:
        difference = beyond_rounding(
            part.seen,
            relaid(subject, contiguous),
            list(map(contiguous, upstream)),
            subject.evaluate(upstream),
            expected,
        )
    except Raised as raised:
        yield layout_raises(part, given, raised, of_input=of_input)
    else:
        if difference:
            yield at_its_store(layout_changes(part, given, difference, of_input=of_input), part.seen, difference)
