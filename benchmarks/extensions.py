"""Building a CUDA extension for the simulated device, beside nvcc on the same file, and how fast its threads run."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
THREADS = 2**20


def run_case(folder: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "gradcheck_cli", "run", "square_cases.py", "--device", "sim"]
    variables = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
    return json.loads((folder / "seconds.json").read_text())


def nvcc_seconds(folder: Path) -> float:
    from torch.utils.cpp_extension import include_paths

    includes = [f"-I{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    flags = ["-std=c++20", "-arch=sm_90", "--expt-relaxed-constexpr", "-DTORCH_EXTENSION_NAME=square"]
    before = sum(os.times()[2:4])
    subprocess.run(["nvcc", *flags, *includes, "-c", "square.cu"], cwd=folder, check=True, capture_output=True)
    return sum(os.times()[2:4]) - before


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in ("square.cu", "square_cases.py"):
            shutil.copy(SCRIPTS / file, folder)
        first, source = run_case(folder), folder / "square.cu"
        source.write_text(source.read_text().replace("factor * a[i] * b[i]", "a[i] * b[i] * factor"))
        changed, cached = run_case(folder), run_case(folder)
        nvcc = nvcc_seconds(folder) if shutil.which("nvcc") else None
    print("| Build | CPU seconds | Over `nvcc` |\n|---|--:|--:|")
    for what, run in (("The first on a machine", first), ("After a change of the kernel", changed), ("Cached", cached)):
        ratio = f"{run['build'] / nvcc:.2f}×" if nvcc else "no nvcc"
        print(f"| {what} | {run['build']:.1f} | {ratio} |")
    later, at_first = (
        THREADS / 1e6 / min(run[launch] for run in (first, changed, cached)) for launch in ("launch", "first launch")
    )
    print(f"\nWith all checks on, {later:.1f} million threads run in a CPU second.")
    print(f"In the first launch, which also looks up its lines, {at_first:.1f} million do.")
