"""Wording a gradient that is wrong although no single backward is: the fault lies in how the graph is put together."""

from collections.abc import Sequence
from dataclasses import replace

from ..._model.records import Finding
from ..call.constraints import input_bit
from ..call.interference import interventions, late_write, module_hooks, stale_op
from ..call.targets import Target
from ..compat import op_names, torch_functions
from ..trace.facts import Call, Cut, Op, is_foreign
from ..util import source
from .cuts import BY_ENTRY_POINT, cut_finding
from .gradient import disagrees, gives_none
from .labels import call_labels, forward_labels, labels_of
from .trials import Trial, confirmed, waiver_hint

# Keys of a finding's evidence.
UNCHECKED = "not checked alone"
CANCELLING = "errors mostly cancel among"


def unattributed(target: Target, name: str, unchecked: Sequence[Call], *, missing: bool) -> Finding:
    """For a gap in the whole that neither a cut nor a call that was checked alone explains.

    `unchecked` are the calls that could not be.
    """
    run = target.run
    if stale := stale_op(run):
        message = f"backward passes through a result of {stale.label} from before this call"
        hint = "It keeps its old value when the inputs change, and one backward frees it. Compute it in every call."
        places = source.locations([(stale.site, "it is computed once, here"), *forward_labels(target)[:1]])
        return Finding("graph-reused", message, hint, places)
    for unseen in run.unseen_functions[:1]:
        returns = source.returns_at(unseen.cls and torch_functions.user_backward(unseen.cls))
        labels = [
            (returns, f"the backward of {unseen.name} returns here"),
            *forward_labels(target)[:1],
            (unseen.used_at, "its result is used here"),
        ]
        return (gives_none if missing else disagrees)(name, labels, (unseen.name,))
    if missing:
        message = f"the output depends on {name}, but the graph does not connect them"
        return unexplained(
            Finding("graph-cut", message, "", source.locations(forward_labels(target)), names=(name,)), target
        )
    if late := late_write(run):
        write, call = late
        message = f"{write.label} overwrites a tensor that the backward of {call.name} uses"
        hint = "Write into a new tensor. Keep tensors with ctx.save_for_backward, which would have noticed this."
        places = source.locations([(write.site, "it is written here"), *call_labels(call)])
        return Finding("inplace-modified", message, hint, places, names=(name,))
    if unchecked:
        finding = disagrees(name, [label for call in unchecked for label in call_labels(call)], ())
        return replace(finding, evidence={**finding.evidence, UNCHECKED: [call.name for call in unchecked]})
    meddling = [
        (op.site, "a hook is registered here" if op.name == "register_hook" else "this write is hidden from autograd")
        for op in interventions(run)
    ]
    hooks = [(source.returns_at(hook), "this backward hook takes part") for hook in module_hooks(run)]
    return disagrees(name, [*meddling[:1], *hooks[:2], *forward_labels(target)], ())


def disconnected(target: Target) -> Finding | None:
    """No output requires grad. None if finite differences can tell whether that loses anything."""
    run, evidence = target.run, {"returned": type(target.run.forward.returned).__name__}
    lineages = [output.fact.lineage for output in run.forward.outputs]
    if len(lineages) > len(run.subject.left_out):
        ends = [lineage.ended for lineage in lineages if lineage.ended and not lineage.cuts]
        return cut_finding(ends[:1], "the result", {}) if len(ends) == len(lineages) else None
    if run.trace.cuts:
        return cut_finding(run.trace.cuts[-1:], "the result", evidence)
    hint = "Return a floating-point tensor, or a list, tuple, dict or dataclass that holds some."
    places = source.locations(forward_labels(target)[:1])
    return Finding("load-error", "the function returns no tensor that can be differentiated", hint, places, evidence)


def lost_through(cuts: Sequence[Cut], target: Target, name: str, *, partly: bool) -> Finding:
    lost = [n for i, n in enumerate(target.run.subject.names) if any(cut.sources & input_bit(i) for cut in cuts)]
    functions = [cut.site.function for cut in cuts if cut.site and cut.site.function.isidentifier()]
    victim = f"a part of the dependence on {name}" if partly else name
    finding = cut_finding(cuts, victim, {"input": name}, names=tuple(dict.fromkeys((name, *lost, *functions))))
    if cuts[0].cause.no_grad and op_names.writes_in_place(cuts[0].op) and cuts[0].cause.via not in BY_ENTRY_POINT:
        return replace(finding, message=f"no_grad hides a write from autograd, so the gradient of {name} is wrong")
    return finding


