"""Wording a case that cannot be checked as it is written."""

from collections.abc import Mapping

from ..._model.case import Case
from ..._model.codes import CODES
from ..._model.declarations import parse_declaration
from ..._model.records import Finding
from ..._model.waivers import INCONCLUSIVE
from ..util.trees import TooDeep, size_of

_FORM = "Return the function and its arguments, as in `return fn, (x, y)`, or a gradcheck_cli.Case."


def _refusal(message: str, hint: str = _FORM) -> Finding:
    return Finding("load-error", message, hint)


TAKES_ARGUMENTS = _refusal(
    "the case function takes arguments", "A case function takes none: make its inputs inside it."
)
STILL_LAZY = _refusal(
    "the module has lazy parameters that a first call did not initialise", "Call it once in the case function."
)
NO_INPUT = _refusal(
    "there is nothing to differentiate: no argument requires grad",
    "Make a floating-point input with requires_grad=True, or pass a module with parameters.",
)


def too_deep(error: TooDeep) -> Finding:
    return _refusal(
        f"in the arguments or the result, {error}", "Flatten them, or pass only the tensors that the function uses."
    )


def not_a_case(built: object) -> Finding:
    size = f" of {size_of(built)} items" if isinstance(built, tuple | list) else ""
    return _refusal(f"the case function returned {'None' if built is None else 'a ' + type(built).__name__ + size}")


def malformed(case: Case) -> Finding | None:
    """Return a finding for the first field of the case that is not valid. Of a skipped case, only `skip` is read."""
    if case.skip is not None:
        if isinstance(case.skip, str) and case.skip:
            return None
        return _refusal(f"skip is {case.skip!r}, and must be a reason", 'Write skip="needs a GPU", or leave it out.')
    return _malformed_call(case) or _malformed_options(case)


def _malformed_call(case: Case) -> Finding | None:
    if not callable(case.fn):
        return _refusal(f"the first item is a {type(case.fn).__name__}, which cannot be called")
    if case.reference is not None and not callable(case.reference):
        return _refusal(
            f"the reference is a {type(case.reference).__name__}, which cannot be called",
            "Pass a function of the same arguments.",
        )
    if not isinstance(case.kwargs, Mapping) or not all(isinstance(key, str) for key in case.kwargs):
        return _refusal("kwargs must be a dict from names to values", 'Write kwargs={"name": value}.')
    return None


def _malformed_options(case: Case) -> Finding | None:
    if case.order not in (1, 2):
        return _refusal(f"order is {case.order!r}, and must be 1 or 2", "Use order=2 for second derivatives.")
    if not all(isinstance(name, str) for name in case.keep):
        return _refusal("keep must hold names of arguments", 'Write keep=("kernel_size",).')
    if not all(isinstance(name, str) for name in case.replicated):
        return _refusal("replicated must hold names of inputs and outputs", 'Write replicated=("x", "output").')
    for waiver in case.ignore:
        if not isinstance(waiver, str) or waiver.partition(":")[0] not in (*CODES, INCONCLUSIVE):
            return _refusal(
                f"ignore holds {waiver!r}, which is not a finding code", "`gradcheck-cli explain` lists the codes."
            )
    for text in case.assume:
        try:
            parse_declaration(text if isinstance(text, str) else repr(text))
        except ValueError as error:
            return _refusal(f"in assume, {error}", 'Write assume=("symmetric:a",).')
    return None


def lost_beside_threads(*, has_hung: bool) -> str:
    ending = "hung" if has_hung else "crashed"
    return f"the process that checked it {ending}; `gradcheck-cli run` shows the line"
