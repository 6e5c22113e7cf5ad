"""The entry point of the command line."""

import gc
import os
import signal
import sys

from .._front.commands.early import before_options


def main() -> None:
    if os.name != "posix":
        print("error: the command needs Linux or macOS; on Windows use WSL, or check() from Python", file=sys.stderr)
        sys.exit(2)
    _reopen_closed_streams()
    try:
        with before_options(sys.argv[1:]):
            from .options import app

            app(prog_name="gradcheck-cli")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        from .._front.commands.errors import print_failure

        sys.exit(print_failure(error))
    finally:
        gc.freeze()  # or Python would search all its objects for garbage as it ends


def _reopen_closed_streams() -> None:
    """Under `>&-` the next pipe would take the place of stdout."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
