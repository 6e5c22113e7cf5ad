"""What it costs to explain a failure: the CPU time of a check with the search for a patch, less that without."""

import importlib.util
import os
import resource
import statistics
import tempfile
from pathlib import Path

import torch

from gradcheck_cli import check

SOURCE = Path(__file__).with_name("scripts") / "backwards.py"
MISTAKES = (  # the Function, a part of its source, and what that becomes
    ("LayerNorm", "(dxhat * xhat).mean", "(dy * xhat).mean"),
    ("LayerNorm", "- c2) * rstd", "- c2) / rstd"),
    ("LayerNorm", "(dxhat - xhat * c1 - c2)", "(dxhat - c2)"),
    ("LayerNorm", "c2 = dxhat.mean", "c2 = dxhat.sum"),
    ("Attention", "dscores.mT @ q", "dscores @ q"),
    ("Attention", "dscores @ k * ctx.scale", "dscores @ k"),
    ("Attention", "(dweights - along)", "(dweights + along)"),
    ("Attention", "weights.mT @ dout", "weights @ dout"),
    ("SwiGlu", "(1 - sigmoid)", "sigmoid"),
    ("SwiGlu", "save_for_backward(gate, up)", "save_for_backward(up, gate)"),
    ("SwiGlu", "sigmoid * (1 + gate * (1 - sigmoid))", "sigmoid"),
    ("SwiGlu", "gate.sigmoid()", "gate.erf()"),
)
SHAPES = {"LayerNorm": [(4, 16), (16,), (16,)], "Attention": [(2, 6, 8)] * 3, "SwiGlu": [(4, 16)] * 2}


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def cost(path: Path, name: str) -> tuple[float, bool]:
    """Return the extra seconds, and whether there was a patch."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    inputs, seconds = tuple(torch.randn(shape, requires_grad=True) for shape in SHAPES[name]), []
    for setting in "001":  # the first warms up
        os.environ["GRADCHECK_CLI_PATCHES"], began = setting, cpu_seconds()
        (finding,) = check(getattr(module, name).apply, inputs).findings
        seconds.append(cpu_seconds() - began)
    return seconds[2] - seconds[1], finding.diff is not None


def main() -> None:
    torch.manual_seed(0)
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, right, wrong) in enumerate(MISTAKES):
            (path := Path(folder, f"mistake{number}.py")).write_text(SOURCE.read_text().replace(right, wrong))
            costs.append(cost(path, name))
    seconds, patched = zip(*costs, strict=True)
    print("| Faults | Patched | Median CPU time | Longest |\n|--:|--:|--:|--:|")
    print(f"| {len(costs)} | {sum(patched)} | {statistics.median(seconds):.1f} s | {max(seconds):.1f} s |")
