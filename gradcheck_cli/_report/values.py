"""Numbers, shapes and tables as people read them. The text and HTML reports share these words."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from .._model.records import CHANGE, PATCH, CheckStatus, Comparison, TensorSummary

DIGITS = 6


def value(item: object, digits: int = DIGITS) -> str:
    if isinstance(item, float):
        return f"{item:.{digits}g}"
    if isinstance(item, list | tuple):
        return f"[{', '.join(value(part, digits) for part in item)}]"
    return str(item)


def evidence(pairs: Mapping[str, object]) -> list[tuple[str, str]]:
    """A finding's evidence as pairs of key and text. Different numbers get enough digits to tell them apart."""
    numbers = {item for item in pairs.values() if isinstance(item, float) and math.isfinite(item)}
    digits = next(n for n in range(DIGITS, 18) if len({value(item, n) for item in numbers}) == len(numbers))
    return [
        (key, value(item, 2 if key == "bound" else digits)) for key, item in pairs.items() if key not in (PATCH, CHANGE)
    ]


def is_installed(file: str) -> bool:
    return path(file) != file


def path(file: str) -> str:
    """Shorten an installed library's path to begin at its package. Where the environment lies is of no use."""
    return re.sub(r"^.*/(?:site|dist)-packages/", ".../", file)


def seconds(duration: float) -> str:
    return f"{duration:.2f}s" if duration < 10 else f"{duration:.0f}s"


def tensor_table(tensors: Sequence[TensorSummary]) -> list[list[str]]:
    rows = [["", "name", "shape", "dtype", "device", "range"]]
    for tensor in tensors:
        shape = "x".join(map(str, tensor.shape)) or "scalar"
        span = "empty" if tensor.low is None else f"{value(tensor.low, 3)} to {value(tensor.high, 3)}"
        rows.append([tensor.role, tensor.name, shape, tensor.dtype, tensor.device, span])
    return rows


def comparison_table(comparisons: Sequence[Comparison]) -> list[list[str]]:
    rows = [["against CPU", "name", "absolute", "relative", "largest at"]]
    for item in comparisons:
        place = value(item.index) if item.absolute and item.index else "-"
        rows.append([item.role, item.name, value(item.absolute, 2), value(item.relative, 2), place])
    return rows


def checks(done: Sequence[CheckStatus]) -> list[tuple[str, str]]:
    """What was checked and how closely, then what was not and why, each under a label."""
    by_status: defaultdict[str, list[CheckStatus]] = defaultdict(list)
    for check in done:
        by_status[check.status].append(check)
    rows = [("checked", _measured(check)) for check in by_status["pass"] if _has_details(check)]
    if plain := [check.name for check in by_status["pass"] if not _has_details(check)]:
        rows.append(("checked", ", ".join(plain)))
    if by_status["fail"]:
        rows.append(("failed", ", ".join(check.name for check in by_status["fail"])))
    rows += [("unsure", text) for text in _by_reason(by_status["inconclusive"])]
    rows += [("skipped", text) for text in _by_reason(by_status["skipped"])]
    return rows


def _has_details(check: CheckStatus) -> bool:
    return bool(check.dtype or check.sensitivity or check.reason)


def _by_reason(done: Sequence[CheckStatus]) -> list[str]:
    """One line for each reason, with the names of the checks that gave it."""
    by_reason: dict[str | None, list[str]] = {}
    for check in done:
        by_reason.setdefault(check.reason, []).append(check.name)
    return [", ".join(names) + (f": {reason}" if reason else "") for reason, names in by_reason.items()]


def breadth(done: Sequence[CheckStatus]) -> str:
    """What --compile and --search added to a pass, to follow `closeness`."""
    text = ""
    if any(check.name == "compile" and check.status == "pass" for check in done):
        text += "; compiled too"
    return text + "".join(f"; search: {check.reason}" for check in done if check.name == "search")


def closeness(done: Sequence[CheckStatus]) -> tuple[str, bool]:
    """How closely a pass was checked, in a few words, and whether each order that passed has a sensitivity."""
    by_name = {check.name: check for check in done}
    first, second = by_name.get("gradient"), by_name.get("second-order")
    if first is None or first.status != "pass":
        return "gradient not checked" + (f": {first.reason}" if first and first.reason else ""), False
    text = _figures(first)
    if second is None or second.status != "pass":
        return text, bool(first.sensitivity)
    text += ", order 2" if _figures(second) == text else f"; order 2: {_figures(second)}"
    return text, bool(first.sensitivity and second.sensitivity)


def _figures(check: CheckStatus) -> str:
    text = f"sensitivity {check.sensitivity:.2g}" if check.sensitivity else "no stated sensitivity"
    return f"{check.dtype}, {text}" if check.dtype else text


def _measured(check: CheckStatus) -> str:
    text = f"{check.name} in {check.dtype}" if check.dtype else check.name
    if check.sensitivity:
        text += f"; a relative error of {check.sensitivity:.2g} would show"
    return f"{text} ({check.reason})" if check.reason else text


def environment(pairs: Mapping[str, object]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {item}" for key, item in pairs.items() if item is not None)
