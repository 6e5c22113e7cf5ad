"""One outcome from those of several ranks."""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from .records import MAX_LOCATIONS, Finding, Location, Outcome
from .statuses import Among, merge_by_name
from .wording import count

MAX_RANKS = 64  # that we start ourselves, each in a process of its own
GRACE_SECONDS = 10.0  # for the other ranks of a script to end by themselves, once one has broken off
# Keys of a finding's evidence.
WAITED = "waited for another rank"  # it only says where a rank was when another one failed it
ARRIVED_BY = "arrived by"  # the collective that brought a NaN from another rank
COLLECTIVES = "collectives"  # those that the call launched

_ENDINGS = ("crash", "timeout", "out-of-memory")
_UNANSWERED = "Every rank must launch the same collectives in the same order, and take the same number of steps."


def seed_of_rank(seed: int, rank: int) -> int:
    """Far apart, so that `--seed 1` does not give rank 0 what `--seed 0` gives rank 1."""
    return seed + rank * 1_000_003


def spoken(ranks: Collection[int]) -> str:
    *others, last = map(str, sorted(ranks))
    if len(others) > 4:
        return f"ranks {', '.join(others[:3])} and {len(others) - 2} more"
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def on_rank(finding: Finding, rank: int, where: str | None = None) -> Finding:
    message = f"on {where or spoken([rank])}, {finding.message}"
    return replace(finding, message=message, evidence={"rank": rank, **finding.evidence})


def as_waiting(locations: tuple[Location, ...], error: str | None = None) -> Finding:
    """`error` is what the wait ended in."""
    return Finding("timeout", "it waited for another rank", _UNANSWERED, locations, {WAITED: error})


def merged(outcomes: Mapping[int, Outcome]) -> Outcome:
    """Return one outcome for those of all ranks, with each fault once."""
    outcomes = dict(sorted(outcomes.items()))
    every = list(outcomes.values())
    notes = [f"it ran on {count(len(every), 'rank')}", *(note for outcome in every for note in outcome.notes)]
    return replace(
        every[0],
        checks=merge_by_name((check for outcome in every for check in outcome.checks), Among.PLACES),
        findings=tuple(sorted(_findings(outcomes), key=lambda finding: finding.severity != "error")),
        notes=tuple(dict.fromkeys(notes)),
        calls=max(outcome.calls for outcome in every),
        skip=next((outcome.skip for outcome in every if outcome.skip), None),
        needs_new_process=any(outcome.needs_new_process for outcome in every),
        broke_off=any(outcome.broke_off for outcome in every),
    )


def _findings(outcomes: Mapping[int, Outcome]) -> list[Finding]:
    found = [(rank, finding) for rank, outcome in outcomes.items() for finding in outcome.findings]
    waiting = {rank: finding for rank, finding in found if WAITED in finding.evidence}
    found = [pair for pair in found if WAITED not in pair[1].evidence]
    findings = _while_replicas_agreed(merged_findings(found, len(outcomes)))
    if any(finding.code in _ENDINGS for finding in findings):
        findings = [_with_others(one, waiting) if one.code in _ENDINGS else one for one in findings]
    elif waiting and not any(outcome.broke_off for outcome in outcomes.values()):
        findings.append(_unanswered(waiting, [rank for rank in outcomes if rank not in waiting]))
    return findings


def joined(first: Outcome, second: Outcome) -> Outcome:
    """Of two runs, one after the other."""
    return Outcome(
        merge_by_name([*first.checks, *second.checks], Among.PLACES),
        first.findings + second.findings,
        notes=tuple(dict.fromkeys(first.notes + second.notes)),
        calls=first.calls + second.calls,
        broke_off=first.broke_off or second.broke_off,
        flow=second.flow or first.flow,
    )


def merged_findings(found: list[tuple[int, Finding]], size: int) -> list[Finding]:
    """Return each fault once, with the ranks that have it. `size` is the number of ranks."""
    return _once_each(_where_nans_began(found), size)


def _where_nans_began(found: list[tuple[int, Finding]]) -> list[tuple[int, Finding]]:
    """A NaN reaches the other ranks through a collective, or through the gradients of the next step."""

    def lateness(finding: Finding) -> tuple[int, ...]:
        evidence = finding.evidence
        return evidence.get("step", 0), ARRIVED_BY in evidence, "op" not in evidence, "input" in evidence

    earliest = min((lateness(finding) for _, finding in found if finding.code == "non-finite"), default=None)
    return [pair for pair in found if pair[1].code != "non-finite" or lateness(pair[1]) == earliest]


def _while_replicas_agreed(findings: list[Finding]) -> list[Finding]:
    """A tensor-parallel Function is right only on values that the ranks hold alike, so later it would be blamed too."""
    apart = (one for one in findings if (one.code, one.severity) == ("replica-divergence", "error"))
    last = min((one.evidence.get("step", math.inf) for one in apart), default=math.inf)
    return [one for one in findings if COLLECTIVES not in one.evidence or one.evidence.get("step", 0) <= last]


def _once_each(found: Iterable[tuple[int, Finding]], size: int) -> list[Finding]:
    groups: dict[object, dict[int, Finding]] = {}
    for rank, finding in found:
        groups.setdefault((finding.key, finding.severity), {}).setdefault(rank, finding)
    findings = []
    for group in groups.values():
        rank, finding = next(iter(group.items()))
        if "rank" not in finding.evidence and finding.code != "unused-waiver":
            finding = on_rank(finding, rank, "every rank" if len(group) == size else spoken(group))
        if finding.code != "unused-waiver" or len(group) == size:
            findings.append(finding)
    return findings


def _with_others(finding: Finding, waiting: Mapping[int, Finding]) -> Finding:
    """It also shows where each of the other ranks was."""
    lines: dict[tuple[str, int], list[int]] = {}
    for rank, other in waiting.items():
        for place in other.locations[:1]:
            lines.setdefault((place.file, place.line), []).append(rank)
    places = {(place.file, place.line): place for other in waiting.values() for place in other.locations[:1]}
    shown = [replace(places[line], role=f"{spoken(ranks)} waited here") for line, ranks in lines.items()]
    where = [f"{spoken(ranks)}: {os.path.basename(file)}:{line}" for (file, line), ranks in lines.items()]
    if idle := [rank for rank, other in waiting.items() if not other.locations]:
        where.append(f"{spoken(idle)}: between two calls")
    locations = (*finding.locations[:1], *shown, *finding.locations[1:])[:MAX_LOCATIONS]
    return replace(finding, locations=locations, evidence={**finding.evidence, **({"waiting": where} if where else {})})


def _unanswered(waiting: Mapping[int, Finding], ended: Collection[int]) -> Finding:
    message = f"{spoken(ended)} ended while {spoken(waiting)} waited" if ended else "every rank waited for another"
    errors = [{"error": error} for one in waiting.values() if (error := one.evidence[WAITED])]
    evidence = {"rank": min(ended or waiting), **next(iter(errors), {})}
    return _with_others(Finding("timeout", message, _UNANSWERED, (), evidence), waiting)
