"""`compare`, from the flags to the exit status."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..._model.options import Options
from ..._model.paths import absolute, shown
from ..._model.records import CheckStatus, Outcome, Result
from ..._model.settings import Side, UsageError
from ..._model.verdicts import make_result
from ..._model.wording import count
from ..._runs import files, verdict
from ..request import config, outputs, sides
from ..request.flags import merge_options, parse_flags
from ..supervise.process import Worker
from ..supervise.script import run_script
from ..supervise.signals import Signals
from . import terminal
from .reporting import build_report, publish

DEFAULT_STEPS = 3
CONFIGURED = ("ignore", "strict", "build")


class _Broke(Exception):
    """A script did not get through its steps. Its own result is the answer."""

    def __init__(self, result: Result) -> None:
        self.result = result


def compare(base: str, changed: str | None, record: str | None, flags: Mapping[str, object], *, verbose: bool) -> int:
    given, found = parse_flags(flags), config.find(Path.cwd())
    options = merge_options({key: found.values[key] for key in CONFIGURED if key in found.values}, given)
    if (changed is None) == (record is None):
        raise UsageError('give two sides, each in quotes, or one with --record: compare "train.py" "train.py --fused"')
    if sides.is_recording(last := base if changed is None else changed):
        raise UsageError(f"{last} is no command; a recording can only be the first of two sides")
    command, target = sides.parse(last), record and _record_path(record)
    destinations = outputs.plan(options.output, options.format, Path.cwd())
    stdout_taken = any(output.path is None and output.format != "text" for output in destinations)
    with Signals() as signals, contextlib.ExitStack() as undo:
        runs, began = _Runs(options, signals, undo, 2 if stdout_taken else 1), time.perf_counter()
        try:
            outcome = runs.record(command, target) if target else runs.compare(base, command)
            seconds, path = time.perf_counter() - began, os.path.abspath(command.script)
            title = command.text if target else f"{command.text} against {base}"
            result = make_result(outcome, options, id=title, file=path, name=os.path.basename(path), seconds=seconds)
        except _Broke as broke:
            result = broke.result
        report = build_report([result], options, runs.workers, given.get("ignore", ()), signals)
        report = replace(report, seconds=time.perf_counter() - began, verbose=verbose)
        return publish(report, destinations, bool(options.output), signals, runs.bugs)


def _record_path(name: str) -> str:
    """Refuse, before anything runs, a place that cannot be written or that holds something else."""
    path = absolute(name, Path.cwd())
    if os.path.isdir(path) or name.endswith(os.sep):
        raise UsageError(f"--record: {name} is a folder; name a file in it")
    if not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
        raise UsageError(f"--record: {shown(os.path.dirname(path))} is missing, or cannot be written to")
    if path.lower().endswith(outputs.PROTECTED_EXTENSIONS):
        raise UsageError(f"--record: a run is never written to a file such as {name}; end its name in .run")
    return os.path.realpath(path)


class _Runs:
    """Runs the scripts, each into a folder that is removed at the end."""

    def __init__(self, options: Options, signals: Signals, undo: contextlib.ExitStack, stdout: int) -> None:
        self.workers: list[Worker] = []
        self.bugs: list[str] = []
        self._options, self._signals, self._undo, self._stdout = options, signals, undo, stdout
        self._notes: list[str] = []

    def record(self, command: sides.Command, target: str) -> Outcome:
        steps = self._options.steps or DEFAULT_STEPS
        run = self._run("the base", command, steps, beside=os.path.dirname(target))
        os.replace(run.path, target)
        reason = f"{count(run.header.steps, 'step')} written to {shown(target)}"
        return Outcome((CheckStatus("record", "pass", reason),), notes=tuple(dict.fromkeys(self._notes)))

    def compare(self, text: str, command: sides.Command) -> Outcome:
        steps = self._options.steps or DEFAULT_STEPS
        if sides.is_recording(text):
            base = self._opened(absolute(text, Path.cwd()))
            base.verify()
            steps = self._options.steps or base.header.steps
            if steps > base.header.steps:
                raise UsageError(f"--steps {steps}: {text} holds only {count(base.header.steps, 'step')}")
        else:
            base = self._run("the base", sides.parse(text), steps)
        changed = self._run("the changed side", command, steps, base)
        if not changed.header.pairs:
            raise UsageError(f"{text} trains another model: none of its weights fits one of {command.text}")
        disturbed = None
        if verdict.needs_noise(base, changed):
            rounding = verdict.rounding_of(base.header, changed.header)
            disturbed = self._run("the changed side with noise added", command, steps, base, rounding)
        outcome = verdict.judge(base, changed, disturbed, steps)
        return replace(outcome, notes=tuple(dict.fromkeys((*outcome.notes, *self._notes))))

    def _opened(self, path: str) -> files.Recording:
        return self._undo.enter_context(contextlib.closing(files.Recording(path)))

    def _run(
        self,
        role: str,
        command: sides.Command,
        steps: int,
        base: files.Recording | None = None,
        disturbance: float = 0.0,
        beside: str | None = None,
    ) -> files.Recording:
        terminal.emit(sys.stderr, f"running {role}: {command.text}\n")
        folder = self._undo.enter_context(tempfile.TemporaryDirectory(prefix=".gradcheck-", dir=beside))
        side = Side(folder, steps, base.path if base else None, disturbance)
        options = replace(self._options, steps=None, ranks=command.ranks, variables=command.variables)
        script = command.script, command.module, command.args
        result, worker, bugs = run_script(*script, options, self._signals, self._stdout, side)
        self.workers.append(worker)
        self.bugs += bugs
        self._notes += result.notes
        run = self._opened(files.part_of(folder, 0)) if files.is_finished(folder) else None
        if run and base and not run.header.pairs:
            return run
        if result.verdict != "pass" or self._signals.count:
            raise _Broke(replace(result, notes=(f"this is {role}, so nothing was compared", *result.notes)))
        if run is None or not run.header.steps:
            reason = f"{role} took no step with a torch.optim.Optimizer, so there was nothing to compare"
            checks = (CheckStatus("compare", "inconclusive", reason),)
            raise _Broke(replace(result, verdict="inconclusive", reason=reason, checks=checks))
        files.join_parts(folder, run.header.ranks)
        return self._opened(run.path)
