"""Stopping the import of a training script that has no main guard, before it saves anything that it has trained."""

import ast
import contextlib
import functools
import linecache
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _engine
from .._model.frames import Owner, owner_of
from .._model.paths import shown
from .._model.settings import UsageError
from .._wire.messages import Source

# Gets a function that gives the module as far as it has run, or raises a UsageError that says what to do.
Stop = Callable[[Callable[[], ModuleType]], NoReturn]


@contextlib.contextmanager
def stopping(source: Source, stop: Stop) -> Iterator[None]:
    """Call `stop` at the first optimiser step that the top level of a file with no cases makes.

    A second backward pass from one line may be a loop that updates by hand. That is enough if nothing is lost by it.
    """
    passes: Counter[tuple[str, int]] = Counter()

    def stop_in(frame: FrameType) -> None:
        patches.close()
        stop(functools.partial(_module_so_far, frame, source))

    def before_step(*_: object) -> None:
        if frame := _script_being_imported():
            stop_in(frame)

    def counting(backward: Callable[..., Any]) -> Callable[..., Any]:
        def count(*args: Any, **kwargs: Any) -> Any:
            if (frame := _script_being_imported()) and _is_the_target(frame, source) and not _missing(frame, source):
                passes.update([place := (frame.f_code.co_filename, frame.f_lineno)])
                if passes[place] > 1:
                    stop_in(frame)
            return backward(*args, **kwargs)

        return count

    with _engine.Patches() as patches:
        patches.callback(register_optimizer_step_pre_hook(before_step).remove)
        patches.wrap(torch.autograd, "backward", counting)
        patches.wrap(torch.autograd, "grad", counting)
        yield


def _script_being_imported() -> FrameType | None:
    """Return the top level of the file that is running now, if it is the user's and holds no cases."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>")
    frame = next((frame for frame in frames if "__file__" in frame.f_globals), None)
    if frame is None or owner_of(file := frame.f_code.co_filename) is not Owner.USER:
        return None
    has_cases = any(name.startswith("case_") and callable(value) for name, value in frame.f_globals.items())
    return None if has_cases or _mentions_cases(file) else frame


@functools.cache
def _mentions_cases(file: str) -> bool:
    """Tell whether a file goes on to define, import or build cases, for which it may first train a little."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        words = (getattr(node, field, None) for field in ("name", "id", "value"))
        if any(isinstance(word, str) and word.startswith("case_") for word in words):
            return True
    return False


def _is_the_target(frame: FrameType, source: Source) -> bool:
    if source.path is None:
        return bool(frame.f_globals["__name__"] == source.module)
    return os.path.samefile(frame.f_code.co_filename, source.path)


def _missing(frame: FrameType, source: Source) -> list[str]:
    return [name for name in source.names if name.partition(".")[0] not in frame.f_globals]


def _module_so_far(frame: FrameType, source: Source) -> ModuleType:
    file = shown(frame.f_code.co_filename)
    stopped = f"{file} trains as it is imported, and was stopped at line {frame.f_lineno}, after all that comes before"
    guard = 'put its training under `if __name__ == "__main__":`'
    if not _is_the_target(frame, source):
        raise UsageError(f"{stopped}; {source.label} imports it, so {guard}")
    if missing := _missing(frame, source):
        raise UsageError(f"{stopped}, before it had defined {missing[0]}; {guard}")
    if not source.names:
        raise UsageError(f"{stopped}. It holds no cases. To check its training, run: gradcheck-cli diagnose {file}")
    return sys.modules[frame.f_globals["__name__"]]
