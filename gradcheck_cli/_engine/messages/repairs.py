"""Wording the edit that mends a gradient, or the statements to suspect."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..._model.paths import shown
from ..._model.records import CHANGE, PATCH, Finding
from ..._model.wording import count
from ..util import source
from ..util.source import Site
from .labels import labels_of


class Mend(NamedTuple):
    site: Site
    diff: str
    passes: str  # "the case" or "this call"
    held: int  # the number of other shapes on which it is right too...
    shapes: int  # ...and of those that were tried
    others: Sequence[Site]  # where another edit does as well
    is_certain: bool  # it is the only one, and adds no code


def with_inputs_named(finding: Finding, right: Sequence[str], wrong: Sequence[str]) -> Finding:
    if len(right) + len(wrong) < 2 or not wrong:
        return finding
    named = {"wrong for": list(wrong)} | ({"right for": list(right)} if right else {})
    return replace(finding, evidence={**finding.evidence, **named})


def with_patch(finding: Finding, mend: Mend) -> Finding:
    """A file outside the working folder gets the same diff under another key, since `git apply` would refuse it."""
    role = "this line is wrong" if mend.is_certain else "changing this line makes the gradient right"
    others = [(site, "an edit of this line would do too") for site in mend.others]
    hint = f"With this change {mend.passes} passes, also on other values"
    if mend.held == mend.shapes:
        hint += f" and at {count(mend.held, 'other shape')}." if mend.held else "."
    else:
        hint += f", but it is right at only {mend.held} of {count(mend.shapes, 'other shape')}."
    key = CHANGE if os.path.isabs(shown(mend.site.file)) else PATCH
    places = source.locations([(mend.site, role), *(others or labels_of(finding))])
    evidence = {**finding.evidence, key: mend.diff}
    return replace(finding, hint=hint, locations=places, evidence=evidence, verified=True)


def with_suspects(finding: Finding, suspects: Sequence[Site]) -> Finding:
    if not suspects:
        return finding
    role = "suspect: the wrong gradients depend on this line, and the right ones do not"
    own = labels_of(finding)
    return replace(finding, locations=source.locations([*own[:1], *((site, role) for site in suspects), *own[1:]]))
