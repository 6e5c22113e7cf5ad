"""Finding the user's function that torch calls back, such as an op's kernel, by watching it run."""

import contextlib
import cProfile
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ..._model.frames import Owner, is_machinery, owner_of
from .source import Site
from .trees import tensors_in


def in_this_thread() -> contextlib.AbstractContextManager[None]:
    """Keep backward off a device's own thread, which Python's tracing and its signals do not reach."""
    return torch.autograd.set_multithreading_enabled(False)


@contextlib.contextmanager
def watching(is_reached: Callable[[], bool] | None = None) -> Iterator[list[Site]]:
    """Yield a list that gets the line by which the first of the user's functions to be called was left.

    With `is_reached` it gets the first line after which that holds, and stays empty if there is none.
    """
    found: list[Site] = []
    first: list[FrameType] = []
    last: list[Site] = []

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        if found or (first and is_reached is None) or not _is_users(frame):
            return None
        first.append(frame)
        return on_line

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        here = Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        if not found and (event == "return" if is_reached is None else last and is_reached()):
            found.append(last[0] if is_reached else here)
        last[:] = [here]
        return None if found else on_line

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        with in_this_thread():
            yield found
    finally:
        sys.settrace(outer)


def _is_users(frame: FrameType) -> bool:
    """Whether a frame runs the user's code, or a library's that was given tensors.

    torch calls other packages and generated code for its own ends too, but gives those no tensors.
    """
    file = frame.f_code.co_filename
    if is_machinery(file) or file == "<string>":
        return False
    return owner_of(file) is Owner.USER or bool(tensors_in(list(frame.f_locals.values())))


@contextlib.contextmanager
def profiled(note: Callable[[FrameType, str, object], None]) -> Iterator[None]:
    """Tell `note` of each call and return in this thread, in Python and in C."""
    earlier: Any = sys.getprofile()
    sys.setprofile(note)
    try:
        with in_this_thread():
            yield
    finally:
        if isinstance(earlier, cProfile.Profile):  # whose hook is in C
            earlier.enable()
        else:
            sys.setprofile(earlier)
