"""What a case and a training step cost on several ranks, against one. All times are CPU times."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

TOOL = (sys.executable, "-m", "gradcheck_cli")
SCRIPT = str(Path(__file__).with_name("scripts") / "ranks.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
REPEATS, STEPS = 5, 200
# The layer has 32 hidden units, however many ranks share them. Each case begins by noting the time of all processes.
CASES = """
import psutil, torch, torch.distributed as dist
from gradcheck_cli import Case

def summed(x):
    x = x.clone(memory_format=torch.contiguous_format)
    if SIZE > 1:
        dist.all_reduce(x)
    return x

class Enter(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: summed(grad))

class Leave(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, grad: grad)

def layer(x, up, down):
    return Leave.apply((Enter.apply(x) @ up).tanh() @ down)

def timed():
    if SIZE == 1 or dist.get_rank() == 0:
        with open("clock", "a") as clock:
            print(sum(sum(one.cpu_times()[:2]) for one in psutil.Process(PID).children(recursive=True)), file=clock)
    args = tuple(torch.randn(shape, requires_grad=True) for shape in ((4, 8), (8, 32 // SIZE), (32 // SIZE, 8)))
    return Case(layer, args, replicated=("x", "output") if SIZE > 1 else ())
"""


def case_seconds(size: int) -> tuple[float, float]:
    """Until the first case has been checked, and for each one after it."""
    head = f"SIZE, PID = {size}, {os.getpid()}\n" + f"RANKS = {size}\n" * (size > 1)
    cases = "".join(f"\ndef case_{number}():\n    return timed()\n" for number in range(REPEATS + 2))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "layer.py").write_text(head + CASES + cases)
        subprocess.run([*TOOL, "run", "layer.py"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        _, first, *_, last = map(float, Path(folder, "clock").read_text().split())
    return first, (last - first) / REPEATS


def step_seconds(size: int, *runner: str) -> float:
    command = [*runner, SCRIPT, str(size), str(STEPS)]
    output = subprocess.run(command, env=os.environ | LOOPBACK, check=True, capture_output=True, text=True).stdout
    return next(float(line.split()[1]) for line in output.splitlines() if line.startswith("step "))


def main() -> None:
    print("| Ranks | Start-up and the first case | Each further case | Against one rank |\n|--:|--:|--:|--:|")
    seconds = {size: case_seconds(size) for size in (1, 2, 4)}
    for size, (first, each) in seconds.items():
        print(f"| {size} | {first:.1f} s | {each:.2f} s | {each / seconds[1][1]:.0f}× |", flush=True)
    print("\n| Ranks | Plain step | Under `diagnose` | Ratio |\n|--:|--:|--:|--:|")
    for size in (1, 2):
        plain, ours = step_seconds(size, sys.executable), step_seconds(size, *TOOL, "diagnose", "--strict")
        print(f"| {size} | {plain * 1e3:.1f} ms | {ours * 1e3:.1f} ms | {ours / plain:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
