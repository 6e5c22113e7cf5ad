"""Writing a failing call as a case file, with its tensors."""

import ast
import importlib.util
import sys
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._model.frames import Owner, owner_of
from ..devices import backend_of
from ..trace.facts import Call, Sample
from ..util.trees import map_tensors, named_leaves, tensors_in
from .case_files import SavedCase, import_root, importing, looked_up, on_the_path, running, write_case
from .scripts import Script

_PLAIN = (Tensor, bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


class _Unsavable(Exception):
    pass


def save_case(sample: Sample, script: Script, folder: str, assume: Sequence[str], where: str = "in training") -> str:
    """Save a call as a case. Returns a note that says where it went, or why it could not be saved."""
    call = sample.call
    away = [t.device.type for t in tensors_in(sample.args, sample.kwargs) if not backend_of(t.device).is_host]
    how = f"run it with --device {away[0]}, where it failed" if away else ""
    title = f"A call of {call.name} that failed {where}." + (how and f" To repeat it, {how}.")
    declared = f", assume={list(assume)!r}" if assume else ""
    try:
        arguments = _arguments(sample)
        preamble, fn = _recipe(call, script, folder)
        body = ["args, kwargs = stored", f"return Case({fn}, args, kwargs=kwargs, order={1 + sample.twice}{declared})"]
        path = write_case(SavedCase(call.name, title, preamble, body, arguments), folder)
    except (_Unsavable, OSError) as error:
        return f"the call of {call.name} cannot be saved: {error}"
    return f"the call of {call.name} is saved as {path}" + (how and f"; {how}")


def _arguments(sample: Sample) -> Any:
    for _, leaf in named_leaves((sample.args, sample.kwargs), ""):
        if not isinstance(leaf, _PLAIN) and not (type(leaf) in (tuple, list, dict, torch.Size) and not leaf):
            raise _Unsavable(f"an argument is a {type(leaf).__name__}, and only tensors and plain values are stored")
    copies: dict[int, Tensor] = {}
    return map_tensors(
        (sample.args, sample.kwargs),
        lambda t: copies.setdefault(id(t), t.detach().cpu().requires_grad_(t.requires_grad)),
    )


def _recipe(call: Call, script: Script, folder: str) -> tuple[str, str]:
    """Return the statements that make the Function available, and the expression for it."""
    module, name, operator = _home(call)
    path = on_the_path(_import_folders(script, module), folder)
    if module != "__main__":
        loading = importing(module)
    elif (copied := _copied_out(script, name, is_op=operator is not None)) is not None:
        return f"{path}\n{copied}", operator or f"{name}.apply"
    else:
        loading = importing(script.module) if script.module else running(script.path, folder)
    return path + loading, operator or f"{looked_up(name)}.apply"


def _home(call: Call) -> tuple[str, str, str | None]:
    """Return the module that defines what was called, its name, and for a custom op the expression for it."""
    owner = getattr(call.fn, "__self__", None)
    if isinstance(owner, type):
        if "<locals>" in owner.__qualname__:
            raise _Unsavable("it is defined inside a function; move it to the top level of a file")
        return owner.__module__.replace("__mp_main__", "__main__"), owner.__qualname__, None
    module = getattr(call.backward, "__module__", None) or call.name.partition("::")[0]
    if module not in sys.modules:
        raise _Unsavable("the code that registers it is not known")
    return module, call.name, f"torch.ops.{call.name.replace('::', '.')}"


def _copied_out(script: Script, name: str, *, is_op: bool) -> str | None:
    """Return the statements that the call needs, if importing the script would train again or miss its arguments."""
    with tokenize.open(script.path) as file:
        text = file.read()
    statements = ast.parse(text).body
    unguarded = [statement for statement in statements if not _is_main_guard(statement)]
    if unguarded != statements and not any(_reads_arguments(statement, script) for statement in unguarded):
        return None
    needed = _needed(statements, name, text, script, is_op=is_op)
    return "\n\n".join(_portable(statement, text, script) for statement in needed)


def _import_folders(script: Script, module: str) -> list[str]:
    """Return the script's own folder, and that of a module of the project which the script put on the path itself."""
    folders = [script.import_folder]
    if module != "__main__" and (file := getattr(sys.modules.get(module), "__file__", None)):
        root = import_root(module, file)
        if owner_of(file) is Owner.USER and any(map(root.is_relative_to, (script.import_folder, script.started_in))):
            folders.append(str(root))
    return folders


def _reads_arguments(statement: ast.stmt, script: Script) -> bool:
    return any(line in script.reads_arguments for line in _lines_of(statement))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _lines_of(statement: ast.stmt) -> range:
    first = min([statement.lineno, *(d.lineno for d in getattr(statement, "decorator_list", ()))])
    return range(first, (statement.end_lineno or first) + 1)


def _text_of(statement: ast.stmt, text: str) -> str:
    lines = _lines_of(statement)
    return "\n".join(text.split("\n")[lines.start - 1 : lines.stop - 1])


def _portable(statement: ast.stmt, text: str, script: Script) -> str:
    """Return the statement's text, with a relative import spelled out: the case lies outside the script's package."""
    if not (isinstance(statement, ast.ImportFrom) and statement.level and script.module):
        return _text_of(statement, text)
    relative = "." * statement.level + (statement.module or "")
    module = importlib.util.resolve_name(relative, script.module.rpartition(".")[0])
    return ast.unparse(ast.ImportFrom(module, statement.names, 0))


def _bound(statement: ast.stmt) -> Iterator[str]:
    """Yield the names that the statement binds."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        yield from ((alias.asname or alias.name).partition(".")[0] for alias in statement.names)
    elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
    else:
        yield from (n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))


def _globals_read(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    local = {n.arg for n in nodes if isinstance(n, ast.arg)}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)} - local


def _needed(statements: list[ast.stmt], name: str, text: str, script: Script, *, is_op: bool) -> list[ast.stmt]:
    """Return the statements that define `name`, and all that they depend on."""
    chosen = [s for s in statements if (name in _text_of(s, text) if is_op else name.partition(".")[0] in _bound(s))]
    for statement in chosen:  # it grows as it is walked
        if not isinstance(statement, (*_DEFINITIONS, ast.Expr)):
            raise _Unsavable('it depends on the running script; put the training under if __name__ == "__main__":')
        if _reads_arguments(statement, script):
            raise _Unsavable(f"it depends on the command line, which line {statement.lineno} reads")
        registers = tuple(f"{bound}.register_" for bound in _bound(statement))
        for other in statements:
            wanted = _globals_read(statement) & set(_bound(other)) or (
                is_op and any(r in ast.unparse(other) for r in registers)
            )
            if wanted and other not in chosen:
                chosen.append(other)
    return [s for s in statements if s in chosen and not (isinstance(s, ast.ImportFrom) and s.module == "__future__")]
