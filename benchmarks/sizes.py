"""What a check costs at the sizes of real layers: `python -m benchmarks.sizes [SCALE]`.

Each figure comes from a fresh process on one thread. Times are CPU times with those of its children, after a small run
that warms it up. Memory is the growth of the peak of all that the process and its children hold together.
"""

import contextlib
import importlib.util
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

ROUNDS = 3
ELEMENTS, WIDTH, ODE_BATCH = 10**6, 4096, 20


def tanh(size: float, *, is_ours: bool) -> Callable[[], None]:
    import torch

    from gradcheck_cli import assert_gradients

    x = torch.randn(int(ELEMENTS * size), dtype=torch.float64, requires_grad=True)
    if is_ours:
        return lambda: assert_gradients(torch.tanh, (x,))
    return lambda: torch.autograd.gradcheck(torch.tanh, (x,), fast_mode=True)


def training(loss_of: Callable[[], object], parameters: list, steps: int, *, is_ours: bool) -> Callable[[], None]:
    import torch

    from gradcheck_cli import watch

    optimiser = torch.optim.SGD(parameters, lr=1e-3)

    def train() -> None:
        with watch() if is_ours else contextlib.nullcontext() as watched:
            for _ in range(steps):
                optimiser.zero_grad()
                loss_of().backward()
                optimiser.step()
        assert not is_ours or watched.result.verdict == "pass", watched.result

    return train


def linear(size: float, *, is_ours: bool) -> Callable[[], None]:
    import torch

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, upstream):
            x, weight = ctx.saved_tensors
            return upstream @ weight, upstream.T @ x

    width = round(WIDTH * size**0.5)
    weight, x = torch.nn.Parameter(torch.randn(width, width).div_(width**0.5)), torch.randn(16, width)
    return training(lambda: Linear.apply(x, weight).square().mean(), [weight], 3, is_ours=is_ours)


def ode(size: float, *, is_ours: bool) -> Callable[[], None]:
    import torch
    from torchdiffeq import odeint_adjoint

    class Field(torch.nn.Sequential):
        def forward(self, time, y):
            return super().forward(y)

    field = Field(torch.nn.Linear(2, 50), torch.nn.Tanh(), torch.nn.Linear(50, 2))
    start, times = torch.randn(max(round(ODE_BATCH * size), 2), 2), torch.linspace(0, 1, 5)

    def loss_of():
        return odeint_adjoint(field, start, times, rtol=1e-5, atol=1e-6).square().mean()

    return training(loss_of, list(field.parameters()), 20 if size >= 1 else 1, is_ours=is_ours)


WORK = {"tanh": tanh, "linear": linear, "ode": ode}


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def run_one(name: str, size: float, is_ours: bool) -> None:
    """In the fresh process: say when it is ready, and then print the time."""
    import torch

    torch.manual_seed(0)
    WORK[name](1e-3, is_ours=is_ours)()
    work = WORK[name](size, is_ours=is_ours)
    print(flush=True)
    sys.stdin.readline()
    started = cpu_seconds()
    work()
    print(json.dumps(cpu_seconds() - started), flush=True)
    os._exit(0)


def held(process: psutil.Process) -> int:
    """The bytes of a process, and those of its children that they share with no other."""
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss + sum(child.memory_full_info().uss for child in process.children(True))
    return 0


def measure(name: str, size: float, is_ours: bool) -> tuple[float, int]:
    """Return the seconds and the bytes."""
    command = [sys.executable, "-c", f"from benchmarks.sizes import run_one; run_one({name!r}, {size}, {is_ours})"]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables) as child:
        while child.stdout.readline().strip():
            pass
        before = peak = held(process := psutil.Process(child.pid))
        child.stdin.close()
        while child.poll() is None:
            peak = max(peak, held(process))
            time.sleep(0.002)
        return json.loads(child.stdout.read().splitlines()[-1]), peak - before


def both(name: str, size: float, rounds: int) -> list[tuple[float, int]]:
    """The least time and the most memory, of ours and of the other. They take turns."""
    runs = [[measure(name, size, is_ours) for is_ours in (True, False)] for _ in range(rounds)]
    return [(min(run[side][0] for run in runs), max(run[side][1] for run in runs)) for side in range(2)]


def main(size: float = 1) -> None:
    rounds = ROUNDS if size <= 1 else 1
    print("| Work | Ours | Beside it | Ratio |\n|---|--:|--:|--:|")
    (seconds, memory), (their_seconds, their_memory) = both("tanh", size, rounds)
    what = f"`check(tanh)` on {ELEMENTS * size:,.0f} float64 elements, and `gradcheck(fast_mode=True)`"
    print(f"| {what}: time | {seconds:.2f} s | {their_seconds:.2f} s | {seconds / their_seconds:.1f}× |")
    print(f"| The same: memory | {memory / 1e6:.0f} MB | {their_memory / 1e6:.0f} MB | {memory / their_memory:.1f}× |")
    (seconds, memory), (their_seconds, their_memory) = both("linear", size, rounds)
    width = round(WIDTH * size**0.5)
    what, extra = (
        f"Three steps through a Function with a {width}×{width} weight, watched and plain",
        memory - their_memory,
    )
    print(f"| {what}: time | {seconds:.2f} s | {their_seconds:.2f} s | {seconds / their_seconds:.0f}× |")
    each = f"{extra / width**2:.0f} more bytes a weight"
    print(f"| The same: memory | {memory / 1e6:.0f} MB | {their_memory / 1e6:.0f} MB | {each} |")
    if importlib.util.find_spec("torchdiffeq") is None:
        print("\ntorchdiffeq is not installed.")
        return
    (seconds, _), (their_seconds, _) = both("ode", size, rounds)
    what = "Twenty steps of a neural ODE with torchdiffeq's adjoint, watched and plain"
    print(f"| {what} | {seconds:.2f} s | {their_seconds:.2f} s | {seconds / their_seconds:.0f}× |")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
