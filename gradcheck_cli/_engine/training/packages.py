"""Recognising a script whose imports work only if it is run as a module of its package."""

import ast
import linecache
import traceback
from pathlib import Path


def as_module(error: ImportError, script: str) -> tuple[str, str] | None:
    """Return the name for `-m` and the folder to run it in, if that would mend a script's import error."""
    path = Path(script)
    folders = list(path.parents)[:-1]
    depth = _relative_level(error, script)
    if isinstance(error, ModuleNotFoundError):  # it may import its own package by name
        depth = next((n for n, folder in enumerate(folders, 1) if folder.name == error.name), 0)
    while depth and depth < len(folders) and (folders[depth] / "__init__.py").is_file() and not error.name:
        depth += 1
    names = [*(folder.name for folder in reversed(folders[:depth])), path.stem]
    if not 0 < depth <= len(folders) or not all(name.isidentifier() for name in names[:-1]):
        return None
    return ".".join(names).removesuffix(".__main__"), str(folders[depth - 1].parent)


def _relative_level(error: ImportError, script: str) -> int:
    """Return the most dots in any import of the script's, or 0 unless a relative import is what raised."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if frame.f_code.co_filename != script:
        return 0
    nodes = ast.walk(ast.parse("".join(linecache.getlines(script))))
    relative = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level]
    return max(node.level for node in relative) if any(node.lineno == line for node in relative) else 0
