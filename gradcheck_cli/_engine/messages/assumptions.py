"""Wording the assumptions that a verdict rests on, and the calls that could not be checked by themselves."""

from collections.abc import Iterator, Sequence

from ..._model.declarations import declaration
from ..._model.wording import count
from ..call.assumptions import Assumption, Basis
from ..call.isolating import Calls, Unrepeatable
from ..call.targets import Target

_CLAIMS = {
    "symmetric": "{} stays symmetric",
    "unused": "{} gets no gradient",
    "equal": "{} stays equal to another input",
    "root": "the loss depends on {} only through R @ R.mT",
    "constrained": "{} stays normalised, triangular or sorted, as it is given",
}
_BASES = {
    Basis.DECLARED: "as declared",
    Basis.CODE: "as forward itself assumes",
    Basis.PROGRAM: "as the program shows",
}
UNREPEATABLE = {
    Unrepeatable.RAISES: "a call cannot be repeated by itself; write a case for it",
    Unrepeatable.IN_STAGES: "each call fills only a piece of a buffer; write a case for the code that makes the calls",
    Unrepeatable.UNEVEN: (
        "its ranks do not launch the same collectives when a call is repeated by itself; write a case for it"
    ),
}


def _claim(assumption: Assumption) -> str:
    return _CLAIMS[assumption.kind].format(assumption.name or "the matrix that it factorises")


def relies_on(target: Target, assumptions: Sequence[Assumption]) -> Iterator[str]:
    """Yield a note for each assumption that a pass needed."""
    owner = f"the backward of {target.name}" if target.call else "the gradient"
    for assumption in assumptions:
        yield f"{owner} is right as long as {_claim(assumption)}, {_BASES[assumption.basis]}"


def declarations_for(target: Target, assumptions: Sequence[Assumption]) -> tuple[str, ...]:
    return tuple(declaration(assumption.kind, target.names, assumption.name) for assumption in assumptions)


def needs_declaring(target: Target, guesses: Sequence[Assumption]) -> str:
    """Word the reason for a call that fails as it is, and not within assumptions that only its values suggest."""
    owner = f"the backward of {target.name}" if target.call else "the gradient"
    claims = " and ".join(map(_claim, guesses))
    flags = " and ".join(f"--assume {text}" for text in declarations_for(target, guesses))
    return f"{owner} is wrong unless {claims}, which nothing shows; if that is meant, declare it with {flags}"


def only_in_the_whole(name: str, reason: str) -> str:
    return f"{name} was checked only as a part of the whole: {reason}"


def calls_left_out(calls: Calls) -> Iterator[str]:
    """Yield a note for each Function of which some call was not checked by itself."""
    for call, why in calls.unrepeatable.items():
        yield only_in_the_whole(call.name, UNREPEATABLE[why])
    for name, kinds in sorted(calls.left_out.items()):
        yield f"{name} has {count(kinds, 'further kind')} of call, checked only as a part of the whole"
