"""What the two max pools share: reading the winning pixels, and sending gradients back to them.

`winners[k, c, i, j]` is a position `y * W + x` in channel c of image `images[k]`, or -1 where nothing won.
"""

import torch
from torch import Tensor

from ._arguments import widen


def read_winners(input: Tensor, images: Tensor, winners: Tensor, default: float) -> Tensor:
    """The winners' values, and `default` where there is none. Differentiable to any order."""
    _, channels, height, width = input.shape
    planes = images[:, None] * channels + torch.arange(channels, device=input.device)
    positions = (planes * (height * width))[:, :, None, None] + winners.clamp(min=0)
    values = widen(input).flatten().gather(0, positions.flatten()).view(winners.shape)
    return values.masked_fill(winners < 0, default).to(input.dtype)
