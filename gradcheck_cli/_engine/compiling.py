"""The trace has to see each op, so code under torch.compile runs as plain Python."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

NOTE = "torch.compile ran eagerly, so the compiled kernels were not checked"


@dataclass
class Eager:
    used: bool = False  # torch.compile was called


@contextlib.contextmanager
def eagerly() -> Iterator[Eager]:
    """Setting the stance imports the compiler, which takes seconds, so it waits until something else has."""
    state, original = Eager(), torch.compile
    with contextlib.ExitStack() as undo:

        @functools.wraps(original)
        def compile_(*args: Any, **kwargs: Any) -> Any:
            if not state.used:
                state.used = True
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            return original(*args, **kwargs)

        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        torch.compile = compile_
        undo.callback(setattr, torch, "compile", original)
        yield state
