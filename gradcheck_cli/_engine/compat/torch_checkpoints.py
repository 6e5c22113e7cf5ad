"""The private parts of `torch.utils.checkpoint`."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from .patching import Patches, wrapped


def recomputing_within(
    scope: Callable[[], contextlib.AbstractContextManager[Any]],
) -> contextlib.AbstractContextManager[Any]:
    """Enter `scope` around each recomputation of a checkpoint that is not reentrant."""

    @contextlib.contextmanager
    def hook(original: Any, *args: Any) -> Iterator[None]:
        with original(*args), scope():
            yield

    return wrapped(torch.utils.checkpoint, "_recomputation_hook", lambda original: functools.partial(hook, original))


@contextlib.contextmanager
def hearing_checkpoints(hook: Callable[[object, int, Tensor], None]) -> Iterator[None]:
    """Call `hook(checkpoint, run, tensor)` for each tensor that an op saves in a checkpoint that is not reentrant.

    `run` is 0 in its first forward, and 1 when it computes the same tensors again.
    """

    def listening(run: int, original: Callable[..., None]) -> Callable[..., None]:
        def initialise(hooks: Any, frame: Any, *args: Any) -> None:
            original(hooks, frame, *args)
            pack, reference = hooks.pack_hook, frame if run else weakref.ref(frame)

            @functools.wraps(pack)
            def pack_hook(tensor: Tensor) -> Any:
                hook(reference(), run, tensor)
                return pack(tensor)

            hooks.pack_hook = pack_hook

        return initialise

    with Patches() as patches:
        for run, name in enumerate(("_checkpoint_hook", "_recomputation_hook")):
            patches.wrap(getattr(torch.utils.checkpoint, name), "__init__", functools.partial(listening, run))
        yield


def inside_checkpoint() -> bool:
    return any(frame.f_globals is vars(torch.utils.checkpoint) for frame, _ in traceback.walk_stack(sys._getframe()))
