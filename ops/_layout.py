"""The geometry that the pooling ops share with their backends, and the empty results that follow from it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_PIXELS = 2**31 - 1  # A winner's position in its plane is kept in 32 bits.
MIN_PSROI_EXTENT = 0.1
# torchvision's running maximum starts here in every dtype, so NaN and -inf never win.
ROI_LOWEST = torch.finfo(torch.float32).min


class Axis(NamedTuple):
    """Along one axis, window `i` reads `i * stride - padding + tap * dilation` for each `tap < kernel`."""

    kernel: int
    stride: int
    padding: int
    dilation: int
    windows: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


class Bins(NamedTuple):
    """Bin (i, j) of box k is `input[images[k], :, slice(*rows[k, i]), slice(*columns[k, j])]`. All are int64."""

    images: Tensor  # (K,)
    rows: Tensor  # (K, height, 2)
    columns: Tensor  # (K, width, 2)

    def flatten(self) -> tuple[Tensor, ...]:
        """The image, top, bottom, left and right of every bin, in the order (box, i, j)."""
        rows, columns = self.rows[:, :, None], self.columns[:, None]
        shape = (rows.shape[0], rows.shape[1], columns.shape[2])
        parts = (self.images[:, None, None], *rows.unbind(3), *columns.unbind(3))
        return tuple(part.expand(shape).flatten() for part in parts)

    def to(self, device: torch.device) -> "Bins":
        """Only a copy to the host has to be waited for."""
        return Bins(*(part.to(device, non_blocking=device.type == "cuda") for part in self))

    def pooled_shape(self, channels: int) -> tuple[int, ...]:
        return self.images.shape[0], channels, self.rows.shape[1], self.columns.shape[1]


def is_channels_last(input: Tensor) -> bool:
    return input.is_contiguous(memory_format=torch.channels_last) and not input.is_contiguous()


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def empty_maps(like: Tensor, shape: Sequence[int], channels_last: bool = False) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format(channels_last))


def empty_maxima(like: Tensor, shape: Sequence[int], channels_last: bool = False) -> tuple[Tensor, Tensor]:
    """The values and their winners: `y * W + x` in the plane that was pooled, or -1 where nothing won."""
    output = empty_maps(like, shape, channels_last)
    return output, torch.empty_like(output, dtype=torch.int32)


def empty_bins(boxes: Tensor, size: Sequence[int]) -> Bins:
    count = boxes.shape[0]
    shapes = ((count,), (count, size[0], 2), (count, size[1], 2))
    return Bins(*(boxes.new_empty(shape, dtype=torch.int64) for shape in shapes))
