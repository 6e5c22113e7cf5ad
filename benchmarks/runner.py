"""What the command costs around the checks: its start-up, and how a run grows with the number of cases."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

TOOL = (sys.executable, "-m", "gradcheck_cli")
FEW, MANY = 200, 2000
CASE = "\ndef case_{0}():\n    return torch.tanh, (torch.randn(3, 4, requires_grad=True),)\n"


def medians(commands: Mapping[str, Sequence[str]], folder: str, rounds: int) -> dict[str, float]:
    """The commands take turns, so that a busy spell on the machine falls on all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            started = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}


def show(seconds: Mapping[str, float]) -> None:
    """Each time, and its ratio to the first."""
    base = next(iter(seconds))
    print(f"| Command | Seconds | Ratio to {base} |\n|---|---|---|")
    for name, taken in seconds.items():
        print(f"| {name} | {taken:.2f} | {taken / seconds[base]:.2f} |")
    print()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        start_up = {
            "`import torch`": (sys.executable, "-c", "import torch"),
            "`run psroi`": (*TOOL, "run", "psroi"),
            "`--help`": (*TOOL, "--help"),
        }
        medians(start_up, folder, 1)  # fills the disk cache and builds the kernels
        show(medians(start_up, folder, 5))
        for count in (FEW, MANY):
            Path(folder, f"n{count}.py").write_text("import torch\n" + "".join(map(CASE.format, range(count))))
        show(medians({f"{count:,} small cases": (*TOOL, "run", f"n{count}.py") for count in (FEW, MANY)}, folder, 1))


if __name__ == "__main__":
    main()
