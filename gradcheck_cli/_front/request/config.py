"""`[tool.gradcheck-cli]` in pyproject.toml."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._model.options import parse_options, setup_files
from ..._model.paths import shown
from ..._model.settings import UsageError
from ..._model.wording import nearest_or_all

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TABLE = "gradcheck-cli"
KEYS = (
    *("targets", "device", "dtype", "order", "seed", "timeout", "max-memory"),
    *("format", "output", "ignore", "assume", "strict", "jobs", "compile", "search", "search-budget", "build"),
)


@dataclass(frozen=True)
class Config:
    folder: Path  # what its paths are relative to
    values: dict[str, Any] = field(default_factory=dict)  # by the field names of `Options`


def find(start: Path) -> Config:
    """The nearest pyproject.toml that has the table, from `start` up to the root of the repository."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if os.path.isfile(path) and (table := _table(path)) is not None:
            values = _values(table, shown(str(path)))
            return Config(
                folder, values | ({"build": setup_files(values["build"], folder)} if "build" in values else {})
            )
        if os.path.exists(folder / ".git"):
            break
    return Config(start)


def _table(path: Path) -> dict[str, object] | None:
    name = shown(str(path))
    try:
        # Windows editors write a byte-order mark, which TOML parsers refuse.
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: the text is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid TOML: {error}") from None
    _refuse_misspelt(document, name)
    table = tools.get(TABLE) if isinstance(tools := document.get("tool"), dict) else None
    if table is not None and not isinstance(table, dict):
        raise UsageError(f"{name}: tool.{TABLE} must be a table, written [tool.{TABLE}]")
    return table


def _refuse_misspelt(document: dict[str, Any], name: str) -> None:
    """A table that is nearly ours would be passed over in silence, and `strict` with it."""
    paths: list[tuple[str, ...]] = [(key,) for key in document]
    for key, tools in document.items():
        if key.lower() in ("tool", "tools") and isinstance(tools, dict):
            paths += [(key, tool) for tool in tools]
    for path in paths:
        if path != ("tool", TABLE) and path[-1].lower().replace("_", "-") in (TABLE, "gradcheck", "gradcheckcli"):
            raise UsageError(f"{name}: [{'.'.join(path)}] is not read; did you mean [tool.{TABLE}]?")


def _values(table: dict[str, object], name: str) -> dict[str, Any]:
    for key in table:
        if key not in KEYS:
            raise UsageError(f"{name}: [tool.{TABLE}] has no key {key!r}{nearest_or_all(key, KEYS)}")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    return parse_options(values, lambda key: f"{name}: {key.replace('_', '-')}")
