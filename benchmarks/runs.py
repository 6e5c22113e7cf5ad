"""What `compare` costs on a model of 100 million parameters, beside the two plain runs."""

import contextlib
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil

SCRIPT = str(Path(__file__).with_name("scripts") / "large_model.py")
BASE = ("1", "1")
CHANGED = {"The same run": (("2", "2"), 0), "A fault, which takes the third run": (("2", "1"), 1)}


def measure(*args: str, status: int = 0) -> tuple[float, int]:
    """Return the seconds of a Python command, and the peak memory of all its processes together."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *args], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
        time.sleep(0.05)
    if process.returncode != status:
        sys.exit(f"{shlex.join(args)} ended with status {process.returncode}")
    return time.perf_counter() - began, peak


def main() -> None:
    base_seconds, base_peak = measure(SCRIPT, *BASE)
    print("| Changed side | Time, over both plain runs | Peak memory, over one |\n|---|--:|--:|")
    for title, (args, status) in CHANGED.items():
        plain, _ = measure(SCRIPT, *args)
        sides = (shlex.join([SCRIPT, *own]) for own in (BASE, args))
        seconds, peak = measure("-m", "gradcheck_cli", "compare", *sides, status=status)
        print(f"| {title} | {seconds / (base_seconds + plain):.1f}× | {peak / base_peak:.1f}× |", flush=True)
