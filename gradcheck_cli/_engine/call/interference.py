"""What the trace shows of changes to a graph that autograd was not told of."""

from typing import Any

from ..compat import torch_private
from ..trace.facts import Call, Op
from ..trace.graph import op_of
from .traced_run import TracedRun


def interventions(run: TracedRun) -> list[Op]:
    """Return the ops that register a hook, or that write to a tensor of the graph behind autograd's back."""
    in_graph, found = set(), []
    for op in (op for op in run.trace.ops if op.is_recorded):
        hidden = op.writes and any(fact.key in in_graph and fact.lineage.cuts for fact in op.results)
        if hidden or op.name in ("register_hook", "set_data"):
            found.append(op)
        in_graph |= {fact.key for fact in (*op.operands, *op.results) if fact.lineage.sources and not fact.lineage.cuts}
    return found


def stale_op(run: TracedRun) -> Op | None:
    """Find an op that ran before this call, and whose result backward nevertheless passes through."""
    if run.backward.graph is None or not run.trace.ops:
        return None
    ops = (op_of(node) for node in run.backward.graph.notes)
    return max((op for op in ops if op and op.serial < run.trace.first_serial), key=lambda op: op.serial, default=None)


def late_write(run: TracedRun) -> tuple[Op, Call] | None:
    """Find a write to a tensor that a Function keeps as an attribute of ctx, where autograd does not guard it."""
    calls: dict[int, Call] = {}
    for op in (op for op in run.trace.ops if op.is_recorded):
        if op.writes and op.results and (call := calls.get(op.results[0].key)):
            return op, call
        if op.call is not None:
            calls |= dict.fromkeys(op.call.kept, op.call)
    return None


def module_hooks(run: TracedRun) -> list[Any]:
    holders = (holder for holder in run.subject.inventory.containers if isinstance(holder, dict))
    return [hook for holder in holders for hook in torch_private.backward_hooks(holder)]
