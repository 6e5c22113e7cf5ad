"""The functions that a call runs, and running one of them with an edit in place of its own code."""

import ast
import contextlib
import functools
import gc
import numbers
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from ..._model.frames import is_machinery
from ..call.repeatable import Raised, RepeatableCall
from ..compat.patching import Patches
from ..devices.kernels import cuda_launches
from ..util.callbacks import profiled
from ..util.heap import whole_heap
from ..util.source import Site
from .files import Edit, Function, SourceFile

Kind = Literal["array", "integer", "number"]


@dataclass(eq=False)
class Editable:
    """A function of the user's or a library's that ran, with what its variables held."""

    file: SourceFile
    node: Function
    code: CodeType
    in_backward: bool
    kinds: dict[str, Kind]  # of its variables, and of the attributes of its ctx
    holders: list[Any] = field(default_factory=list)  # the Python functions or Triton kernels with this code

    @property
    def is_kernel(self) -> bool:
        return not isinstance(self.holders[0], FunctionType)

    def holds(self, site: Site) -> bool:
        return site.file == self.file.path and self.node.lineno <= site.line <= (self.node.end_lineno or 0)

    @contextlib.contextmanager
    def edited(self, edit: Edit) -> Iterator[None]:
        """Raises SyntaxError if the edit does not compile."""
        start, end = self.file.span(self.node)
        text = edit.applied_to(self.file.text[start : max(end, edit.end)], start)
        with Patches() as patches:
            if self.is_kernel:
                source = textwrap.dedent(" " * self.node.col_offset + text).replace("\r\n", "\n") + "\n"
                ast.parse(source)
                for kernel in self.holders:
                    patches.callback(kernel._unsafe_update_src, kernel.src)
                    kernel._unsafe_update_src(source)
            else:
                code = self._compiled(text)
                for function in self.holders:
                    patches.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = code
            yield

    def _compiled(self, text: str) -> CodeType:
        """Compile the function inside one that has its free variables, since its closure stays as it is."""
        free, above = ", ".join(self.code.co_freevars), "\n" * (self.node.lineno - 1)
        module: Any = ast.parse(f"def enclosing({free}):\n def unnamed(): return\n if 0: [{free}]")
        definition, keep_free = module.body[0].body
        if isinstance(self.node, ast.Lambda):
            edited: Any = ast.parse(f"{above}({text})", mode="eval").body
            definition.args, definition.body[0].value = edited.args, edited.body
            definition.lineno = definition.end_lineno = edited.lineno
        elif self.node.col_offset:
            block: Any = ast.parse(f"if 1:{above}{' ' * self.node.col_offset}{text}").body[0]
            definition = block.body[0]
        else:
            definition = ast.parse(above + text).body[0]
        definition.body.append(keep_free)  # so that none is dropped with its last use
        module.body[0].body = [definition]
        return _inner(_inner(compile(module, self.file.path, "exec", dont_inherit=True)))


def _inner(code: CodeType) -> CodeType:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]


def functions_of(subject: RepeatableCall, upstream: Sequence[Tensor]) -> list[Editable]:
    """Make the call once, and return the functions with a source that it ran."""
    ran: dict[CodeType, dict[str, Kind]] = {}
    in_backward: dict[CodeType, dict[str, Kind]] = {}
    with subject.entered() as invocation, contextlib.suppress(Raised):
        with profiled(functools.partial(_note, ran)):
            outputs = invocation.forward()
        with profiled(functools.partial(_note, in_backward)):
            invocation.backward(outputs, upstream)
    files, found = functools.cache(_read), []
    for code, kinds in (ran | in_backward).items():
        if (file := files(code.co_filename)) and (node := file.function_at(code.co_name, code.co_firstlineno)):
            found.append(Editable(file, node, code, code in in_backward, kinds))
    _find_holders(found)
    return [one for one in found if one.holders and not _is_inside_another(one, found)]


def count_calls(work: Callable[[], object]) -> int:
    """Return how many functions some work calls, in Python and in C. That measures it without a clock."""
    events: Counter[str] = Counter()
    with profiled(lambda _, event, __: events.update([event])):
        work()
    return events["call"] + events["c_call"]


class Route(NamedTuple):
    """The way that some work takes through the code."""

    lines: frozenset[tuple[str, int]] = frozenset()  # of the user's and of libraries, each with its file
    cuda_kernels: frozenset[str] = frozenset()


def route_of(work: Callable[[], object]) -> Route:
    lines, launches = set(), cuda_launches.copy()

    def on_line(frame: FrameType, *_: object) -> Any:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    earlier = sys.gettrace()
    sys.settrace(lambda frame, *_: None if is_machinery(frame.f_code.co_filename) else on_line)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return Route(frozenset(lines), frozenset(cuda_launches - launches))


def _note(ran: dict[CodeType, dict[str, Kind]], frame: FrameType, event: str, _: object) -> None:
    if event != "return" or frame.f_code in ran or is_machinery(frame.f_code.co_filename):
        return
    values = dict(frame.f_locals)
    for name in frame.f_code.co_varnames[:1]:  # a ctx comes first
        if hasattr(values.get(name), "save_for_backward"):
            values |= {f"{name}.{key}": value for key, value in getattr(values[name], "__dict__", {}).items()}
    ran[frame.f_code] = {name: kind for name, value in values.items() if (kind := _kind_of(value))}


def _kind_of(value: object) -> Kind | None:
    if isinstance(value, Tensor | np.ndarray) or re.search(r"\btriton\b", type(value).__module__):
        return "array"
    if isinstance(value, bool) or not isinstance(value, numbers.Number):
        return None
    return "integer" if isinstance(value, numbers.Integral) else "number"


def _read(path: str) -> SourceFile | None:
    try:
        return SourceFile(path)
    except (OSError, SyntaxError, ValueError):  # as for a notebook's cell
        return None


def _find_holders(functions: Sequence[Editable]) -> None:
    """Find the functions and kernels that have each code."""
    by_code = {one.code: one for one in functions}
    by_name = {(one.file.path, one.code.co_name): one for one in functions}
    kernel_class = getattr(sys.modules.get("triton"), "JITFunction", None)
    with whole_heap():
        things = gc.get_objects()
    for thing in things:
        if type(thing) is FunctionType and (one := by_code.get(thing.__code__)) and one.code is thing.__code__:
            one.holders.append(thing)
        elif type(thing) is kernel_class and (one := by_name.get((thing.fn.__code__.co_filename, thing.fn.__name__))):
            one.holders.insert(0, thing)
    for one in functions:
        if one.holders and one.is_kernel:  # the function that ran is only the interpreter's copy
            one.holders = [holder for holder in one.holders if not isinstance(holder, FunctionType)]


def _is_inside_another(function: Editable, others: Sequence[Editable]) -> bool:
    """Tell whether each call makes it afresh, so that it has to be edited as a part of the function around it."""
    around = (other for other in others if other is not function and other.file is function.file)
    return any(function.node in ast.walk(other.node) for other in around)
