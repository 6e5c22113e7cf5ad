"""The terms that a training loop adds up to its loss. Others use `TermTracker`, `Term` and `gradient_size`."""

from .shares import gradient_size
from .terms import Edge, Term, TermTracker

__all__ = ["Edge", "Term", "TermTracker", "gradient_size"]
