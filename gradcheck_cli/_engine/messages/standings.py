"""Wording why the runner skipped a check, or could not decide it."""

WAIVED = "its finding is waived"
HELD = "the waived values were held constant, and the rest was checked"
FOLLOWS = "what it found follows from an earlier finding"
OUT_OF_TIME = "the time limit was reached although every call returned; raise --timeout, or use smaller inputs"
NO_TIME_LEFT = "the time limit was reached"
DEVICE_LOST = (
    "a kernel failed on the values of a probe, though not on the case's own; "
    "keep the inputs further inside the code's domain"
)
NO_DEVICE_LEFT = "the device has failed"
AVOIDED = "a kernel failed on the values or the layout of its probe"


def check_failed(check: str) -> str:
    return f"the {check} check failed"


def nothing_to_measure(check: str) -> str:
    return f"a waived finding of the {check} check leaves nothing to measure"


def mend_or_skip(reason: str) -> str:
    return f"{reason}; mend it, or skip the case"


def raised_again(error: str) -> str:
    return f"the code raised {error} in a repeated call; make it safe to call again"
