"""What `diagnose` adds to a training step, beside `detect_anomaly`, and whether its memory grows."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = str(Path(__file__).with_name("scripts") / "training.py")  # beside kernels.py, that would hide a package
LOOPS = {
    "transformer": ("`nn.TransformerEncoder`, 2 layers of width 64, bfloat16 autocast", 2000),
    "float32": ("The same in float32", 2000),
    "accelerate": ("The same under accelerate", 2000),
    "lightning": ("The same under Lightning", 2000),
    "trainer": ("Llama, 2 layers of width 64, under Trainer", 2000),
    "resnet18": ("ResNet-18, a batch of 4×3×32×32", 160),
    "mlp": ("Two linear layers", 2000),
}
ANOMALY_STEPS = 40  # it costs the same at every step


def train(loop: str, steps: int, *modes: str) -> list[dict[str, float]]:
    """The modes take turns, a few steps each, so that a busy machine slows them alike. A finding is an error."""
    processes, results = [], {}
    for mode in modes:
        runner = ("-m", "gradcheck_cli", "diagnose", "--strict", "--timeout", "3600") if mode == "diagnose" else ()
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, *runner, SCRIPT, loop, str(ANOMALY_STEPS if mode == "anomaly" else steps), mode]
        processes.append(subprocess.Popen(command, text=True, bufsize=1, **streams))
    while len(results) < len(processes):
        for process in [process for process in processes if process not in results]:
            process.stdin.write("\n")
            line = next(line for line in process.stdout if line.startswith(("turn", '{"')))
            if line.startswith("{"):
                results[process] = json.loads(line)
    for process in processes:
        report, _ = process.communicate()
        if process.returncode:
            sys.exit(report)
    return [results[process] for process in processes]


def main() -> None:
    print("| Loop | Plain step | `detect_anomaly` | `diagnose`, first steps | `diagnose` |\n|---|--:|--:|--:|--:|")
    for loop, (title, steps) in LOOPS.items():
        plain, anomaly, ours = train(loop, steps, "plain", "anomaly", "diagnose")
        ratios = anomaly["early"] / plain["early"], ours["early"] / plain["early"], ours["steady"] / plain["steady"]
        print(f"| {title} | {plain['steady'] * 1e3:.1f} ms | {' | '.join(f'{r:.2f}×' for r in ratios)} |", flush=True)
    short, long = (train("float32", steps, "diagnose")[0]["peak"] for steps in (500, 5000))
    print(f"\nPeak memory after 5,000 steps is {long / short:.3f} times that after 500.")
