"""Wording a term of the loss that trains nothing or too little, and a checkpoint that computes something else."""

import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..._model.records import Finding
from ..trace.facts import Cut, Op
from ..util import source
from ..util.source import Site
from .cuts import cut_finding
from .training import function_of_cut

_UNPRESERVED = re.compile(r"""preserve_rng_state['"]?\s*[=:]\s*False""")


def lost_term(cuts: Sequence[Cut], name: str, added_at: Site | None) -> Finding:
    """The finding for a term of the loss that `cuts` keep out of the graph. One block of no_grad counts once."""
    places: dict[Site | None, Cut] = {}
    unfrozen = [cut for cut in cuts if cut.op != "requires_grad_"]  # a critic is frozen while its generator trains
    for cut in unfrozen or cuts:
        places.setdefault(cut.cause.switch or cut.site, cut)
    shown, names = list(places.values()), function_of_cut(cuts[0])
    finding = cut_finding(shown, "a term of the loss", {"term": name}, after=added_at, names=names, most=len(shown))
    if len(shown) == 1:
        return finding
    lines = ", ".join(str(line) for line in sorted(site.line for site in places if site))
    warning = (
        f"The term is cut in {len(shown)} places (lines {lines}): mend each one that is not a fixed target, "
        "since the others are no longer reported once one is mended."
    )
    return replace(finding, hint=f"{warning} {finding.hint}")


def partly_lost_term(cut: Cut, name: str, added_at: Site | None) -> Finding:
    victim, names = "a part of a term of the loss", function_of_cut(cut)
    return replace(cut_finding([cut], victim, {"term": name}, after=added_at, names=names), severity="warning")


def compared_with_itself(name: str, op: Op) -> Finding:
    message = f"a term of the loss is always zero and trains nothing: {op.label} compares a value with itself"
    hint = (
        "Look for a stored value that is overwritten before it is used, or for one variable on both sides. "
        "If this is meant, waive it with --ignore zero-gradient."
    )
    sides = ((info.provenance.site, "one side is made here") for info in op.operands[:2])
    places = source.locations([(op.site, "the two sides are equal here, at every step"), *sides])
    return Finding("zero-gradient", message, hint, places, {"term": name}, severity="warning")


def other_recomputation(op: Op, gap: float, backward: Site | None, *, draws: bool) -> Finding:
    what = "its output has" if op.name == "CheckpointFunction" else f"{op.label} gives"
    message = f"when a checkpoint runs again in backward, {what} other values, so the gradient is not that of the loss"
    hint = "Whatever it reads must be as it was in forward: look for a counter, a flag or a buffer that has changed."
    labels = [(op.site, "these values differ"), (backward, "it runs again from here")]
    if draws:
        hint = "Leave preserve_rng_state=True, and draw from torch's default generator inside a checkpoint."
        files = dict.fromkeys(site.file for site in (op.site, backward) if site)
        labels[:0] = [(site, "the random state is not kept") for file in files for site in _unpreserved_in(file)][:1]
    evidence = {"op": op.label, "relative difference": gap}
    return Finding("wrong-gradient", message, hint, source.locations(labels), evidence, names=("checkpoint",))


def _unpreserved_in(file: str) -> Iterator[Site]:
    """The option is often given far from the call, to a wrapper or a trainer."""
    for number, line in enumerate(linecache.getlines(file), 1):
        if _UNPRESERVED.search(line.partition("#")[0]):
            yield Site(file, number)
