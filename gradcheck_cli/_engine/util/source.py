"""The user's lines: on the stack, in a traceback, and where a function is defined and returns."""

import ast
import contextlib
import functools
import inspect
import itertools
import linecache
import os
import sys
import textwrap
import tokenize
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar

import torch

from ..._model.frames import Owner, is_machinery, owner_of
from ..._model.records import MAX_LOCATIONS, Location
from ..compat import torch_functions, torch_private

T = TypeVar("T")


class Site(NamedTuple):
    file: str
    line: int
    function: str = ""


Label = tuple[Site | None, str]  # a line, and the part that it plays in a finding

_last_line: "weakref.WeakKeyDictionary[CodeType, int]" = weakref.WeakKeyDictionary()
# These keep their power iterations out of the graph on purpose.
_REPARAMETRISATIONS = tuple(
    os.path.join(os.path.dirname(torch.nn.utils.__file__), name) for name in ("spectral_norm.py", "parametrizations.py")
)

MAX_LINES = 2**14
_lines: dict[tuple[int, int], tuple[Site, CodeType]] = {}


class _Machinery(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        return self.setdefault(file, is_machinery(file))


_is_machinery = _Machinery()


def enter(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the user's code. The search for the user's line stops at this frame."""
    with noting_return(fn):
        return fn(*args, **kwargs)


def is_entered() -> bool:
    """Whether the running code was called through `enter`."""
    return any(frame.f_code is enter.__code__ for frame, _ in traceback.walk_stack(sys._getframe(1)))


@contextlib.contextmanager
def noting_return(fn: Any) -> Iterator[None]:
    """Remember which `return` of `fn` runs, if it has several. A frame that has ended still knows its last line."""
    code, caught = code_of(fn), []
    if code is None or len(_returns(code)) < 2 or sys.getprofile() is not None:
        yield
        return

    def catch(frame: FrameType, event: str, _: object) -> None:
        if frame.f_code is code:
            caught.append(frame)
            sys.setprofile(None)

    sys.setprofile(catch)
    try:
        yield
    finally:
        sys.setprofile(None)
        for frame in caught:
            _last_line[code] = frame.f_lineno


def here() -> Site | None:
    """The innermost line of the user's on the stack, or failing that of a library."""
    frame: FrameType | None = sys._getframe(1)
    fallback, user, library, entry = None, Owner.USER, Owner.LIBRARY, enter.__code__
    while frame is not None and (code := frame.f_code) is not entry:
        owner = owner_of(code.co_filename)
        if owner is user:
            return _site_of(frame)
        if fallback is None and owner is library:
            fallback = frame
        frame = frame.f_back
    return fallback and _site_of(fallback)


def _site_of(frame: FrameType) -> Site:
    """Return the line that a frame is at, from a cache. To work it out takes as long as the function is."""
    code = frame.f_code
    if (known := _lines.get(key := (id(code), frame.f_lasti))) is None:
        if len(_lines) > MAX_LINES:
            _lines.clear()
        known = _lines[key] = Site(code.co_filename, frame.f_lineno, code.co_name), code  # it keeps the id in use
    return known[0]


def nearest_line() -> Site | None:
    """The innermost line that is neither ours nor a framework's. It is far quicker than `here`.

    Its caller and the one above must be ours: to skip those saves Python from making frame objects for them.
    """
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and _is_machinery[frame.f_code.co_filename]:
        frame = frame.f_back
    if frame is None:
        return None
    known = _lines.get((id(frame.f_code), frame.f_lasti))  # a call less, for each op of each step
    return known[0] if known else _site_of(frame)


def caller_of(site: Site | None) -> Site | None:
    """The user's line that called the function which is now at `site`."""
    sites = (Site(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(sys._getframe(1)))
    outer = list(itertools.dropwhile(lambda other: other != site, sites))[1:2]
    return next((other for other in outer if owner_of(other.file) is Owner.USER), None)


def lacks_return(fn: Any) -> bool:
    code = code_of(fn)
    return code is not None and not _returns(code) and _definition(code) is not None


def switched_off_at(last_switch: Site | None) -> Site | None:
    """Return the line that has gradients off now: the last that was seen to, if its function is still running.

    Otherwise it is the line in a function with a decorator such as `no_grad`, from which the running code was called.
    """
    frame, found, users = sys._getframe(1), None, 0
    while frame.f_back is not None:
        code = frame.f_code
        if last_switch and (code.co_filename, code.co_name) == (last_switch.file, last_switch.function):
            return last_switch
        if not _is_machinery[code.co_filename]:
            if users and found is None and torch_private.is_no_grad_decorator(frame.f_back):
                found = _site_of(frame)
            users += 1
        frame = frame.f_back
    return found or last_switch


def route() -> int:
    """Return a hash of every line on the stack, so that two calls that came the same way can be matched."""
    frame: FrameType | None = sys._getframe(1)
    sites = []
    while frame is not None:
        sites.append(_site_of(frame))
        frame = frame.f_back
    return hash(tuple(sites))


def called_by_user() -> bool:
    """Whether our code was called by the user's or a library's, and not by torch, NumPy or Triton."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and owner_of(frame.f_code.co_filename) is Owner.CHECKER:
        frame = frame.f_back
    return frame is not None and not is_machinery(frame.f_code.co_filename)


def library_caller() -> Site | None:
    """The nearest line that is neither ours nor a framework's, if it is an installed package's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or owner_of(frame.f_code.co_filename) is not Owner.LIBRARY:
        return None
    return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


class EntryPoint(NamedTuple):
    function: str  # of torch's, that the user's line called
    reparametrises: bool  # a reparametrisation is at work
    distribution: object  # whose `sample` that function is


def torch_entry_point() -> EntryPoint:
    frame: FrameType | None = sys._getframe(1)
    entry, reparametrises, assigns, distribution = "", False, False, None
    while frame is not None and is_machinery(frame.f_code.co_filename):
        entry = frame.f_code.co_name
        reparametrises = reparametrises or frame.f_code.co_filename.startswith(_REPARAMETRISATIONS)
        assigns = assigns or entry == "right_inverse"  # which copies a value that is assigned to such a weight
        distribution = frame.f_locals.get("self") if entry == "sample" else None
        frame = frame.f_back
    return EntryPoint(entry, reparametrises and not assigns, distribution)


def running_module() -> torch.nn.Module | None:
    """Return the innermost module whose forward is running."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (module := torch_private.module_called_by(frame)) is not None:
            return module
    return None


def frames(error: BaseException) -> list[tuple[FrameType, Site]]:
    """The user's frames that an error passed through, innermost first, or failing that a library's."""
    walked = [(f, Site(f.f_code.co_filename, n, f.f_code.co_name)) for f, n in traceback.walk_tb(error.__traceback__)]
    for owner in (Owner.USER, Owner.LIBRARY):
        if chosen := [pair for pair in reversed(walked) if owner_of(pair[1].file) is owner]:
            return chosen
    return []


@contextlib.contextmanager
def with_callers(error: BaseException) -> Iterator[None]:
    """Within the block, give an error that is on its way up the traceback that it would have if none caught it."""
    so_far = whole = error.__traceback__
    frame = so_far.tb_frame.f_back if so_far else None
    while frame is not None and frame.f_code is not enter.__code__:
        whole, frame = TracebackType(whole, frame, frame.f_lasti, frame.f_lineno), frame.f_back
    error.__traceback__ = whole
    try:
        yield
    finally:
        error.__traceback__ = so_far


def raised_at(error: BaseException) -> Site | None:
    """Return the innermost line of the user's that an error passed through, or failing that a library's."""
    return next((site for _, site in frames(error)), None)


def code_of(fn: Any) -> CodeType | None:
    """The Python code that runs when `fn` is called, unless it is torch's."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        fn = owner.forward if fn.__name__ == "apply" else fn
    elif isinstance(fn, torch.nn.Module):
        fn = fn.forward
    elif not inspect.isroutine(fn):
        fn = torch_functions.operator_body(fn) or type(fn).__call__
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return code if isinstance(code, CodeType) and not is_machinery(code.co_filename) else None


def defined_at(fn: Any) -> Site | None:
    code = code_of(fn)
    if code is None:
        return None
    node = _definition(code)
    return Site(code.co_filename, code.co_firstlineno + (node.lineno - 1 if node else 0), code.co_name)


def returns_at(fn: Any) -> Site | None:
    """The `return` by which a function last left, or else its last one. Without any, its last statement."""
    code = code_of(fn)
    if code is None:
        return defined_at(fn)
    if not (spans := _returns(code)):
        node = _definition(code)
        return (
            Site(code.co_filename, code.co_firstlineno + node.body[-1].lineno - 1, code.co_name)
            if node
            else defined_at(fn)
        )
    ran = next((span for span in spans if _last_line.get(code) in span), None)
    if ran is None and code in _last_line:  # it raised, or ran off its end
        return Site(code.co_filename, _last_line[code], code.co_name)
    return Site(code.co_filename, (ran or spans[-1]).start, code.co_name)


def _returns(code: CodeType) -> list[range]:
    return _returns_in(code, code.co_filename)  # code objects of different files can be equal


@functools.lru_cache(maxsize=1024)
def _returns_in(code: CodeType, file: str) -> list[range]:
    """The lines of each return statement."""
    node, first = _definition(code), code.co_firstlineno
    statements = [inner for inner in _own_nodes(node) if isinstance(inner, ast.Return)] if node else []
    return [range(first + one.lineno - 1, first + (one.end_lineno or one.lineno)) for one in statements]


def _definition(code: CodeType) -> ast.FunctionDef | None:
    linecache.checkcache(code.co_filename)
    node = _first_statement(tuple(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]))
    return node if isinstance(node, ast.FunctionDef) and node.name == code.co_name else None


@functools.lru_cache(maxsize=64)  # the search for a patch gives one function thousands of code objects
def _first_statement(lines: tuple[str, ...]) -> ast.stmt | None:
    try:
        return ast.parse(textwrap.dedent("".join(inspect.getblock(list(lines))))).body[0]
    except (SyntaxError, IndexError, tokenize.TokenError):
        return None


def _own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(function):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child
            yield from _own_nodes(child)


def assigned_at(tensor_id: int, error: BaseException) -> Site | None:
    """Find the last assignment to a variable that holds the tensor where `error` arose.

    It is for a tensor that no traced op made.
    """
    for frame, site in frames(error)[:3]:
        names = {name for scope in (frame.f_locals, frame.f_globals) for name, v in scope.items() if id(v) == tensor_id}
        try:
            nodes = list(ast.walk(ast.parse("".join(linecache.getlines(site.file))))) if names else []
        except (SyntaxError, ValueError):
            continue
        stores = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) and n.id in names]
        local = names & set(frame.f_code.co_varnames)
        first = frame.f_code.co_firstlineno if local else 0
        if lines := [n.lineno for n in stores if first <= n.lineno <= site.line and (local or n.col_offset == 0)]:
            return Site(site.file, max(lines))
    return None


def locations(labels: Iterable[Label]) -> tuple[Location, ...]:
    """Turn the first few distinct lines into locations, each with the first role given for it."""
    roles: dict[tuple[str, int], str] = {}
    for site, role in labels:
        if site is not None:
            roles.setdefault((site.file, site.line), role)
    return tuple(Location.at(file, line, role) for (file, line), role in roles.items())[:MAX_LOCATIONS]
