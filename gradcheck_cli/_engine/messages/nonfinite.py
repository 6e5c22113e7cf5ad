"""Wording the origin of a NaN or Inf."""

from collections.abc import Sequence
from dataclasses import replace

from ..._model.records import Finding
from ..compat.op_names import DIVISIONS
from ..trace.facts import OPTIMISER_STEP, NonFiniteOrigin
from ..util import source
from ..util.source import Site
from .trials import Trial, confirmed

ROUNDING = 1e-5  # a negative operand this small beside the rest of its tensor is a zero that rounding moved

_POSITIVE_ONLY = {"sqrt", "sqrt_", "rsqrt", "pow", "pow_", "log", "log_", "log2", "log10"}
_MASKED = "A whole row is -inf. Leave at least one entry of each row unmasked, or mask with a large finite number."
_EMPTY = "If no element counts, the mean is 0 / 0. Sum instead, and divide by the count clamped to at least 1."
_NO_ZEROS = "torch.where(x == 0, 1, x)"
_HINTS = {
    "std": "std has no slope where all the values are equal. Use (var + eps).sqrt().",
    **dict.fromkeys(
        ("exp", "expm1", "cosh", "sinh"),
        "It overflows. Clamp its operand first, even in a branch that where() discards, or use logsumexp or softplus.",
    ),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "multi_head_attention_forward"), _MASKED),
    **dict.fromkeys(("mean", "cross_entropy", "nll_loss"), _EMPTY),
    OPTIMISER_STEP: "Lower the learning rate, or keep the parameters in float32: in 16 bits, Adam's eps rounds to 0.",
    **dict.fromkeys(
        ("acos", "asin", "arccos", "arcsin", "atanh"),
        "Clamp its operand to just inside -1 and 1, as in x.clamp(-1 + 1e-6, 1 - 1e-6).",
    ),
    **dict.fromkeys(
        ("eigh", "svd", "eig"),
        "Its gradient is infinite at repeated values, such as the zeros of a matrix of low rank. "
        "Add a little noise to the matrix to separate them, as in x + 1e-4 * torch.randn_like(x), "
        "or use only the values.",
    ),
    **dict.fromkeys(
        ("atan2", "angle", "hypot"),
        "It has no slope where both parts are 0. Replace those entries with where() before this op.",
    ),
}


def _is_negative(origin: NonFiniteOrigin) -> bool:
    operand = origin.operand
    return origin.op in _POSITIVE_ONLY and operand is not None and operand.value < -ROUNDING * max(operand.largest, 0.1)


def clamp_suits(origin: NonFiniteOrigin, *, in_output: bool) -> bool:
    """Whether to advise a clamp: for an operand of zero, or a negative one whose result is discarded."""
    if origin.operand is None or origin.op not in (*_POSITIVE_ONLY, *DIVISIONS):
        return False
    if _is_negative(origin):
        return not in_output
    return origin.operand.value == 0 or (origin.op in _POSITIVE_ONLY and origin.operand.value < 0)


def _value(origin: NonFiniteOrigin) -> str:
    assert origin.operand is not None
    return f"Its {'divisor' if origin.op in DIVISIONS else 'operand'} is {origin.operand.value:.3g}"


def _clamp(least: float = 1e-12) -> str:
    return f"x.clamp(min={least:g})"


def _guard_too(origin: NonFiniteOrigin, way: str) -> str:
    return (
        f"{_value(origin)}. Masking the result afterwards does not help the gradient, "
        f"so guard the operand too, as in {way}."
    )


def _keep_away(origin: NonFiniteOrigin, way: str) -> str:
    return (
        f"{_value(origin)}. Keep it away from 0 before this op, as in {way}: "
        "masking the result afterwards does not help the gradient."
    )


def _stable_form(op: str) -> str:
    return "After a softmax or a sigmoid, use log_softmax or logsigmoid instead." if op.startswith("log") else ""


