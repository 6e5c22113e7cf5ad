"""A gradient debugger and CI gate for PyTorch. Importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from ._checkout import expose_siblings as _expose_siblings

if TYPE_CHECKING:
    from ._api import assert_gradients, check, watch
    from ._model.case import Case
    from ._model.records import Result

__all__ = ["Case", "Result", "assert_gradients", "check", "watch"]

_expose_siblings(__path__[0])


def __getattr__(name: str) -> Any:
    """Import the interface when it is first used. The command and every run of pytest import this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("._api", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
