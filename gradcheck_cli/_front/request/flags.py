"""The options given on the command line, and how they combine with the configuration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._model.options import Options, parse_options, setup_files


def parse_flags(flags: Mapping[str, object]) -> dict[str, Any]:
    present = {key: value for key, value in flags.items() if value not in ([], ())}
    values = parse_options(present, lambda key: "-k" if key == "keyword" else f"--{key.replace('_', '-')}")
    return values | ({"build": setup_files(values["build"], Path.cwd())} if "build" in values else {})


def merge_options(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """Let the flags override the defaults. Waivers and declarations do not conflict, so those of both apply."""
    both = {key: tuple(dict.fromkeys((*defaults.get(key, ()), *given.get(key, ())))) for key in ("ignore", "assume")}
    return Options(**{**defaults, **given, **both})
