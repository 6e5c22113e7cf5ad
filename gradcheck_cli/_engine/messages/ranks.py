"""Wording what goes wrong between ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..._model.ranks import COLLECTIVES, on_rank, spoken
from ..._model.records import Finding
from ..call.targets import Target
from ..trace.facts import Call, Op
from ..util import source
from ..util.source import Label, Site
from .labels import call_labels, forward_labels
from .trials import waiver_hint

__all__ = ["on_rank"]

NOTHING_HERE = "this rank has nothing for it to look at"
NOT_ISOLATED = "not every rank makes its calls, or they cannot be repeated"
A_CALL_IS_WRONG = "a call in it is wrong"
IN_PAIRS = "it uses send and recv, which take only contiguous tensors"
_TRANSPOSES = {
    "all_gather": "The gradient of all_gather is reduce_scatter: sum over the ranks, then take this rank's part.",
    "reduce_scatter": "The gradient of reduce_scatter is all_gather.",
    "all_reduce": "The gradient of all_reduce is all_reduce, unless every rank goes on to compute the same loss.",
    "all_to_all": "The gradient of all_to_all is all_to_all, with the splits exchanged.",
    "broadcast": "The gradient of broadcast is reduce, to the rank that sent.",
    "reduce": "The gradient of reduce is broadcast.",
    "scatter": "The gradient of scatter is gather.",
    "gather": "The gradient of gather is scatter.",
    "send": "The gradient of what was sent must be received from the same rank.",
    "recv": "The gradient of what was received must be sent back.",
}


class Mention(NamedTuple):
    """A collective, as a finding speaks of it."""

    name: str
    site: Site | None
    in_backward: bool
    tensors: str = ""

    @property
    def label(self) -> Label:
        return self.site, f"{'backward' if self.in_backward else 'forward'} calls {self.name} here"


def advised(finding: Finding, rank: int, factor: float | None, ranks: int, *, partial: bool) -> Finding:
    """`partial` says that the ranks' gradients for a shared input must be added up."""
    hint = finding.hint
    if partial:
        hint = "Each rank holds only its own part of it. Sum the parts over the ranks in backward, with all_reduce."
    elif factor and math.isclose(factor, ranks, rel_tol=1e-2):
        hint = "That is the number of ranks: backward sums what every rank already holds whole, or undoes an average."
    elif factor and math.isclose(1 / factor, ranks, rel_tol=1e-2):
        hint = "That is one over the number of ranks: backward averages, as DDP does, or leaves out a sum."
    return replace(finding, hint=hint, evidence={"rank": rank, **finding.evidence, "input": finding.names[-1]})


def _collectives(launched: Sequence[Mention]) -> dict[str, str]:
    names = [dict.fromkeys(one.name for one in launched if one.in_backward == phase) for phase in (False, True)]
    return {COLLECTIVES: "; ".join(f"{', '.join(n) or 'none'} in {p}" for n, p in zip(names, _PASSES, strict=True))}


_PASSES = ("forward", "backward")


def in_call(finding: Finding, call: Call, launched: Sequence[Mention], on_copy: Mention | None = None) -> Finding:
    """`on_copy` is a collective that wrote its result into a temporary tensor."""
    forward, backward = ([one for one in launched if one.in_backward == phase] for phase in (False, True))
    returns, *called = call_labels(call)
    labels, hint = [returns, *(one.label for one in (*backward[-1:], *forward[:1])), *called], finding.hint
    if on_copy:
        labels.insert(0, (on_copy.site, f"{on_copy.name} writes into a copy here"))
        hint = f"{on_copy.name} works in place, on a copy that is made on its own line. Name the copy, and use that."
    elif forward and not backward and finding.cause is None:
        hint = f"Forward calls {forward[0].name}, and backward no collective. {_TRANSPOSES.get(forward[0].name, '')}"
    return replace(
        finding,
        message=f"in {call.name}, {finding.message}",
        hint=hint.strip() + waiver_hint(finding.code, call.names),
        locations=source.locations(labels),
        evidence={**finding.evidence, "function": call.name, **_collectives(launched)},
        names=(*call.names, *finding.names),
    )


def in_whole(finding: Finding, target: Target, launched: Sequence[Mention]) -> Finding:
    labels = [*[one.label for one in launched if one.site][:2], *forward_labels(target)]
    return replace(finding, locations=source.locations(labels), evidence={**finding.evidence, **_collectives(launched)})


