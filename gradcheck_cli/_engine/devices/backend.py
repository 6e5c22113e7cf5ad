"""What the engine needs to know about a kind of device."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from ..._model.options import machine_memory
from ..util.scopes import Scope

USE_SIM = "Use --device sim to find placement faults without a GPU."


def _free_on_the_host() -> float:
    return min(psutil.virtual_memory().available, machine_memory() - psutil.Process().memory_info().rss)


@dataclass(frozen=True)
class Backend:
    """How the engine deals with one kind of device.

    The defaults describe one that computes at once, exactly as asked, and raises where an op goes wrong.
    """

    # Takes the ordinal that the user gave. Raises UsageError with the reason if there is no such device.
    find: Callable[[int | None], torch.device]
    # What the user's code needs around it for as long as it runs on the device.
    scope: Callable[[torch.device], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    exact_arithmetic: Scope = contextlib.nullcontext  # around the checks, but not around a script's own training
    synchronise: Callable[[], None] = lambda: None  # waits for its kernels, and raises if one has failed
    warm_up: Callable[[torch.device], None] = lambda device: None  # takes the host memory that any case would need
    in_use: Callable[[], list[torch.device]] = list  # those whose generators the code may be drawing from
    free_bytes: Callable[[torch.device], float] = lambda device: _free_on_the_host()
    give_back: Callable[[], None] = lambda: None  # the memory that its allocator has kept, for another process to use
    is_broken: Callable[[], bool] = lambda: False  # whether every later op in this process would fail
    refusal: Callable[[BaseException], str | None] = lambda error: None  # why an error is the device's, not the code's
    environment: Callable[[torch.device], dict[str, str]] = lambda device: {}  # for the report's header
    # How to pickle one of its tensors so that it comes back on the device, if torch's own way does not do that.
    reduce_tensor: Callable[[torch.Tensor], Any] = lambda tensor: NotImplemented
    notes: tuple[str, ...] = ()  # for every result
    notes_on_checks: tuple[str, ...] = ()  # for results that were measured under `exact_arithmetic`
    is_host: bool = False  # there is no other device to compare it with, and a bad index raises at once
    survives_bad_kernels: bool = False  # a stray access cannot leave it unusable
    has_float64: bool = True
    autocast: str | None = None  # the device type that autocast goes by
    shown_as: str | None = None  # the type that the user's code sees, if it is another
    checks_gradient_devices: bool = True  # torch refuses a gradient that a Function returns on another device
