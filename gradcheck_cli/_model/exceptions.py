"""The third law of a verdict: the same call gets the same verdict by every way in, but for the exceptions listed here.

The manual shows this table, and the conformance test lets a verdict differ only by naming one of its rows.
"""

from typing import NamedTuple


class Departure(NamedTuple):
    ways: str
    what: str
    why: str


# The checks that a call which communicates does not get.
NOT_ON_RANKS = {
    "reference-gradient": "a rank's reference cannot give the gradient that the other ranks' losses send back",
    "device": "a process group has one kind of device",
    "compile": "the compiler's collectives cannot be kept in step",
}

EXCEPTIONS = {
    "unused output": Departure(
        "all",
        "A backward that ignores an output's gradient passes if the program never sends that output one. It fails as "
        "a case by itself, and is inconclusive in tests that run no backward through it.",
        "A case returns the output, and so asks for its gradient. Tests with no backward show nothing either way.",
    ),
    "cancelling pair": Departure(
        "`--gradcheck-calls`",
        "Functions that are right only together fail. Elsewhere they pass, once the error is seen to cancel.",
        "A test's call is checked as it returns, before the rest of the graph exists.",
    ),
    "errors and NaNs": Departure(
        "`diagnose`, `watch`, `--gradcheck-calls`",
        "A NaN or Inf that forward gets or gives is no fault of the call. Under `diagnose` and `watch`, an error or a "
        "NaN in backward counts only if the program's own backward has it.",
        "The program shows what happens to them, and a test may probe them on purpose.",
    ),
    "layouts": Departure(
        "`diagnose`, `watch`, `--gradcheck-calls`",
        "An input that the caller makes contiguous is spared other layouts only if the calling function does that. "
        "In a case, any caller may.",
        "Only a case can be run again as a whole, to see that the copy is really used.",
    ),
    "replicated values": Departure(
        "`diagnose` on several ranks",
        "A Function that communicates passes if it is right for some reading of the values that its ranks hold alike.",
        "A script has no `replicated` to say which of them are one value.",
    ),
    "ranks": Departure(
        "several ranks",
        f"What communicates is not searched, and does not get the checks `{'`, `'.join(NOT_ON_RANKS)}`.",
        "Each needs a second way to run all ranks, which a process group does not offer. The report says so.",
    ),
    "extensions": Departure(
        "`diagnose`, `compare`, `watch`, `--gradcheck-calls`",
        "A C++ extension for the CPU stays torch's own build, with no check of its accesses, unless the command has "
        "`--build` or `--device sim`.",
        "A build with checks is slower, and may round otherwise.",
    ),
    "variants": Departure(
        "`--search`",
        "A failure is only a warning if the variant may be outside what the code was written for.",
        "The search chose that input, and you did not.",
    ),
}
