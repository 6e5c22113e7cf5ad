"""A gradient debugger and CI gate for PyTorch. Importing this package does not import torch."""

from ._api import assert_gradients, check, watch
from ._checkout import expose_siblings as _expose_siblings
from ._model.case import Case
from ._model.records import Result

__all__ = ["Case", "Result", "assert_gradients", "check", "watch"]

_expose_siblings(__path__[0])
