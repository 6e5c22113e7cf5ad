"""Calls `check` after Triton was imported. Prints each result, and whether Triton is as it was afterwards."""

import json

import triton
import triton_faults

import gradcheck_cli


def judged(build, **options):
    fn, args = build()
    result = gradcheck_cli.check(fn, *args, device="sim", **options)
    return [result.verdict, *(finding.code for finding in result.findings)]


run = triton.JITFunction.run
print(
    json.dumps(
        [
            judged(triton_faults.case_fine_square),
            judged(triton_faults.case_store_past_the_end),
            judged(triton_faults.case_store_past_the_end, ignore=["out-of-bounds:square_kernel"]),
            triton.JITFunction.run is run and triton.runtime.driver._active is None,
        ]
    )
)
