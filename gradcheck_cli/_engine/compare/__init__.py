"""One side of `compare`: a script's run is recorded, and is kept on the weights and gradients of the base."""

from .recorder import SideRecorder

__all__ = ["SideRecorder"]
