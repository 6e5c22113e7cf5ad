"""Wording what a search found, and what it covered."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..._model.records import Finding
from ..._model.wording import count, nearest_or_all

MAX_LISTED = 12
VARIANT = "variant"  # the key of a finding's evidence that lists the mutations

KINKED = "forward has no derivative at that point, though a finite gradient would serve"
DECLARED = "backward refuses it in so many words"
NEW_FORM = "the code may not be meant for inputs of that form"
CHOSEN = "that may be what the setting is for"
SURROGATE = "forward is then a step function of that input, so backward may be a surrogate on purpose"
OUT_OF_RANGE = "that number may be outside the option's range"
TOO_LARGE = "the variant may simply be too large"


class SearchEnding(enum.Enum):
    """Why a search stopped early."""

    NO_TIME = "the time limit ended it"
    NO_DEVICE = "a kernel failed on a probe, after which the device runs nothing more"
    FOUND = "it stopped at the first failure"
    TOO_MANY_LOST = "it stopped after too many variants had ended the process"


WARY = (
    "the process crashed after the search had asked forward about shapes that do not match, "
    "so it began again and left rank, broadcasting, optional tensors and the parting of equal sizes alone"
)

KEPT = "the case keeps it"
ONE_LENGTH = "forward took no other length, or every other broke what the example's values show"
REFUSED = "forward refused every variant, or gave values that are not finite"
BREAKS_FACTS = "every variant broke what the example's values show, or was too large"
NO_BUDGET = "the budget ran out; raise --search-budget"
TIED = "it moves only with the size that it stands for"
IDLE = "forward does not depend on it"
NO_OTHER = "no other value was found that forward takes"


def derived(names: Sequence[str]) -> str:
    return f"only backward reads {_listed(names)}, which may have to be worked out afresh from the other inputs"


def coincidence(number: str, size: str) -> str:
    return f"it passes while {number} equals {size}, as in the example"


def doubted(finding: Finding, doubt: str) -> Finding:
    return replace(finding, severity="warning", evidence={**finding.evidence, "only a warning": doubt})


def of_variant(finding: Finding, clauses: Sequence[str], edits: Sequence[str]) -> Finding:
    when = " and ".join(clauses)
    evidence = {"needs": f"fails when {when}", VARIANT: list(edits), **finding.evidence}
    return replace(finding, message=f"when {when}, {finding.message}", evidence=evidence)


def unknown_keep(name: str, known: Sequence[str]) -> Finding:
    message = f"keep names {name!r}, which the case does not have{nearest_or_all(name, known)}"
    return Finding("load-error", message, "Name an argument, parameter or attribute as the report does.")


def coverage(valid: int, tried: int, varied: Mapping[str, Sequence[int]], ending: SearchEnding | None) -> str:
    """Say what the search checked. `varied` gives the valid lengths of each size, and nothing for any other knob."""
    if not valid:
        why = f"none of its {count(tried, 'variant')} was valid" if tried else "it found nothing that it could vary"
        text = f"the search checked nothing: {why}"
    else:
        knobs = [name + _span(lengths) for name, lengths in varied.items()]
        text = f"the search checked {count(valid, 'valid variant')} of {tried:,} tried, varying {_listed(knobs, '; ')}"
    return f"{text}; {ending.value}" if ending else text


def _span(lengths: Sequence[int]) -> str:
    if len(set(lengths)) > 1:
        return f" from {min(lengths)} to {max(lengths)}"
    return f" to {lengths[0]}" if lengths else ""


def undecided(number: int) -> list[str]:
    return [f"the search met {count(number, 'variant')} on which the full check was inconclusive"] if number else []


def too_slow(lengths: Mapping[str, int]) -> list[str]:
    sizes = _listed([f"{name} from {length} on" for name, length in lengths.items()])
    return [f"the search left out {sizes}, which would take too long; raise --timeout"] if lengths else []


def not_varied(reasons: Mapping[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    return [f"the search did not vary {_listed(names)}: {reason}" for reason, names in by_reason.items()]


def _listed(names: Sequence[str], comma: str = ", ") -> str:
    rest = len(names) - MAX_LISTED
    return comma.join(names[:MAX_LISTED]) + (f"{comma}and {rest} more" if rest > 0 else "")
