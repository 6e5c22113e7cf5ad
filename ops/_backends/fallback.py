"""Saying that the ops take their portable path, where they should have had kernels."""

import warnings


class Unavailable(Exception):
    """A backend has given up, and has said so."""


def warn(reason: str) -> None:
    warnings.warn(f"gradcheck_cli.ops takes its slow, portable path: {reason}", RuntimeWarning, stacklevel=2)
