"""Wording the edit that mends a gradient, or the statements to suspect."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..._model.paths import shown
from ..._model.records import CHANGE, PATCH, Finding
from ..._model.wording import count
from ..repair.attempts import Repair
from ..repair.suspects import Suspect
from ..util import source
from ..util.source import Label, Site
from .labels import labels_of


class Mend(NamedTuple):
    site: Site
    diff: str
    passes: str  # "the case" or "the call"


def with_patch(
    finding: Finding, mend: Mend, held: int, repair: Repair, others: Sequence[Site], *, is_certain: bool
) -> Finding:
    """The patch is right on `held` of the variations that were tried. At `others`, another edit does as well."""
    result = "the gradient" if finding.code in ("wrong-gradient", "backward-missing", "graph-cut") else "the result"
    role = "this line is wrong" if is_certain else f"changing this line makes {result} right"
    hint = f"With this change {mend.passes} passes, also on other values"
    if is_whole := held == repair.variations:
        hint += f" and at {count(repair.shapes, 'other shape')}." if repair.shapes else "."
    else:
        share = f"{held} of {repair.variations} other shapes and options"
        hint += f". It is right at just {share}, so there may be more to mend."
    further = [(site, "an edit of this line would do too") for site in others] or labels_of(finding)
    return replace(_patched(finding, mend, hint, [(mend.site, role), *further]), verified=is_whole)


def with_usual_patch(finding: Finding, mend: Mend) -> Finding:
    labels = labels_of(finding)
    role = next((role for site, role in labels if site and site[:2] == mend.site[:2]), "changing this line mends it")
    return _patched(finding, mend, f"With this change {mend.passes} passes.", [(mend.site, role), *labels])


def _patched(finding: Finding, mend: Mend, hint: str, labels: Sequence[Label]) -> Finding:
    """A file outside the working folder gets its diff under another key, since `git apply` would refuse it."""
    evidence = {**finding.evidence, CHANGE if os.path.isabs(shown(mend.site.file)) else PATCH: mend.diff}
    return replace(finding, hint=hint, locations=source.locations(labels), evidence=evidence, verified=True)


def with_suspects(finding: Finding, suspects: Sequence[Suspect]) -> Finding:
    """A narrow suspect comes before the line that returns the gradient, and any other after it."""
    own = labels_of(finding)
    narrow, rest = (
        [(one.site, _suspicion(one)) for one in suspects if one.is_narrow is kind] for kind in (True, False)
    )
    return replace(finding, locations=source.locations([*narrow[:2], *own[:1], *rest, *own[1:]]))


def _suspicion(suspect: Suspect) -> str:
    if (correction := suspect.correction) is None:
        return "suspect: only wrong gradients depend on this line"
    change = f"{correction.wanted:.4g} and not {correction.was:.4g}"
    if correction.is_a_factor:
        change = f"{correction.wanted / correction.was:.4g} times what it is"
        if correction.changed < correction.size:
            change += f" at {correction.changed} of its {correction.size} elements, such as {correction.index}"
    elif correction.size > 1:
        change += f" at {correction.index}"
        change += f", and otherwise at {correction.changed - 1} more elements" if correction.changed > 1 else ""
    return f"suspect: the gradient is right if this value is {change}"


def unfinished(finding: Finding) -> Finding:
    left = "the search for the cause and a patch, since the time limit was reached; raise --timeout"
    return replace(finding, evidence={**finding.evidence, "left undone": left})


def after_the_other_fault(finding: Finding) -> Finding:
    hint = "A patch must make every check pass, so mend the layout-dependent fault first and run again."
    return replace(finding, hint=f"{hint} {finding.hint}".strip())
