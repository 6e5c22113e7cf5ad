"""The five ops, written to be obviously right and not to be fast. They share no code with the ops.

Each decides in plain Python which elements to read, and then reads them with differentiable indexing.
"""

import itertools
import math
from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

Size = int | Sequence[int]


def roi_pool(input: Tensor, rois: Tensor | Sequence[Tensor], output_size: Size, spatial_scale: float = 1.0) -> Tensor:
    bins_y, bins_x = _pair(output_size)
    _, channels, height, width = input.shape
    # torchvision finds the bins in its arguments' precision, and a rounding error there can move an edge.
    tensors = (input, rois) if isinstance(rois, Tensor) else (input, *rois)
    real = np.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else np.float32
    lowest = float(np.finfo(np.float32).min)
    pixels, source = _numbers(input), _wide(input)
    cells = []
    for image, *corners in _boxes(rois):
        x1, y1, x2, y2 = (_round(float(real(corner) * real(spatial_scale))) for corner in corners)
        for c, i, j in itertools.product(range(channels), range(bins_y), range(bins_x)):
            rows, columns = _roi_bin(y1, y2, i, bins_y, height, real), _roi_bin(x1, x2, j, bins_x, width, real)
            best, winner = lowest, None
            for y, x in itertools.product(rows, columns):
                if pixels[int(image)][c][y][x] > best:
                    best, winner = pixels[int(image)][c][y][x], (int(image), c, y, x)
            cells.append(source[winner] if winner else source.new_full((), lowest if rows and columns else 0.0))
    return _assemble(cells, input, (len(_boxes(rois)), channels, bins_y, bins_x))


def _roi_bin(first: int, last: int, index: int, bins: int, limit: int, real: type[np.floating[Any]]) -> range:
    side = real(float(max(last - first + 1, 1))) / real(bins)
    return _clip(first + math.floor(real(index) * side), first + math.ceil(real(index + 1) * side), limit)


