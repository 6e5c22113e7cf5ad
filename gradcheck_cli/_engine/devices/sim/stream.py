"""A kernel's error, as CUDA reports one: not at the launch but at some later call, and at every call from then on."""

import torch

_errors: list[str] = []


def fail(what: str) -> None:
    """Record that the running kernel has failed, as with "device-side assert triggered"."""
    _errors.append(what)


def is_broken() -> bool:
    return bool(_errors)


def synchronise(*_: object) -> None:
    if _errors:
        raise torch.AcceleratorError(f"CUDA error: {_errors[0]}")
