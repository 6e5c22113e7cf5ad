"""The lines that a recording keeps. It may be read on another machine, so none has an absolute path."""

import os
from dataclasses import replace
from pathlib import PurePath

from ..._model.paths import shown
from ..._model.records import Location
from ..util.source import Site

_INSTALLED = ("site-packages", "dist-packages")


def kept(site: Site | None) -> Location | None:
    if site is None:
        return None
    place = Location.at(site.file, site.line, "")
    path = shown(place.file)
    if os.path.isabs(path):
        parts = PurePath(path).parts
        start = max((number + 1 for number, part in enumerate(parts) if part in _INSTALLED), default=len(parts) - 1)
        path = "/".join(("...", *parts[start:]))
    return replace(place, file=path)
