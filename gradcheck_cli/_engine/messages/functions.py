"""Wording what kept the calls of a running program from being checked, and what else became of them."""

ONLY_RAISED = "each call with gradients on raised"
NOT_FINITE = "its calls had NaN or Inf among their values"
NOT_DIFFERENTIABLE = "a call had no differentiable output, and so no backward to check"
ON_RANKS = "it was called on several ranks"
WHILE_RECORDED = "it was called only while torch was compiling, tracing or counting ops"
IN_A_TRANSFORM = "it was called only inside vmap or another transform, on values that could not be checked"
UNREACHED = "no backward pass with finite gradients reached a sampled call"
CRASHED = "it crashed when it was repeated on other values, though not on the program's own; write a case for it"
HUNG = "it did not return when it was repeated on other values; write a case for it"
KEEPS_STATE = "it changes some state with every call, which could not be put back between probes; write a case for it"

MISSED = "it communicates, and the other ranks did not come to the same call under diagnose; write a case for it"
RUNS_CODE = "it is given code to run, which may hold a parallel module that cannot be run again; check it on one rank"
DEFERS = "it returns no gradient for a parameter, and what the step gets instead is compared only on one rank"
TOO_LARGE = "its inputs and outputs on all ranks are too large to gather on one; write a smaller case for it"
UNCOMPARED = (
    "it leaves a parameter's gradient to other code, and that could not be checked: it takes an optimiser's step, "
    "and a forward of torch ops"
)


def not_isolated(cause: str) -> str:
    return (
        f"it could not be copied to a process of its own ({cause}), so only the program's own calls were watched; "
        "write a case for it"
    )


def cancels_in_the_program(name: str) -> str:
    return f"{name} is wrong by itself, but its error cancels before it reaches a parameter"


def delayed_and_right(name: str) -> str:
    return f"{name} returns no gradient for a parameter, and what the step gets for it is right"


def some_unresolved(name: str, unresolved: int, checked: int) -> str:
    return f"{unresolved} of the {checked} checks of {name} were inconclusive"


def no_room(needed: int) -> str:
    return f"checking it takes about {needed / 2**30:.2g} GiB, which is not free; write a case for it at a smaller size"
