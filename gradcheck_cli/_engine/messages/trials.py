"""Wording a remedy that was tried."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..._model.records import Finding
from ..trace.facts import Call


class Trial(NamedTuple):
    passes: str | None  # "the case" or "the call", if that passes with the remedy
    helps: bool  # the finding is gone, although another fault may remain


def confirmed(finding: Finding, trial: Trial, hint: str, condition: str, untried: str = "") -> Finding:
    """`condition` says what was tried, as in "With the cut removed". `untried` is further advice."""
    tried = f"{hint} {condition}, {trial.passes} passes.".strip()
    return replace(finding, hint=tried + (f" Not tried: {untried}" if untried else ""), verified=True)


def waiver_hint(code: str, names: Sequence[str]) -> str:
    return f" If it is meant, waive it with --ignore {code}:{names[-1]}." if names else ""


def without_waiver(finding: Finding, names: Sequence[str]) -> str:
    """Return the finding's hint without what `waiver_hint` has added to it."""
    return finding.hint.removesuffix(waiver_hint(finding.code, names).strip()).strip()


def deletable(finding: Finding, trial: Trial, call: Call, *, mended: bool) -> Finding:
    """`mended` says that autograd could follow forward only without its cuts and its writes in place."""
    hint = f"With autograd's own derivative of forward in place of this backward, {trial.passes} passes, "
    if mended:
        hint += f"so {call.name} is not needed once forward has no detach, .data, no_grad or write in place."
    else:
        hint += f"so {call.name} is not needed, unless it is for speed: call its forward's body as a plain function."
    waiver = finding.hint.removeprefix(without_waiver(finding, call.names)).strip()
    return replace(finding, hint=f"{hint} {waiver}".strip(), verified=True)


def unless_refuted(finding: Finding, trial: Trial, instead: str) -> Finding:
    """After a trial that did not pass: the hint stands only if its remedy at least removed this finding."""
    return finding if trial.helps else replace(finding, hint=instead)
