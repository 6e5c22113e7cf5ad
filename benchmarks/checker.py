"""The checker's time and memory beside `torch.autograd.gradcheck`, for `tanh` in float64, and its calls.

Each cell is a fresh process. The time is that of a first check, as a user meets it, and the memory is the growth of
the peak resident size during it.
"""

import json
import resource
import subprocess
import sys
import time

SIZES = (100, 4_096, 10_000, 100_000, 1_000_000)
TOOLS = ("gradcheck-cli", "gradcheck", "gradcheck, fast mode")
MAX_JACOBIAN_BYTES = 2**28  # default gradcheck holds several of them


def measure(tool: str, size: int) -> dict[str, float]:
    import torch

    from gradcheck_cli import _engine, check  # noqa: F401

    x = torch.randn(size, dtype=torch.float64, requires_grad=True)
    before, started = _peak(), time.perf_counter()
    if tool == TOOLS[0]:
        result = check(torch.tanh, (x,))
        assert result.verdict == "pass"
        return {"seconds": result.seconds, "megabytes": _peak() - before, "calls": result.calls}
    assert torch.autograd.gradcheck(torch.tanh, (x,), fast_mode=tool == TOOLS[2])
    return {"seconds": time.perf_counter() - started, "megabytes": _peak() - before}


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def cell(tool: str, size: int) -> str:
    if tool == TOOLS[1] and 8 * size**2 > MAX_JACOBIAN_BYTES:
        return f"not run: a Jacobian is {8 * size**2 / 1e9:,g} GB"
    command = [sys.executable, "-m", "benchmarks.checker", tool, str(size)]
    found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    calls = f", {found['calls']} calls" if "calls" in found else ""
    return f"{found['seconds']:.3g} s, {found['megabytes']:,.0f} MB{calls}"


def count_calls() -> None:
    import torch

    from benchmarks.workloads import WORKLOADS
    from gradcheck_cli import check

    print("\n| Case | Verdict | Most calls on seeds 0 to 4 |\n|---|---|--:|")
    for name, build in WORKLOADS.items():
        results = [(torch.manual_seed(seed), check(*build(), seed=seed))[1] for seed in range(5)]
        verdicts = ", ".join(sorted({result.verdict for result in results}))
        print(f"| {name} | {verdicts} | {max(result.calls for result in results)} |", flush=True)


def main() -> None:
    print(f"| Elements | {' | '.join(TOOLS)} |\n|--:|---|---|---|")
    for size in SIZES:
        print(f"| {size:,} | {' | '.join(cell(tool, size) for tool in TOOLS)} |", flush=True)
    count_calls()


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