def parts_at(finding: Finding, op: Op, name: str) -> Finding:
    return replace(finding, locations=source.locations([(op.site, f"{name} meets this rank's own values here")]))


def severed(finding: Finding, collective: Mention, name: str) -> Finding:
    hint = (
        f"torch.distributed.{collective.name} is not differentiable. Use torch.distributed.nn.functional, or a "
        f"Function of your own. {_TRANSPOSES.get(collective.name, '')}"
    )
    return replace(
        finding,
        code="graph-cut",
        message=f"autograd does not see {collective.name}, so {finding.message}",
        hint=hint.strip(),
        locations=source.locations([(collective.site, f"{collective.name} cuts the graph here")]),
        evidence={**finding.evidence, COLLECTIVES: collective.name},
        names=(name, collective.name),
        cause=None,
    )


def _declaration(names: Sequence[str]) -> str:
    quoted = ", ".join(f'"{name}"' for name in names)
    return f"replicated=({quoted}{',' * (len(names) == 1)})"


def passes_if_declared(finding: Finding, names: Sequence[str]) -> Finding:
    hint = (
        f"With {_declaration(names)} added, the case passes. Declare that if every rank holds one and the same value "
        f"there. If not: {finding.hint}"
    )
    return replace(finding, hint=hint.removesuffix(" If not: "), evidence={**finding.evidence, "passes with": names})


def counted_on_each_rank(names: Sequence[str]) -> str:
    return (
        f"{', '.join(names)} came out the same on every rank, and counted once for each; "
        f"if the loss takes it only once, declare {_declaration(names)}"
    )


def outputs_apart(target: Target, name: str, rank: int, gap: float) -> Finding:
    message = f"{name} is declared replicated, but rank {rank} has other values for it"
    hint = "Look for a missing all_reduce or all_gather, an input that is not replicated, or random numbers."
    evidence = {"rank": rank, "relative difference": float(f"{gap:.3g}")}
    return Finding(
        "replica-divergence", message, hint, source.locations(forward_labels(target)), evidence, names=(name,)
    )


def laid_out_otherwise(collective: str) -> str:
    return f"{collective} goes by the order in memory, and is given a non-contiguous tensor unlike the other ranks'"


def unknown_name(pattern: str, known: Sequence[str]) -> Finding:
    message = f"replicated holds {pattern!r}, which names no input or output"
    return Finding("load-error", message, f"The names are {', '.join(known[:20])}.")


def cannot_replicate(name: str) -> Finding:
    message = f"{name} is declared replicated, but the ranks give it different shapes or dtypes"
    return Finding("load-error", message, "Give every rank the same, or take it out of replicated.")


def out_of_step(waiting: Mapping[int, Mention], gone: Mapping[int, Site | None]) -> Finding:
    """`gone` are the ranks that returned, each with its last line. The others had come to a collective."""
    groups: dict[Mention, list[int]] = {}
    for rank, mention in waiting.items():
        groups.setdefault(mention, []).append(rank)
    (first, ranks), *others = sorted(groups.items(), key=lambda pair: -len(pair[1]))
    labels: list[Label] = [(site, f"rank {rank} goes on without it here") for rank, site in gone.items()]
    labels += [(one.site, f"{spoken(some)} at {one.name} here") for one, some in (*others, (first, ranks))]
    if gone or not others:
        odd, message = min(gone or ranks), f"{first.name} on {spoken(ranks)} would wait for ever"
        message += f", since {spoken(gone)} never came to it" if gone else ""
    else:
        (other, some), odd = others[0], others[0][1][0]
        shown = (lambda one: f"{one.name} of {one.tensors}") if other.name == first.name else (lambda one: one.name)
        message = f"{shown(first)} on {spoken(ranks)} meets {shown(other)} on {spoken(some)}"
    hint = "Every rank of a group must launch the same collectives in the same order, on tensors that fit together."
    sites = {**gone, **{rank: mention.site for rank, mention in waiting.items()}}
    lines = [f"rank {rank}: line {site.line}" for rank, site in sorted(sites.items()) if site]
    return Finding("timeout", message, hint, source.locations(labels), {"rank": odd, "ranks were at": lines})


def not_checked(check: str, reason: str) -> str:
    return f"the {check} check was left out: {reason}"