def _hint(origin: NonFiniteOrigin, *, in_output: bool) -> str:
    operand, op = origin.operand, origin.op
    if origin.evidence.get("divisor") == 0:
        return "It divides by a plain number that is 0. If that is a count, skip the empty case, or use max(count, 1)."
    if operand is not None and _is_negative(origin):
        if not in_output:
            return _guard_too(origin, _clamp())
        return (
            f"Its operand is {operand.value:.3g}, and must not be negative. Keep it positive where it is computed, "
            "as softplus, sigmoid, exp or abs would. A clamp here would hide that, "
            "and give those elements no gradient."
        )
    if operand is not None and clamp_suits(origin, in_output=in_output):
        way = f"{_NO_ZEROS}, or {_clamp()} if it is never negative" if op in DIVISIONS else _clamp()
        return f"{_keep_away(origin, way)} {_stable_form(op)}".strip()
    if (
        op in ("var", "std", "var_mean", "std_mean")
        and origin.kind == "computed"
        and operand
        and operand.per_result == 1
    ):
        return (
            f"Each result is taken over a single value, so {op} divides by 1 - 1 = 0. "
            "Pass correction=0 (or unbiased=False), or give it more values."
        )
    if op in _HINTS:
        return _HINTS[op]
    if origin.earlier:
        return (
            "An infinite mask value meets 0 or another infinity here. Apply the mask with masked_fill or where, "
            "after this op."
        )
    if origin.value != "NaN" and origin.kind == "computed":
        return (
            "The result is too large for its dtype. If the values grow from step to step, "
            "lower the learning rate or scale the data down."
        )
    return "Keep its operands within the range where it and its slope are finite."


def nonfinite_finding(
    origin: NonFiniteOrigin | None, victim: str, *, fallback: Site | None = None, names: Sequence[str] = ()
) -> Finding:
    """The finding for a NaN or Inf that began at `origin` and reaches `victim`.

    `names` are given if the victim is a gradient, behind outputs that are finite.
    """
    if origin is None:
        hint = "No traced op made it. If the code calls NumPy or a compiled kernel, check what that is given."
        places = source.locations([(fallback, "in this function")])
        return Finding("non-finite", f"{victim} is not finite", hint, places, names=tuple(names))
    op, hint = origin.op, _hint(origin, in_output=not names)
    if origin.kind == "uninitialised":
        message = f"memory from {op} that was never written reaches {victim}"
        hint = "Make the buffer with zeros, or write every element of it."
        places = source.locations([(origin.site, "the buffer is made here")])
        return Finding("nondeterministic", message, hint, places, names=tuple(names))
    if op == OPTIMISER_STEP and origin.earlier:
        message = f"{op} makes {origin.value} in float16 weights, where its eps rounds to 0, and it reaches {victim}"
        hint = "Keep the weights in float32 and use autocast. With float16 weights, eps has to be 1e-4 or so."
        places = source.locations([(origin.earlier, "the optimiser is built here"), (origin.site, "it begins here")])
        return Finding("non-finite", message, hint, places, {"op": op, **origin.evidence}, names=tuple(names))
    if origin.kind == "input":
        message = f"{op} carries a non-finite value of {origin.evidence.get('input', 'its data')} into {victim}"
        hint = (
            "Clean the data, or replace those entries before this op. Masking them afterwards does not help, "
            "since 0 times NaN is NaN."
        )
    elif origin.kind == "overflow":
        message = f"a gradient overflows between the loss and {op}, and it reaches {victim}"
        hint = "It is too large for its dtype. If it grows from step to step, lower the learning rate or clip it."
    elif origin.kind == "backward":
        message = f"the backward of {op} makes {origin.value} from a finite upstream gradient, and it reaches {victim}"
    else:
        message = f"{op} makes {origin.value}, and it reaches {victim}"
    negative = origin.operand.site if origin.operand and _is_negative(origin) else None
    labels = [
        (origin.site or fallback, "it is first seen here" if origin.kind == "overflow" else "it begins here"),
        (origin.earlier, "the infinite mask is made here"),
        (negative, "the negative operand is made here"),
    ]
    return Finding(
        "non-finite", message, hint, source.locations(labels), {"op": op, **origin.evidence}, names=tuple(names)
    )


def after_guarding(finding: Finding, origin: NonFiniteOrigin, least: float | None, trial: Trial) -> Finding:
    """Reword the hint after a guard on the operand made the case pass.

    `least` is the bound of that clamp, or None if the zeros were replaced.
    """
    if least is None:
        return confirmed(finding, trial, _keep_away(origin, _NO_ZEROS), "With that guard")
    advise = _guard_too if _is_negative(origin) else _keep_away
    return confirmed(finding, trial, advise(origin, _clamp(least)), "With that clamp", _stable_form(origin.op))


def unguardable(finding: Finding, origin: NonFiniteOrigin, *, harmful: bool) -> Finding:
    """Reword the hint after no guard on the operand helped. `harmful` says that one changes finite outputs."""
    outcome = "would change outputs that are finite now" if harmful else "does not mend it"
    stable = _stable_form(origin.op)
    step = f"{stable} Otherwise find" if stable else "Find"
    return replace(finding, hint=f"{_value(origin)}, and a clamp there {outcome}. {step} where that value comes from.")
