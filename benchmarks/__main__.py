"""Every benchmark, as Markdown tables: `python -m benchmarks [ops] [checker] [diagnose] [runner]`."""

import importlib
import sys

NAMES = ("ops", "checker", "diagnose", "runner")

for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"unknown benchmark {name!r}: choose from {', '.join(NAMES)}")
    print(f"## {name}\n", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
    print(flush=True)
