"""`diagnose`, from the flags to the exit status."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..._model.settings import UsageError
from ..._wire.launcher import torchrun_rank
from ..request import config, modules, outputs, targets
from ..request.flags import merge_options, parse_flags
from ..supervise.script import run_script
from ..supervise.signals import Signals
from . import terminal
from .errors import print_internal_error
from .reporting import build_report, publish

SCRIPT_KEYS = ("ignore", "assume", "strict", "build")  # the rest of the configuration describes the cases
OFTEN_MISPLACED = ("--steps", "--ranks", "--ignore", "--assume", "--strict", "--save", "--device", "--build")


def diagnose(target: str, args: list[str], flags: Mapping[str, object], *, is_module: bool, verbose: bool) -> int:
    given, found = parse_flags(flags), config.find(Path.cwd())
    options = merge_options({key: found.values[key] for key in SCRIPT_KEYS if key in found.values}, given)
    path, module = modules.find(target) if is_module else (target, None)
    targets.require_script(path)
    if options.ranks and torchrun_rank() is not None:
        raise UsageError("--ranks starts the ranks itself, and torchrun has started them already; leave it out")
    if torchrun_rank():  # rank 0 writes the report, and gives the status
        with Signals() as signals:
            *_, bugs = run_script(path, module, args, options, signals, stdout=2 if options.format else 1)
        return print_internal_error(bugs[0]) if bugs else 0
    _point_out_misplaced(args, path)
    destinations = outputs.plan(options.output, options.format, Path.cwd())
    stdout_taken = any(output.path is None and output.format != "text" for output in destinations)
    with Signals() as signals:
        result, worker, bugs = run_script(path, module, args, options, signals, stdout=2 if stdout_taken else 1)
        report = build_report([result], options, [worker], given.get("ignore", ()), signals)
        report = replace(report, seconds=result.seconds, verbose=verbose)
        return publish(report, destinations, bool(options.output), signals, bugs)


def _point_out_misplaced(args: list[str], path: str) -> None:
    """An option of ours that follows the script, and that the script's own text never mentions."""
    code = Path(path).read_bytes()
    for flag in dict.fromkeys(arg.partition("=")[0] for arg in args):
        if flag in OFTEN_MISPLACED and flag.encode() not in code:
            terminal.emit(
                sys.stderr, f"note: {flag} goes to the script; the options of diagnose come before its name\n"
            )
