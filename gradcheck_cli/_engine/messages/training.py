"""Wording what only a training run shows: the step of a finding, a lost loss term, and starved parameters."""

from collections.abc import Sequence
from dataclasses import replace

from ..._model.records import Finding
from ..trace.facts import Cut
from ..util.source import Site
from .cuts import cut_finding

MAX_NAMES_SHOWN = 8


def dated(finding: Finding, step: int) -> Finding:
    """Add to a finding the training step at which it was made."""
    return replace(finding, message=f"at step {step}, {finding.message}", evidence={"step": step, **finding.evidence})


def lost_term(cuts: Sequence[Cut], added_at: Site | None) -> Finding:
    """The finding for a term of the loss that `cuts` keep out of the graph. One block of no_grad counts once."""
    places: dict[Site | None, Cut] = {}
    for cut in cuts:
        places.setdefault(cut.cause.switch or cut.site, cut)
    shown = list(places.values())
    finding = cut_finding(shown, "a term of the loss", {}, after=added_at, names=_function_of(cuts[0]), most=len(shown))
    if len(shown) == 1:
        return finding
    lines = ", ".join(str(line) for line in sorted(site.line for site in places if site))
    warning = (
        f"The term is cut in {len(shown)} places (lines {lines}). Mend each one that is not a fixed target: "
        "once one is mended, the others look like targets and are no longer reported."
    )
    return replace(finding, hint=f"{warning} {finding.hint}")


def starved_parameters(cut: Cut, names: Sequence[str]) -> Finding:
    victim = names[0] + (f" and {len(names) - 1} more of the optimiser's parameters" if len(names) > 1 else "")
    evidence = {"never got a gradient": list(names[:MAX_NAMES_SHOWN])}
    finding = cut_finding([cut], victim, evidence, names=(*names, *_function_of(cut)))
    return replace(finding, hint=f"{finding.hint} To freeze them, use requires_grad_(False).")


def _function_of(cut: Cut) -> tuple[str, ...]:
    """The name by which a waiver can pick out the cuts of one function."""
    return (cut.site.function,) if cut.site and cut.site.function.isidentifier() else ()
