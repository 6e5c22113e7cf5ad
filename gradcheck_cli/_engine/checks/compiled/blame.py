"""Where compiled code parts from eager mode: at which stage of the compiler, and at which op or Function."""

import contextlib
from collections import defaultdict

from torch import Tensor

from ...._model.records import Finding
from ...call.compiled import GraphOp, compiled, keeping_values, left_eager
from ...call.repeatable import OutOfTime, Raised
from ...call.targets import Target
from ...call.traced_run import TracedRun, observe
from ...hooks import compiling
from ...messages.compiled import CompiledCulprit, Stage, located
from ...numeric.closeness import Difference, tensors_differ
from ...trace.facts import Call
from ...trace.recorder import Recorder
from ...util.precision import loose_tolerance
from ..protocol import Context
from .attempts import Compilation, attempt

MAX_FUNCTIONS = 8
TIGHTER = 8  # how many times closer than the loose tolerance the two results of one line have to be
_STAGES: dict[str, Stage] = {"eager": "python", "aot_eager": "autograd"}


def explain(finding: Finding, target: Target, context: Context, tried: Compilation) -> Finding:
    assert context.compile is not None and tried.outcome is not None
    run, backend = target.run, context.compile
    # Each of these does all that the one before it does, and more.
    for earlier in _STAGES:
        if earlier == backend or (first := attempt(run, compiling.compiler_named(earlier), context)).outcome:
            backend, tried = earlier, tried if earlier == backend else first
            break
    stage, culprit = _STAGES.get(backend, "code"), None
    with contextlib.suppress(OutOfTime):  # the stage is worth having alone
        culprit = _in_python(run, context, tried) if stage == "python" else _by_halving(run, context, backend, tried)
    assert tried.outcome is not None
    return located(finding, target, tried.outcome, stage, culprit)


def _in_python(run: TracedRun, context: Context, tried: Compilation) -> CompiledCulprit | None:
    """Find the Function, op or hook that is at fault where tracing alone changes the result."""
    if isinstance(tried.outcome, Raised):
        return None  # the error has the line
    calls = list({call.callee.identity: call for call in reversed(run.calls) if call.callee.cls}.values())
    for call in calls[:MAX_FUNCTIONS]:
        with left_eager(call.callee.cls):
            again = attempt(run, compiling.compiler_named("eager"), context)
        if again.outcome is None:
            return CompiledCulprit(call.name, call.site, call, is_cured=True)
    if node := _first_other_value(run, context):
        return _culprit(run, node)
    # Every value agrees and no Function is at fault, which leaves the hooks to change a gradient.
    hook = next((op for op in run.trace.ops if op.name == "register_hook"), None)
    in_gradient = isinstance(tried.outcome, Difference) and tried.outcome.role == "gradient"
    return CompiledCulprit("a gradient hook", hook.site, None) if hook and in_gradient else None


def _first_other_value(run: TracedRun, context: Context) -> GraphOp | None:
    """Return the op on the first line whose compiled result differs from eager mode's.

    Lines are compared by their last results, since the two tracers divide a line into different ops.
    """
    kept: list[tuple[GraphOp, Tensor]] = []
    with compiled(run.subject, keeping_values(kept)) as (other, _):
        other.evaluate()
    trace = observe(run.subject, context.rng("first run"), Recorder(keep_values=True, samples=False)).trace
    eager: dict[object, list[Tensor]] = defaultdict(list)
    for op in trace.ops:
        if op.site and op.serial in trace.values:
            eager[op.site[:2]].append(trace.values[op.serial])
    tolerance, unpaired = loose_tolerance(run.lowest_precision) / TIGHTER, None
    for (node, value), following in zip(kept, [*(node.site for node, _ in kept[1:]), None], strict=True):
        if node.site is None or node.site == following:
            continue
        if node.site[:2] not in eager:  # a branch that eager mode does not take
            unpaired = unpaired or node
        elif value.numel() and all(tensors_differ(value, theirs, tolerance) for theirs in eager[node.site[:2]]):
            return unpaired or node
    return unpaired


def _by_halving(run: TracedRun, context: Context, backend: str, tried: Compilation) -> CompiledCulprit | None:
    """Find the op that must be compiled, with all those before it, for the result to part from eager mode's."""
    nodes, compiler = tried.captured.nodes, compiling.compiler_named(backend)
    fine, parted = 0, len(nodes)
    while parted - fine > 1:
        middle = (fine + parted) // 2
        outcome = attempt(run, compiler, context, middle).outcome
        if isinstance(outcome, Raised) and not isinstance(tried.outcome, Raised):
            return None  # the graph cannot be cut there
        fine, parted = (fine, middle) if outcome else (middle, parted)
    return _culprit(run, nodes[parted - 1]) if nodes else None


def _culprit(run: TracedRun, node: GraphOp) -> CompiledCulprit:
    """Describe a node of the graph as the culprit. A Function is one node, with the line that calls it."""
    calls: list[Call] = [
        op.call for op in run.trace.ops if op.call and op.site and node.site and op.site[:2] == node.site[:2]
    ]
    named = (call for call in calls if node.label.partition(".")[0] in (call.names[-1], "autograd_function_apply"))
    call = next(named, None)
    return CompiledCulprit(call.name if call else node.label, node.site, call)