def meant_by_library(finding: Finding, share: float) -> Finding:
    hint = (
        f"An installed library makes this cut, and it loses about {share:.1g} of the gradient, so it is likely meant."
    )
    return replace(finding, hint=hint, severity="warning", evidence={**finding.evidence, "lost share": share})


def waive_if_meant(name: str) -> str:
    return f"an installed library cuts a little of the gradient; if that is meant, add --ignore graph-cut:{name}"


def wrong_together(calls: Sequence[Call], name: str) -> Finding:
    """For Functions that are each far off alone, and whose errors cancel in the whole all but for this."""
    finding = disagrees(name, [call_labels(call)[0] for call in calls], ())
    return replace(finding, evidence={**finding.evidence, CANCELLING: [call.name for call in calls]})


def mostly_cancelling(finding: Finding) -> Finding:
    hint = (
        "Each of these Functions is far off by itself, and their errors cancel all but for this. "
        "Check what they pass each other."
    )
    return replace(finding, hint=hint)


def hooked(finding: Finding, trial: Trial) -> Finding:
    finding = confirmed(finding, trial, "A hook changes the gradient.", "Without the tensor hooks")
    return replace(finding, hint=finding.hint + waiver_hint(finding.code, finding.names))


def at_exact_values(finding: Finding, tests: Sequence[Op], kinks: Sequence[Op]) -> Finding:
    """The gradient is right at nearby points. `tests` are the comparisons that come out otherwise there."""
    if tests:
        labels = [(op.site, "this condition flips right next to these values") for op in reversed(tests)]
        hint = (
            "A guard takes another branch at exactly these values, and autograd differentiates that branch. "
            "Give it the right slope as well as the right value, as a Taylor series does."
        )
    else:
        labels = [(op.site, f"{op.label} has a kink") for op in kinks]
        hint = (
            "The function is smooth here, but if two of its ops have kinks that cancel, "
            "torch's slopes for them need not. Use a smooth form, or start from other values."
        )
    message = f"{finding.message}; it is right at nearby points"
    return replace(finding, message=message, hint=hint, locations=source.locations([*labels, *labels_of(finding)]))


def unexplained(finding: Finding, target: Target) -> Finding:
    """Says what the trace shows, and no more."""
    run = target.run
    if names := finding.evidence.get(UNCHECKED):
        return replace(
            finding, hint=f"The backward of {names[0]} takes part, and could not be checked by itself. Start there."
        )
    if writes := [op for op in interventions(run) if op.name != "register_hook"]:
        hint = (
            f"{writes[0].label} changes a tensor of the graph without autograd's knowing. "
            "Make a new tensor with ordinary ops instead."
        )
        return replace(
            finding,
            hint=hint,
            locations=source.locations([(writes[0].site, "this write is hidden from autograd"), *labels_of(finding)]),
        )
    if module_hooks(run) or interventions(run):
        return replace(
            finding,
            hint="A backward hook takes part, and may change the gradient." + waiver_hint(finding.code, finding.names),
        )
    if user := next((op for op in run.trace.ops if op.is_recorded and any(map(is_foreign, op.operands))), None):
        hint = (
            "A tensor that no torch op made takes part. If a compiled kernel computes it from the inputs, "
            "call that kernel in an autograd.Function with a backward."
        )
        return replace(
            finding, hint=hint, locations=source.locations([(user.site, "it is used here"), *labels_of(finding)])
        )
    if any(is_foreign(output.fact) for output in run.forward.outputs):
        return replace(
            finding,
            hint=(
                "No torch op made the result. If a compiled kernel does, "
                "call it in an autograd.Function with a backward."
            ),
        )
    return replace(
        finding,
        hint=(
            "The trace shows no cut, hook or single backward that explains this. "
            "Check smaller parts of the code to narrow it down."
        ),
    )


def cancels(name: str) -> str:
    return f"{name} is wrong by itself, but its error cancels in the whole"
