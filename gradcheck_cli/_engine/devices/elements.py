"""Naming the element of a tensor that a kernel has reached."""

from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int  # in the storage

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def element(self, name: str, index: int) -> str:
        """Name an element of the storage by the tensor's indices if it has that one, and else by its offset."""
        rest = offset = index - self.start
        indices = [0] * len(self.shape)
        for dim in sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True):
            if self.strides[dim] and self.shape[dim] > 1:
                indices[dim], rest = divmod(rest, self.strides[dim])
        if indices and not rest and all(0 <= i < size for i, size in zip(indices, self.shape, strict=True)):
            return f"{name}[{', '.join(map(str, indices))}]"
        return f"{name} {'-' if offset < 0 else '+'} {abs(offset)}"
