"""Wording a backward pass that reaches a graph which an earlier one has freed."""

import re
from collections.abc import Sequence

from ..._model.records import Finding, Location
from ..compat import torch_nodes
from ..trace.facts import TensorInfo
from ..trace.graph import BackwardPass, NodeNote
from ..trace.tracer import Tracer
from ..util import source
from ..util.source import Label, Site
from ..util.tensors import describe


def reused(watched: BackwardPass, node: torch_nodes.Node, trace: Tracer) -> Finding:
    """The finding for a backward pass that reaches a freed graph.

    It walks from the failing node towards the loss, to the tensor that joins the old graph to the new.
    """
    joint, carried, user = node, watched.notes.get(node), None
    while (node := watched.consumers.get(node)) is not None:
        user = watched.notes[node]
        if user is None or not user.freed:
            break
        joint, carried, user = node, user, None
    if carried is None:
        hint = "Compute it again for each backward."
        places = source.locations([(watched.site, "backward is called here")])
        return Finding(
            "graph-reused", "backward reaches a tensor whose graph an earlier backward has freed", hint, places
        )
    freed = carried.freed if isinstance(carried.freed, Site) else None
    made: list[Label] = []
    if carried.attribute:
        made.append((carried.attribute.site, f"it is kept as {carried.attribute.name} here"))
    made += [(carried.op.site, "the tensor is made here"), (user.op.site if user else None, "it is used again here")]
    used = _results_used(carried, user)
    result = used[0] if len(used) == 1 else None
    first, hint = _advice(watched, joint, carried, used, freed, trace)
    labels = [*first, *made, (freed, "this backward freed its graph"), (watched.site, "backward is called here")]
    what = f"the attribute {carried.attribute.name}" if carried.attribute else _named(carried, result)
    message = f"backward reaches {what}, whose graph an earlier backward has freed"
    evidence = {"tensor": describe(result.shape)} if result else {}
    return Finding("graph-reused", message, hint, source.locations(labels), evidence)


def _results_used(carried: NodeNote, user: NodeNote | None) -> Sequence[TensorInfo]:
    """Those of an op's results that the new graph may go on from, as an RNN's does from its state."""
    storages = {operand.key for operand in user.op.operands} if user else ()
    return [result for result in carried.op.results if result.key in storages] or carried.op.results


def _named(carried: NodeNote, result: TensorInfo | None) -> str:
    results, label = carried.op.results, carried.op.label
    if len(results) < 2:
        return f"the result of {label}"
    return f"result {results.index(result) + 1} of the {len(results)} of {label}" if result else f"a result of {label}"


def _advice(
    watched: BackwardPass,
    joint: torch_nodes.Node,
    carried: NodeNote,
    used: Sequence[TensorInfo],
    freed: Site | None,
    trace: Tracer,
) -> tuple[list[Label], str]:
    """The line to edit, if it is not the one that made the tensor, and the hint."""
    name = carried.attribute.name if carried.attribute else "it"
    cut = carried.detached
    is_its_own = cut and (len(carried.op.results) < 2 or any(one.serial == cut.cause.taken_from for one in used))
    if cut and is_its_own and not cut.usage.used:
        labels: list[Label] = [(cut.site, "it is detached here, but the result is not kept")]
        return labels, "detach() returns a new tensor. Store that in place of the old one."
    if freed is not None and re.search(r"\bgrad\(", Location.at(freed.file, freed.line, "").source):
        hint = "Pass create_graph=True to torch.autograd.grad, or retain_graph=True if its result is not trained on."
        return [(freed, "this call freed its graph")], hint
    place = carried.op.site, carried.op.label
    recurs = any(note and not note.freed and (note.op.site, note.op.label) == place for note in watched.notes.values())
    two_calls = freed is not None and watched.site is not None and freed != watched.site
    if recurs and (carried.attribute or not two_calls):
        return (
            [],
            f"Each step computes {name} anew and hands it to the next. Detach {name} between steps, "
            "or start it afresh.",
        )
    if two_calls:
        return (
            [(freed, "this backward freed its graph")],
            "Two backward calls share it. If the first is not meant to train what made it, "
            "as a discriminator's is not, detach it for that loss. "
            "Otherwise add the losses and call backward once, or pass retain_graph=True to the first call.",
        )
    if trained := _trained_behind(joint, trace):
        return (
            [],
            f"It is computed only once, from {trained}. Compute it again in every step: "
            "detaching it would cut those off from training.",
        )
    return (
        [],
        "It is computed only once. Detach it if what it comes from is not meant to learn, "
        "and otherwise compute it again in every step.",
    )


def _trained_behind(joint: torch_nodes.Node, trace: Tracer) -> str | None:
    """What to call the leaves below a node, if any is a parameter of an optimiser or an input of the case."""
    pending, seen = [joint], {joint}
    while pending:
        node = pending.pop()
        if hasattr(node, "variable") and (name := trace.ledger.fact(node.variable).provenance.name):
            return "parameters that an optimiser steps" if name == "parameter" else f"tensors such as {name}"
        fresh = {child for child, _ in node.next_functions if child is not None} - seen
        pending, seen = pending + list(fresh), seen | fresh
    return None
