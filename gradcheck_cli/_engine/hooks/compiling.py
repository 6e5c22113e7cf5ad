"""torch.compile. The trace has to see each op, so compiled code runs as plain Python until a check asks otherwise.

Importing the compiler takes seconds, so each function imports it only once it is needed.
"""

import contextlib
import functools
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._model.frames import Owner, owner_of
from ..._model.settings import UsageError
from ..._model.wording import nearest_or_all
from ..compat.capabilities import Feature, require
from ..compat.patching import Patches
from ..util.source import Site
from . import intercept

NOTE = "torch.compile ran eagerly, so the compiled code was not checked; `run --compile inductor` checks it"

Graph = Any  # a torch.fx.GraphModule
Compiler = Callable[[Graph, list[Any]], Callable[..., Any]]

_COMPILE, _COND = torch.compile, torch.cond
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


@dataclass
class Eager:
    used: bool = False  # something was compiled, or something compiled was called


def _cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """Stand in for `torch.cond` with a plain `if`.

    torch's own compiles its branches, and has no backward if that is switched off.
    """
    return true_fn(*operands) if pred else false_fn(*operands)


@contextlib.contextmanager
def eagerly() -> Iterator[Eager]:
    """Run as plain Python whatever is given to torch.compile, and note whether anything was."""
    state, original = Eager(), torch.compile
    with Patches() as undo:
        is_forced = "torch._dynamo" in sys.modules

        @functools.wraps(original)
        def compile_(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_forced
            state.used = True
            if not is_forced:
                is_forced = True
                undo.enter_context(_forced_eager(state))
            return original(*args, **kwargs)

        if is_forced:
            undo.enter_context(_forced_eager(state))
        undo.replace(torch, "compile", compile_)
        undo.replace(torch, "cond", _cond)
        yield state


@contextlib.contextmanager
def _forced_eager(state: Eager) -> Iterator[None]:
    """Switch the compiler off, and note each call of a compiled function.

    Every such call asks what the stance makes of its compiler, whenever the function was decorated.
    """
    require(Feature.DYNAMO)
    from torch._dynamo import eval_frame

    ask = eval_frame._callback_from_stance

    def noted(callback: Any) -> Any:
        state.used |= callable(callback)
        return ask(callback)

    eval_frame.skip_code(noted.__code__)
    with torch.compiler.set_stance("force_eager"), Patches() as patches:
        patches.replace(eval_frame, "_callback_from_stance", noted)
        yield


def require_backend(name: str) -> None:
    """Raise a UsageError unless code can be compiled with that backend."""
    require(Feature.COMPILE)
    if name not in torch.compiler.list_backends(()):
        choices = ["aot_eager", *torch.compiler.list_backends()]
        raise UsageError(f"there is no torch.compile backend {name!r}{nearest_or_all(name, choices)}")


def compiler_named(name: str) -> Compiler:
    from torch._dynamo import lookup_backend

    compiler: Compiler = lookup_backend(name)
    return compiler


@contextlib.contextmanager
def compiling_with(compiler: Compiler) -> Iterator[None]:
    """Undo `eagerly` for a block, and send all that is compiled to `compiler`, whichever backend the code names."""
    with torch.compiler.set_stance("default", force_backend=compiler), Patches() as patches:
        patches.replace(torch, "compile", _COMPILE)
        patches.replace(torch, "cond", _COND)
        yield


def compile_function(fn: Callable[..., Any], compiler: Compiler) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:  # the compiler starts at a Python function, and `fn` need not be one
        return fn(*args, **kwargs)

    return _COMPILE(call, backend=compiler)


@contextlib.contextmanager
def clean_slate() -> Iterator[None]:
    """Empty the compiler's caches around one compilation, and set the options that a check needs.

    After a few variants of one function, torch would run it eagerly and not say so.
    """
    from torch._dynamo import config, eval_frame
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    for code in intercept.frames():
        eval_frame.skip_code(code)
    with contextlib.ExitStack() as undo:
        torch.compiler.reset()
        undo.callback(torch.compiler.reset)
        undo.enter_context(config.patch(suppress_errors=False, disable=False))
        # Backward keeps its graph here. The caches of graphs would outlive an edit to an op's backward or fake kernel.
        undo.enter_context(autograd_config.patch(donated_buffer=False, enable_autograd_cache=False))
        undo.enter_context(inductor_config.patch(fx_graph_cache=False, fallback_random=True, compile_threads=1))
        undo.enter_context(quiet())
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence logging. torch logs graph breaks, and the traceback of whatever fails on fake tensors."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def causes(error: BaseException) -> list[BaseException]:
    """The error, and those that the compiler wrapped in it, the innermost last."""
    chain = [error]
    while inner := getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__ or chain[-1].__context__:
        if inner in chain:
            break
        chain.append(inner)
    return chain


def traced_at(error: BaseException) -> Site | None:
    """Return the line that the compiler was tracing when it raised. That line has no frame in the traceback."""
    stacks = (getattr(one, "real_stack", None) or () for one in causes(error))
    return _innermost([Site(frame.filename, frame.lineno, frame.name) for stack in stacks for frame in stack])


def site_of_node(node: Any) -> Site | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return _innermost([Site(file, int(line), function) for file, line, function in frames])


def _innermost(sites: Sequence[Site]) -> Site | None:
    ranked = (site for owner in (Owner.USER, Owner.LIBRARY) for site in reversed(sites) if owner_of(site.file) is owner)
    return next(ranked, None)
