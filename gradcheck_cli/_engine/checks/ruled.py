"""What the checks of jvp and vmap share: the calls that have such a rule, each by itself."""

from collections.abc import Callable, Collection
from dataclasses import replace

from ..base import source
from ..base.tensors import is_dense
from ..subject.observation import observe
from ..subject.parts import Part, call_subject, is_full_symmetric
from ..trace.facts import Callee, Sample
from ..trace.recorder import Recorder
from .protocol import CheckResult, Context, Fault, Found, Passed, Skipped, Unsure


def check_ruled(
    context: Context, defines: Callable[[Callee], bool], check: Callable[[Part, Context], CheckResult], rule: str
) -> CheckResult:
    """Each Function or op is checked until it fails, and those inside another come first."""
    faults: dict[object, tuple[Fault, ...]] = {}
    others: list[CheckResult] = []
    notes: list[str] = []
    for sample in reversed(context.whole.seen.trace.ruled.having(defines)):
        if sample.call.callee.identity in faults:
            continue
        part = _alone(sample, context)
        result = check(part, context) if part else Skipped("the call cannot be repeated by itself")
        if isinstance(result, Found) and part and _uses_any(part, faults):
            result = Skipped("it uses another rule that is wrong")
        if isinstance(result, Found):
            faults[sample.call.callee.identity] = result.faults
        elif isinstance(result, Skipped):
            notes.append(f"the {rule} of {sample.call.name} was not checked: {result.reason}")
        else:
            notes += result.notes if isinstance(result, Passed) else ()
            others.append(result)
    passed = Passed(notes=tuple(dict.fromkeys(notes)))
    if faults:
        return Found(tuple(fault for found in faults.values() for fault in found), passed)
    if not others:
        return Skipped(notes[0], passed.notes)
    return next((result for result in others if isinstance(result, Unsure)), passed)


def _uses_any(part: Part, identities: Collection[object]) -> bool:
    return any(op.callee and op.callee.identity in identities for op in part.seen.trace.ops)


def _alone(sample: Sample, context: Context) -> Part | None:
    """Its backward may raise: a Function that serves as another's backward often has none."""
    if sample not in context.cache:
        subject, part = call_subject(sample, context.whole.seen.subject.meter, live=True), None
        if all(is_dense(value) and value.element_size() > 1 for value in subject.inputs):
            seen = observe(subject, context.rng("rules"), Recorder(samples=False))
            if seen.raised is None or seen.raised.in_backward:
                symmetric = frozenset(i for i, value in enumerate(subject.inputs) if is_full_symmetric(value))
                part = Part(replace(seen, subject=replace(seen.subject, symmetric=symmetric)), sample.call)
        context.cache[sample] = part
    found: Part | None = context.cache[sample]
    return found


def declines(error: BaseException) -> bool:
    """Whether the rule itself says that it does not cover this call, with a raise or an assert of its own."""
    return source.is_users_own(error)
