"""What gradcheck-cli and torch's own tools make of the bundled faults, and of the bundled ops' sound cases.

Each of torch's tools is used as its docs advise. `gradcheck` gets float64 inputs. `opcheck` takes only registered ops,
so the function is registered as one; its tests that trace are not held against code that reads its data.
The line to edit is the first that gradcheck-cli gives. tests/engine/checks/test_bundled_faults.py pins it.
A tool shows it if it is anywhere in its traceback or its message.
"""

import importlib
import itertools
import traceback
import warnings
from collections import Counter
from dataclasses import replace

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from gradcheck_cli import Case, check

OPS = ("roi", "psroi", "maxpool", "mask_pair", "ce3d")
NUMBERS = itertools.count()
ROWS = (
    "Faults that raise: reported",
    "Faults that raise: the line to edit is shown",
    "Silent faults: reported",
    "Silent faults: the line to edit is shown",
    "Sound cases: false alarms",
)


def cases(kind):
    for op in OPS:
        module = importlib.import_module(f"gradcheck_cli.cases.{op}_{kind}")
        yield from (value for name, value in vars(module).items() if name.startswith("case_"))


def built(builder):
    torch.manual_seed(0)
    case = builder()
    return case if isinstance(case, Case) else Case(*case)


def repeatable(case):
    """The case's function, drawing the same random numbers at each call."""

    def call(*args):
        torch.manual_seed(0)
        for value in (*args, *case.kwargs.values()):
            if isinstance(value, torch.Generator):
                value.manual_seed(0)
        return tuple(tree_leaves(case.fn(*args, **case.kwargs)))

    return call


def plain(case):
    outputs = [output for output in repeatable(case)(*case.args) if output.is_floating_point()]
    sum(output.sum() for output in outputs).backward()


def detect_anomaly(case):
    with torch.autograd.detect_anomaly():
        plain(case)


def gradcheck(case):
    def widened(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    torch.autograd.gradcheck(repeatable(case), tree_map_only(torch.Tensor, widened, case.args))


def opcheck(case):
    leaves, structure = tree_flatten(case.args)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def body(*given):
        rest = iter(given)
        merged = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return list(repeatable(case)(*tree_unflatten(merged, structure)))

    library = torch.library.Library("compared", "FRAGMENT")

    def run(key, arguments, *tests):
        name = f"op{next(NUMBERS)}"
        library.define(f"{name}({', '.join(f'Tensor t{i}' for i in range(len(tensors)))}) -> Tensor[]")
        library.impl(name, body, key)
        torch.library.opcheck(getattr(torch.ops.compared, name).default, tuple(arguments), test_utils=tests)

    run("CompositeExplicitAutograd", (tensor.detach() for tensor in tensors), "test_schema")  # opaque, as kernels are
    try:
        run("CompositeImplicitAutograd", tensors, "test_faketensor", "test_aot_dispatch_dynamic")
    except Exception as error:
        if isinstance(error.__cause__, AssertionError):  # the traced op ran, and gave something else
            raise
        plain(case)  # as it would have, had it been able to trace the op


def complaint(tool, case):
    """Everything that the tool prints if it objects."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            tool(case)
        except Exception:
            return "".join(str(warning.message) for warning in caught) + traceback.format_exc()
    return None


def ours(case):
    places = (place for finding in check(case).findings for place in finding.locations)
    return "".join(f'File "{place.file}", line {place.line},' for place in places) or None


TOOLS = {
    "gradcheck-cli": ours,
    "The same with no reference": lambda case: ours(replace(case, reference=None)),
    "`gradcheck`": lambda case: complaint(gradcheck, case),
    "`opcheck`": lambda case: complaint(opcheck, case),
    "`detect_anomaly`": lambda case: complaint(detect_anomaly, case),
}


def main():
    torch.set_num_threads(1)
    totals, counts = Counter(), Counter()
    for builder in cases("faults"):
        if not (findings := check(built(builder)).findings):
            continue  # it needs a second device
        line = f'{findings[0].locations[0].file}", line {findings[0].locations[0].line},'
        reported, shown = ROWS[:2] if complaint(plain, built(builder)) else ROWS[2:4]
        totals.update([reported, shown])
        for name, tool in TOOLS.items():
            text = tool(built(builder)) or ""
            counts.update({(reported, name): bool(text), (shown, name): line in text})
    for builder in cases("cases"):
        totals[ROWS[4]] += 1
        for name, tool in TOOLS.items():
            counts[ROWS[4], name] += bool(tool(built(builder)))
    print(f"| | Of | {' | '.join(TOOLS)} |\n|---|{'--:|' * (len(TOOLS) + 1)}")
    for row in ROWS:
        print(f"| {row} | {totals[row]} | {' | '.join(str(counts[row, name]) for name in TOOLS)} |")
