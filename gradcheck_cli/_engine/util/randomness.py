"""Pinning every random generator that the user's code can reach."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..compat.torch_messages import is_device_error

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
Accessor = tuple[Callable[[], Any], Callable[[Any], Any]]


def seed_all(seed: int) -> None:
    torch.manual_seed(seed % 2**64)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def probe_generator(seed: int, purpose: str) -> np.random.Generator:
    """Make a generator whose stream differs from the one that drew the inputs.

    Otherwise the probes would come out parallel to the inputs.
    """
    return np.random.default_rng([seed % 2**64, *purpose.encode()])


def _accessor(generator: Any) -> Accessor:
    """Return the functions that get and set a generator's state."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _has_generator(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "get_rng_state")


def _device_accessor(device: torch.device) -> Accessor:
    module = getattr(torch, device.type)

    def get() -> Any:
        with _unless_device_failed():
            return module.get_rng_state(device)

    def put(state: Any) -> None:
        with _unless_device_failed():
            if state is not None:
                module.set_rng_state(state, device)

    return get, put


@contextlib.contextmanager
def _unless_device_failed() -> Iterator[None]:
    """Suppress the error of a kernel that failed earlier.

    It comes back from every later call, and was reported where it first showed.
    """
    try:
        yield
    except RuntimeError as error:
        if not is_device_error(error):
            raise


class RandomState:
    """The state of the global generators, of those of `devices`, and of `generators`."""

    def __init__(self, generators: Iterable[Any] = (), devices: Iterable[torch.device] = ()) -> None:
        private = [g for g in generators if not isinstance(g, random.SystemRandom)]
        self._accessors = [_accessor(g) for g in (torch.default_generator, np.random, random, *private)]
        self._accessors += [_device_accessor(d) for d in set(devices) if _has_generator(d)]
        self._states = [get() for get, _ in self._accessors]

    def restore(self) -> None:
        for (_, put), state in zip(self._accessors, self._states, strict=True):
            put(state)

    def fingerprint(self) -> list[Any]:
        """Return a value that stays equal for as long as no number is drawn."""
        return [_comparable(get()) for get, _ in self._accessors]


def _comparable(state: Any) -> Any:
    if isinstance(state, torch.Tensor):
        state = state.numpy()
    if isinstance(state, np.ndarray):
        return state.tobytes()
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    return [_comparable(part) for part in state] if isinstance(state, tuple) and isinstance(state[0], str) else state
