"""Some code under the rules, from its start to its outcome, however it ends."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

from ..._model.frames import is_machinery
from ..._model.ranks import as_waiting
from ..._model.records import CheckStatus, Finding, Outcome
from ..._model.settings import Monitor, Settings
from .. import devices
from ..compat import torch_modes
from ..compat.bugs import raise_pending, surfacing
from ..compat.torch_messages import is_peer_error
from ..hooks import compiling
from ..messages.errors import error_finding, load_failure, stack, summary
from ..messages.scripts import run_as_module
from ..repro.scripts import Script
from ..util import source
from .observers import NewObserver
from .packages import as_module
from .runner import FINISHED, Halt, RuleRunner

Leave = Callable[[Outcome], NoReturn]  # hands in the outcome, and ends the process


class Session:
    def __init__(
        self,
        settings: Settings,
        monitor: Monitor,
        script: Script | None = None,
        leave: Leave | None = None,
        observer: NewObserver | None = None,
    ) -> None:
        """With `leave`, the code is stopped where it stands. Otherwise an exception unwinds it."""
        self.leave, self._eager = leave, compiling.Eager()
        self.outcome = Outcome()
        self.error: BaseException | None = None  # what the code raised
        self.was_stopped = False
        self._waited: list[Finding] = []  # where it was when another rank failed it
        self._script, self._device = script, devices.resolve(settings.device)
        self._runner = RuleRunner(settings, monitor, script, self._on_halt, observer)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Only an error of our own comes out. Afterwards there is an `outcome`."""
        backend, ending = devices.backend_of(self._device), FINISHED
        with surfacing(), backend.scope(self._device), compiling.eagerly() as self._eager:
            try:
                with self._runner.watching():
                    yield
            except Halt as stop:
                self.was_stopped, ending = True, stop.ending
            except BaseException as error:
                self.error, ending = error, self._ending(error, backend)
        self._conclude(ending)

    def halt(self) -> NoReturn:
        self._runner.halt(FINISHED)

    def _on_halt(self, ending: CheckStatus) -> None:
        """End the process from inside a hook, so that no `finally` of the script's can save a half-trained model."""
        if self.leave is not None:
            raise_pending()
            self.was_stopped = True
            with torch_modes.untraced():
                self._conclude(ending)
            self.leave(self.outcome)

    def _conclude(self, ending: CheckStatus) -> None:
        outcome = self._runner.conclude(ending)
        ran_eagerly = [compiling.NOTE] if self._eager.used else []
        notes = (*outcome.notes, *ran_eagerly, *devices.backend_of(self._device).notes)
        broke_off = self.was_stopped or (ending is not FINISHED and not self._waited)
        self.outcome = replace(outcome, findings=(*outcome.findings, *self._waited), notes=notes, broke_off=broke_off)

    def _ending(self, error: BaseException, backend: devices.Backend) -> CheckStatus:
        runner = self._runner
        if isinstance(error, KeyboardInterrupt):
            return CheckStatus("interrupted", "inconclusive", f"interrupted after {runner.watcher.steps} steps")
        if isinstance(error, SystemExit) and not error.code:
            return FINISHED
        if isinstance(error, SystemExit) and error.__context__ and _is_in_torch(error):
            error = error.__context__  # torch's `spawn` has caught it, and exits
        if is_peer_error(error):
            self._waited.append(as_waiting(source.locations(stack(error)), summary(error)))
            return CheckStatus("runs", "skipped", "another rank ended first")
        if reason := backend.refusal(error):
            return CheckStatus("runs", "inconclusive", reason)
        raise_pending()
        if isinstance(error, SyntaxError | ImportError):
            return runner.raised(self._load_failure(error), step=None)
        return runner.raised(error_finding(error, runner.watcher, in_backward=False), runner.watcher.steps)

    def _load_failure(self, error: SyntaxError | ImportError) -> Finding:
        script = self._script
        finding = load_failure(error, script.path if script else "")
        if script and not script.module and isinstance(error, ImportError) and (way := as_module(error, script.path)):
            return run_as_module(finding, *way)
        return finding


def _is_in_torch(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return is_machinery(frame.f_code.co_filename)
