"""Paths as the user knows them."""

import os


def shown(path: str) -> str:
    """Return the path relative to the working folder if it lies below it, and otherwise as it is."""
    folder = os.path.join(os.getcwd(), "")
    if not os.path.isabs(path):
        return path
    for form in (path, os.path.realpath(path)):
        if form.startswith(folder):
            return form[len(folder) :]
    return path


def absolute(path: str, folder: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))