def psroi_pool(
    input: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: Size,
    spatial_scale: float = 1.0,
    group_size: Size | None = None,
) -> Tensor:
    bins_y, bins_x = _pair(output_size)
    groups_y, groups_x = _pair(group_size or output_size)
    _, channels, height, width = input.shape
    depth, source = channels // (groups_y * groups_x), _wide(input)
    cells = []
    for image, x1, y1, x2, y2 in _boxes(rois):
        for c, i, j in itertools.product(range(depth), range(bins_y), range(bins_x)):
            rows = _psroi_bin(y1, y2, spatial_scale, i, bins_y, height)
            columns = _psroi_bin(x1, x2, spatial_scale, j, bins_x, width)
            channel = (c * groups_y + i * groups_y // bins_y) * groups_x + j * groups_x // bins_x
            region = source[int(image), channel, rows.start : rows.stop, columns.start : columns.stop]
            cells.append(region.mean() if rows and columns else source.new_zeros(()))
    return _assemble(cells, input, (len(_boxes(rois)), depth, bins_y, bins_x))


def _psroi_bin(first: float, last: float, scale: float, index: int, bins: int, limit: int) -> range:
    start, end = _round(first) * scale, (_round(last) + 1) * scale
    side = max(end - start, 0.1) / bins
    return _clip(math.floor(start + index * side), math.ceil(start + (index + 1) * side), limit)


def last_index_max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    axes = zip(input.shape[-2:], *map(_pair, (kernel_size, stride or kernel_size, padding, dilation)), strict=True)
    row_windows, column_windows = (_windows(n, k, s, p, d, ceil_mode) for n, k, s, p, d in axes)
    planes = input.flatten(-2).flatten(0, -2)
    lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
    cells, indices = [], []
    for plane, pixels in zip(_wide(planes), _numbers(planes), strict=True):
        for rows, columns in itertools.product(row_windows, column_windows):
            best, winner = lowest, -1
            for position in (y * input.shape[-1] + x for y in rows for x in columns):
                if pixels[position] >= best or math.isnan(pixels[position]):
                    best, winner = pixels[position], position
            cells.append(plane[winner] if winner >= 0 else plane.new_full((), lowest))
            indices.append(winner)
    output = _assemble(cells, input, (*input.shape[:-2], len(row_windows), len(column_windows)))
    if return_indices:
        return output, torch.tensor(indices, dtype=torch.int64).view(output.shape).to(input.device)
    return output


def _windows(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> list[list[int]]:
    """The real pixels of each window along one axis. In ceil mode the last window may hang over the padding."""
    end = size + padding + (stride - 1 if ceil_mode else 0)
    windows = [[start + tap * dilation for tap in range(kernel)] for start in range(-padding, end, stride)]
    fitting = [taps for taps in windows if taps[-1] < end and (taps[0] < size or not ceil_mode)]
    return [[tap for tap in taps if 0 <= tap < size] for taps in fitting]


def select_mask_pairs(
    mask_1: Tensor, weight_1: Tensor, mask_2: Tensor, weight_2: Tensor, size: int = 127
) -> tuple[Tensor, Tensor]:
    firsts, seconds = [], []
    for sample in range(len(mask_1)):
        pairs = zip(_positives(weight_1[sample, 0]), _positives(weight_2[sample, 0]), strict=False)
        for (y1, x1), (y2, x2) in pairs:
            firsts.append(_resize(mask_1[sample, :, y1, x1], size))
            seconds.append(_resize(mask_2[sample, :, y2, x2], size))
    shape = (len(firsts), size, size)
    return _assemble(firsts, mask_1, shape), _assemble(seconds, mask_2, shape)


def _positives(weight: Tensor) -> list[tuple[int, int]]:
    return [(y, x) for y, row in enumerate(_numbers(weight)) for x, value in enumerate(row) if value == 1]


def _resize(vector: Tensor, size: int) -> Tensor:
    """Bilinear resizing weights each source pixel by a tent around it, along one axis and then the other."""
    side, source = math.isqrt(len(vector)), _wide(vector)
    places = [i * (side - 1) / max(size - 1, 1) for i in range(size)]
    tents = [[max(0.0, 1 - abs(place - j)) for j in range(side)] for place in places]
    matrix = torch.tensor(tents, dtype=source.dtype).to(source.device)
    return matrix @ source.reshape(side, side) @ matrix.T


def sampled_cross_entropy3d(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = 255,
    empty_ratio: float = 2.0,
    reduction: str = "mean",
    generator: torch.Generator | None = None,
) -> Tensor:
    labels = dict(zip(itertools.product(*map(range, target.shape)), _numbers(target.flatten()), strict=True))
    occupied = [voxel for voxel, label in labels.items() if label > 0 and label != ignore_index]
    empty = [voxel for voxel, label in labels.items() if label == 0 and label != ignore_index]
    order = torch.randperm(len(empty), generator=generator, device="cpu").tolist()
    kept = occupied + [empty[i] for i in order[: math.floor(empty_ratio * len(occupied))]]

    source = _wide(logits)
    weights = [1.0] * logits.shape[1] if weight is None else _numbers(weight)
    losses = {}
    for voxel in kept:
        scores = source[voxel[0], :, voxel[1], voxel[2], voxel[3]]
        losses[voxel] = weights[labels[voxel]] * (scores.logsumexp(0) - scores[labels[voxel]])
    if reduction == "none":
        return _assemble([losses.get(voxel, source.new_zeros(())) for voxel in labels], logits, target.shape)
    divisor = sum(weights[labels[voxel]] for voxel in kept) if reduction == "mean" else 1
    return _assemble([sum(losses.values(), source.new_zeros(())) / (divisor or 1)], logits, ())


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _numbers(tensor: Tensor) -> list[Any]:
    return tensor.detach().cpu().tolist()


def _wide(tensor: Tensor) -> Tensor:
    """Sums of 16-bit floats would be too rough to serve as the truth."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _boxes(rois: Tensor | Sequence[Tensor]) -> list[list[float]]:
    if isinstance(rois, Tensor):
        return _numbers(rois)
    return [[image, *box] for image, boxes in enumerate(rois) for box in _numbers(boxes)]


def _round(value: float) -> int:
    """Halves go away from zero."""
    return int(Decimal(value).to_integral_value(ROUND_HALF_UP))


def _clip(start: int, stop: int, limit: int) -> range:
    return range(min(max(start, 0), limit), min(max(stop, 0), limit))


def _assemble(cells: list[Tensor], source: Tensor, shape: Sequence[int]) -> Tensor:
    """Join the cells. The empty slice keeps the result in the graph even if no cell reads `source`."""
    nothing = _wide(source.flatten()[:0])
    return torch.cat([nothing, *(cell.flatten() for cell in cells)]).reshape(tuple(shape)).to(source.dtype)
