"""What the checks of jvp and vmap share: the calls that have such a rule, each by itself."""

from collections.abc import Callable, Collection
from dataclasses import replace

from ..call.isolating import call_subject, usage_of
from ..call.targets import Target
from ..call.traced_run import observe
from ..compat.torch_messages import is_users_own
from ..trace.facts import Callee, Sample
from ..trace.recorder import Recorder
from ..util.tensors import is_dense
from .protocol import CheckResult, Context, Fault, Found, Inconclusive, Passed, Skipped


def check_rules(
    context: Context, defines: Callable[[Callee], bool], check: Callable[[Target, Context], CheckResult], rule: str
) -> CheckResult:
    """Check each Function or op that defines such a rule until it fails. Those inside another come first."""
    faults: dict[object, tuple[Fault, ...]] = {}
    others: list[CheckResult] = []
    notes: list[str] = []
    for sample in reversed(context.whole.run.trace.transforms.having(defines)):
        if sample.call.callee.identity in faults:
            continue
        target = _alone(sample, context)
        result = check(target, context) if target else Skipped("the call cannot be repeated by itself")
        if isinstance(result, Found) and target and _uses_any(target, faults):
            result = Skipped("it uses another rule that is wrong")
        if isinstance(result, Found):
            faults[sample.call.callee.identity] = result.faults
        elif isinstance(result, Skipped):
            notes.append(f"the {rule} of {sample.call.name} was not checked: {result.reason}")
        else:
            notes += result.notes if isinstance(result, Passed) else ()
            others.append(
                replace(result, functions=(sample.call.name,)) if isinstance(result, Inconclusive) else result
            )
    passed = Passed(notes=tuple(dict.fromkeys(notes)))
    if faults:
        return Found(tuple(fault for found in faults.values() for fault in found), passed)
    if not others:
        return Skipped(notes[0], passed.notes)
    return next((result for result in others if isinstance(result, Inconclusive)), passed)


def _uses_any(target: Target, identities: Collection[object]) -> bool:
    return any(op.callee and op.callee.identity in identities for op in target.run.trace.ops)


def _alone(sample: Sample, context: Context) -> Target | None:
    """Repeat the call by itself. Its backward may raise: a Function that serves as another's backward may have none."""
    known = context.memo.transformed
    if sample not in known:
        subject, known[sample] = call_subject(sample, context.whole.run.subject.meter, live=True), None
        if all(is_dense(value) and value.element_size() > 1 for value in subject.inputs):
            run = observe(subject, context.rng("rules"), Recorder(samples=False))
            if run.raised is None or run.raised.in_backward:
                usage = usage_of(sample, run.subject)
                if context.whole.identity == sample.call.callee.identity:  # the program's own graph is gone from it
                    usage = replace(usage, symmetry=context.whole.usage.symmetry or usage.symmetry)
                known[sample] = Target(run, sample.call, usage)
    return known[sample]


def declines(error: BaseException) -> bool:
    """Tell whether the rule itself says that it does not cover this call, with a raise or an assert of its own."""
    return is_users_own(error)
