"""Every benchmark, or those that are named, as Markdown tables: `python -m benchmarks [NAME...]`."""

import subprocess
import sys

NAMES = (
    "ops",
    "checker",
    "sizes",
    "patches",
    "compare",
    "diagnose",
    "runs",
    "runner",
    "kernels",
    "extensions",
    "search",
    "ranks",
)

for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"unknown benchmark {name!r}: choose from {', '.join(NAMES)}")
    print(f"## {name}\n", flush=True)
    # Each in its own process: on Linux a child's peak memory starts at its parent's.
    subprocess.run([sys.executable, "-c", f"from benchmarks.{name} import main; main()"], check=True)
    print(flush=True)
