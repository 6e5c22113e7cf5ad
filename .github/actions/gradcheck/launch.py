"""Run gradcheck-cli with the action's `args`. The other options go first, since a script takes all that follow it."""

import os
import shlex
import sys

try:
    command, *words = shlex.split(sys.argv[1]) or ["run"]
except ValueError as error:
    print(f"error: args: {error}", file=sys.stderr)
    sys.exit(2)
os.execv(sys.executable, [sys.executable, "-m", "gradcheck_cli", command, *sys.argv[2:], *words])
