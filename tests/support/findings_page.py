"""The generated page of the manual. `python -m tests.support.findings_page` rewrites it."""

import textwrap

from gradcheck_cli._engine.checks import CHECKS
from gradcheck_cli._engine.search.screen import SCREENED
from gradcheck_cli._engine.search.searcher import COSTLY
from gradcheck_cli._model.codes import CODES
from gradcheck_cli._model.exceptions import EXCEPTIONS, NOT_ON_RANKS
from tests.support.paths import DOCS

FINDINGS = DOCS / "findings.md"
INTRODUCTION = """# Checks and findings

This page is generated from the source's own tables.

## Which way in runs which check

The checks run in this order, and go on after an error wherever they still mean something. One that did not look, or
whose only finding is waived, is reported as skipped and never as passed. Under `--search`, "some" is the variants
with one small change, and "on suspicion" those that get the full check.

| Check | Asks | `run`, `check` | `--search` | Ranks | `diagnose`, `watch` | `--gradcheck-calls` |
|---|---|---|---|---|---|---|
{checks}

The same call gets the same verdict by every way in, with these exceptions:

| Way in | Exception | Reason |
|---|---|---|
{exceptions}

## Codes

A finding has a code, a one-line message, up to three lines of your code with the one to edit first, the evidence and a
next step. A warning fails a case only under `--strict`, and any code can be [waived](cli.md#waivers).

`gradcheck-cli explain CODE` prints the same entries. In each example the `-` lines are the fault and the `+` lines mend
it.

| Code | Meaning |
|---|---|
{codes}
"""
ASKS = {
    "runs": "Do forward and backward run?",
    "kernels": "Do Triton, CUDA and C++ kernels compile, stay in bounds, and avoid races and unwritten memory?",
    "finite": "Does a NaN or Inf reach an output or a gradient?",
    "mutation": "Are the arguments and the upstream gradient unchanged?",
    "determinism": "Does a second call, with NaN in `torch.empty` memory, give the same result?",
    "layout": "Do transposed, strided, sliced, expanded and channels-last tensors give the same result?",
    "shared-state": "Is backward still right if forward ran again in between, or if it runs twice?",
    "reference": "Do the outputs equal the reference's?",
    "device": "Does the device agree with the CPU?",
    "gradient": "Does backward agree with finite differences, and with autograd?",
    "reference-gradient": "Do the gradients equal the reference's?",
    "autotune": "Do a Triton kernel's other configs give the same result?",
    "precision": "Does it compute in a narrower dtype than it was given, other than under autocast?",
    "second-order": "Is the derivative of backward right? It needs `--order 2`, or a program that uses `create_graph`.",
    "schema": "Does a custom op write and return only what it declares?",
    "fake": "Does its fake kernel describe the real outputs?",
    "jvp": "Is the rule for forward mode right?",
    "vmap": "Does the rule for `vmap` equal a loop?",
    "compile": "With `--compile`, does `torch.compile` agree with eager mode?",
}
NEED_A_CASE = ("reference", "reference-gradient", "device", "compile")  # a call in a program has no such options


def row(*cells):
    return f"| {' | '.join(cells)} |"


def row_of_a_check(name):
    searched = "yes" if name in SCREENED else "on suspicion" if name in COSTLY else "some"
    sampled = "no" if name in NEED_A_CASE else "yes"
    return row(f"`{name}`", ASKS[name], "yes", searched, "no" if name in NOT_ON_RANKS else "yes", sampled, sampled)


def findings_page():
    introduction = INTRODUCTION.format(
        checks="\n".join(row_of_a_check(spec.name) for spec in CHECKS),
        exceptions="\n".join(row(*exception) for exception in EXCEPTIONS.values()),
        codes="\n".join(row(f"[`{name}`](#{name})", code.title) for name, code in CODES.items()),
    )
    entries = [
        f"## `{name}`\n\n{textwrap.fill(code.explanation, 120, break_on_hyphens=False)}"
        + (f"\n\nRun the example with `{' '.join(code.options)}`." if code.options else "")
        + f"\n\nRun the example with `{code.command}`." * code.is_script
        + f"\n\n```diff\n{code.example}```\n"
        for name, code in CODES.items()
    ]
    return "\n".join([introduction, *entries])


if __name__ == "__main__":
    FINDINGS.write_text(findings_page(), encoding="utf-8")
