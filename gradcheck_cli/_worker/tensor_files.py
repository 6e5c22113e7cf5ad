"""Read the files that `--input` names. No code in one is ever run."""

import os
import pickle
import re
import warnings
from collections.abc import Callable

import numpy
import safetensors.torch
import torch
from numpy.typing import NDArray

LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def read(path: str) -> object:
    """Load a file of tensors or arrays, or raise a ValueError that gives the cause."""
    writer, reader = READERS[path.lower().rpartition(".")[2]]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return reader(path)
    except Exception as error:  # each reader raises whatever its parser meets first in a damaged file
        raise ValueError(_cause(path, writer, error)) from None


def _cause(path: str, writer: str, error: Exception) -> str:
    if not os.access(path, os.R_OK):
        return "the file cannot be read: permission denied"
    with open(path, "rb") as file:
        head = file.read(len(LFS_POINTER))
    # torch wraps its reason in advice to load the file unsafely, which is not open to our users.
    refusal = error.__context__ if isinstance(error, pickle.UnpicklingError) else None
    reason = re.split(r"\. |\n", str(refusal or error))[0]
    if not head:
        return "the file is empty"
    if head == LFS_POINTER:
        return f"the file is a Git LFS pointer, so run `git lfs pull` to fetch what it stands for ({reason})"
    if isinstance(error, _NotNumbers):
        return reason
    if refusal:
        return f"only tensors and plain containers, written by {writer}, are loaded; torch says: {reason}"
    return f"the file is damaged, or was not written by {writer} ({type(error).__name__}: {reason})"


class _NotNumbers(Exception):
    pass


def _from_array(path: str) -> object:
    with open(path, "rb") as file:
        return _tensor(numpy.lib.format.read_array(file, allow_pickle=False), "the array")


def _from_arrays(path: str) -> object:
    with open(path, "rb") as file, numpy.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        return {name: _tensor(arrays[name], f"the array {name!r}") for name in arrays}


def _tensor(array: NDArray[numpy.generic], name: str) -> torch.Tensor:
    if array.dtype.kind not in "biufc":
        raise _NotNumbers(f"{name} holds {array.dtype}, not numbers")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _from_torch(path: str) -> object:
    return torch.load(path, map_location="cpu", weights_only=True)


READERS: dict[str, tuple[str, Callable[[str], object]]] = {
    "npy": ("numpy.save", _from_array),
    "npz": ("numpy.savez", _from_arrays),
    "pt": ("torch.save", _from_torch),
    "pth": ("torch.save", _from_torch),
    "safetensors": ("safetensors", safetensors.torch.load_file),
}
