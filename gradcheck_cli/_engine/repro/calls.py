"""Writing a failing call as a case file, with its tensors."""

import ast
import contextlib
import importlib.util
import os
import re
import sys
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._model.frames import Owner, owner_of
from ..devices import backend_of
from ..trace.facts import Call, Sample
from ..util.trees import map_tensors, named_leaves, tensors_in
from .scripts import Script

_PLAIN = (Tensor, bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)

_TEMPLATE = '''"""A call of {name} that failed {where}.{how}"""

{imports}
from pathlib import Path

import torch

from gradcheck_cli import Case

{definitions}


def case_{stem}():
    args, kwargs = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    return Case({fn}, args, kwargs=kwargs, order={order})
'''


class _Unsavable(Exception):
    pass


def save_case(sample: Sample, script: Script, folder: str, where: str = "in training") -> str:
    """Returns a note that says where it went, or why it could not be saved."""
    call, order = sample.call, 1 + sample.twice
    away = [t.device.type for t in tensors_in(sample.args, sample.kwargs) if not backend_of(t.device).is_host]
    how = f"run it with --device {away[0]}, where it failed" if away else ""
    stem = re.sub(r"\W+", "_", call.name, flags=re.ASCII).strip("_").lower() or "call"
    try:
        arguments = _arguments(sample)
        imports, definitions, fn = _recipe(call, script, folder)
        fields = {"imports": imports, "definitions": definitions, "fn": fn, "order": order, "where": where}
        text = _TEMPLATE.format(name=call.name, stem=stem, how=how and f" To repeat it, {how}.", **fields)
        path = write_case(folder, stem, text, arguments)
    except (_Unsavable, OSError) as error:
        return f"the call of {call.name} cannot be saved: {error}"
    return f"the call of {call.name} is saved as {path}" + (f"; {how}" if how else "")


def write_case(folder: str, stem: str, text: str, tensors: Any) -> Path:
    """No file is overwritten, not even one that another worker is writing."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        path = Path(folder, f"case_{stem}{f'_{number}' if number > 1 else ''}.py")
        number += 1
        if not path.exists():
            with contextlib.suppress(FileExistsError), path.with_suffix(".pt").open("xb") as file:
                torch.save(tensors, file)
                path.write_text(text, encoding="utf-8")
                return path


def _arguments(sample: Sample) -> Any:
    for _, leaf in named_leaves((sample.args, sample.kwargs), ""):
        if not isinstance(leaf, _PLAIN) and not (type(leaf) in (tuple, list, dict, torch.Size) and not leaf):
            raise _Unsavable(f"an argument is a {type(leaf).__name__}, and only tensors and plain values are stored")
    copies: dict[int, Tensor] = {}
    return map_tensors(
        (sample.args, sample.kwargs),
        lambda t: copies.setdefault(id(t), t.detach().cpu().requires_grad_(t.requires_grad)),
    )


def _recipe(call: Call, script: Script, folder: str) -> tuple[str, str, str]:
    """The imports and statements that make the Function available, and the expression for it."""
    owner = getattr(call.fn, "__self__", None)
    if isinstance(owner, type):
        module, name, fn = owner.__module__.replace("__mp_main__", "__main__"), owner.__qualname__, None
        if "<locals>" in name:
            raise _Unsavable("it is defined inside a function; move it to the top level of a file")
    else:
        name, fn = call.name, f"torch.ops.{call.name.replace('::', '.')}"
        module = getattr(call.backward, "__module__", None) or name.partition("::")[0]
        if module not in sys.modules:
            raise _Unsavable("the code that registers it is not known")
    roots = (f"sys.path.insert(0, {from_case(root, folder)})" for root in _import_folders(script, module))
    path = "\n".join(("HERE = Path(__file__).resolve().parent", *roots))
    if module == "__main__":
        with tokenize.open(script.path) as file:
            text = file.read()
        statements = ast.parse(text).body
        unguarded = [statement for statement in statements if not _is_main_guard(statement)]
        if unguarded == statements or any(_reads_arguments(statement, script) for statement in unguarded):
            # Importing this script would train again, or miss its arguments, so what the call needs is copied out.
            needed = _needed(statements, name, text, script, is_op=fn is not None)
            copied = "\n\n".join(_portable(statement, text, script) for statement in needed)
            return "import sys", f"{path}\n\n{copied}", fn or f"{name}.apply"
        if script.module is None:
            first, dot, rest = name.partition(".")
            run = f"script = runpy.run_path({from_case(script.path, folder)})"
            return "import runpy\nimport sys", f"{path}\n{run}", fn or f"script[{first!r}]{dot}{rest}.apply"
        module = script.module
    imported = f"module = importlib.import_module({module!r})"
    return "import importlib\nimport sys", f"{path}\n{imported}", fn or f"module.{name}.apply"


def _import_folders(script: Script, module: str) -> list[str]:
    """The script's own, and that of a module of the project which the script put on the path itself."""
    folders = [script.import_folder]
    if module != "__main__" and (file := getattr(sys.modules.get(module), "__file__", None)):
        path = Path(file).resolve()
        root = path.parents[min(module.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]
        if owner_of(file) is Owner.USER and any(map(root.is_relative_to, (script.import_folder, script.started_in))):
            folders.append(str(root))
    return list(dict.fromkeys(folders))


def from_case(path: str, folder: str) -> str:
    """An expression for the path that holds in any checkout."""
    relative = Path(os.path.relpath(os.path.realpath(path), os.path.realpath(folder))).as_posix()
    return f"str((HERE / {relative!r}).resolve())"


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
    """The case lies outside the script's package, so a relative import is spelled out."""
    if not (isinstance(statement, ast.ImportFrom) and statement.level and script.module):
        return _text_of(statement, text)
    relative = "." * statement.level + (statement.module or "")
    module = importlib.util.resolve_name(relative, script.module.rpartition(".")[0])
    return ast.unparse(ast.ImportFrom(module, statement.names, 0))


def _bound(statement: ast.stmt) -> Iterator[str]:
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
