"""What `diagnose` adds to a training step, beside `detect_anomaly`, and whether its memory grows."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

SCRIPT = str(Path(__file__).with_name("scripts") / "training.py")  # beside kernels.py, it would hide a package
STEPS = {"resnet18": 64, "transformer": 100}
ROUNDS = 3


def train(mode: str, model: str, steps: int) -> dict[str, float]:
    """Under `diagnose`, any finding fails the benchmark."""
    runner = ("-m", "gradcheck_cli", "diagnose", "--strict") if mode == "diagnose" else ()
    output = subprocess.run([sys.executable, *runner, SCRIPT, model, str(steps), mode], check=True, capture_output=True)
    return json.loads(next(line for line in output.stdout.splitlines() if line.startswith(b"{")))


def main() -> None:
    print("| Model | Plain step | `detect_anomaly` | `diagnose` |\n|---|--:|--:|--:|")
    for model, steps in STEPS.items():
        rounds = [
            [train(mode, model, steps)["steady"] for mode in ("plain", "anomaly", "diagnose")] for _ in range(ROUNDS)
        ]
        plain, anomaly, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {model} | {plain * 1e3:.1f} ms | {anomaly / plain:.2f}× | {ours / plain:.2f}× |", flush=True)
    short, long = (train("diagnose", "transformer", steps)["peak"] for steps in (200, 2000))
    print(f"\nPeak memory after 2,000 steps is {long / short:.3f} times that after 200.")
