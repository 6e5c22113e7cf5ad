"""Inputs that are hard on the ops, and the comparison that the property tests share."""

import math
import os

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

PATIENCE_SECONDS = 300  # A loaded machine must not turn a test of the kernels into one of the portable path.
FLOATS = st.sampled_from([torch.float32, torch.float64])
ALL_FLOATS = st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16])
SEEDS = st.integers(0, 2**16)


def examples(count):
    """The same examples on every run. OPS_EXAMPLES multiplies their number."""
    count *= int(os.environ.get("OPS_EXAMPLES", "1"))
    return settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


def _channels_last(values):
    return values.movedim(1, -1).contiguous().movedim(-1, 1)


def _gapped(values):
    room = values.new_full([2 * size + 1 for size in values.shape], 77)
    return room[(slice(1, None, 2),) * values.dim()].copy_(values)


LAYOUTS = {
    "contiguous": lambda values: values,
    "channels-last": _channels_last,
    "transposed": lambda values: values.mT.contiguous().mT,
    "gapped": _gapped,
    "expanded": lambda values: values[..., :1].expand(values.shape),
}


@st.composite
def tensors(draw, shape, dtypes=FLOATS, fills=("normal", "ties", "non-finite", "-inf")):
    generator = torch.Generator().manual_seed(draw(SEEDS))
    fill = draw(st.sampled_from(fills))
    if fill == "normal":
        values = torch.randn(shape, generator=generator, dtype=torch.float64)
    else:
        palette = {
            "ties": [-1.0, 0.0, -0.0, 2.0],
            "non-finite": [math.nan, math.inf, -math.inf, -math.inf, 1.0, 1.0, 2.0, -3.0],
            "-inf": [-math.inf],
        }[fill]
        values = torch.tensor(palette)[torch.randint(len(palette), shape, generator=generator)]
    return LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](values.to(draw(dtypes)))


def sizes(high):
    """Mostly 1 to `high`, and now and then 0."""
    return st.sampled_from([*range(1, high + 1)] * math.ceil(15 / high) + [0])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def boxes(draw, images, extent, most=4, huge=True):
    near = st.integers(-8, 2 * extent + 8).map(lambda halves: halves / 2)
    far = st.sampled_from([-1e30, -3e9, -70000.0, 70000.0, 2.0**31, 1e19, 1e30] if huge else [-300.0, 300.0])
    coordinate = st.one_of(near, st.floats(-2, extent + 2, width=32))
    if draw(st.integers(0, 3)) == 3:
        coordinate |= far
    rows = []
    for _ in range(draw(sizes(most)) if images else 0):
        x1, y1, x2, y2 = (draw(coordinate) for _ in range(4))
        corners = (
            (x1, y1, x2, y2) if draw(st.integers(0, 4)) == 4 else (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
        )
        rows.append((draw(st.integers(0, images - 1)), *corners))
    return torch.tensor(rows, dtype=torch.float32).view(-1, 5)


@st.composite
def maxpool_arguments(draw, channels=3, height=7, width=9, **kinds):
    kernel, dilation = draw(pairs(1, 4)), draw(st.just((1, 1)) | pairs(1, 3))
    padding = tuple(draw(st.integers(0, side // 2)) for side in kernel)
    least = [max((k - 1) * d + 1 - 2 * p, 1) for k, d, p in zip(kernel, dilation, padding, strict=True)]
    plane = least[0] + draw(st.integers(0, height)), least[1] + draw(st.integers(0, width))
    input = draw(tensors((draw(sizes(2)), draw(sizes(channels)), *plane), **kinds))
    if len(input) and draw(st.integers(0, 4)) == 4:
        input = input[0]
    return input, kernel, draw(st.none() | pairs(1, 4)), padding, dilation, draw(st.booleans()), True


SCALES = st.sampled_from([1.0, 0.5, 0.3, 0.0625, 2.0])


@st.composite
def roi_arguments(draw, channels=3, side=8, bins=3, huge=True, **kinds):
    images = draw(sizes(2))
    input = draw(tensors((images, draw(sizes(channels)), *draw(pairs(1, side))), **kinds))
    return input, draw(boxes(images, side, huge=huge)), draw(pairs(1, bins)), draw(SCALES)


@st.composite
def psroi_arguments(draw, depth=2, side=8, bins=3, **kinds):
    images, size, groups = draw(sizes(2)), draw(pairs(1, bins)), draw(st.none() | pairs(1, 3))
    channels = draw(sizes(depth)) * math.prod(groups or size)
    input = draw(tensors((images, channels, *draw(pairs(1, side))), **kinds))
    return input, draw(boxes(images, side)), size, draw(SCALES), groups


def differentiate(function, arguments, wrt=(0,), upstream_layout="contiguous", **options):
    """The outputs and then the gradients, for an upstream of small integers whose sums are exact in any order."""
    arguments = [each.detach().requires_grad_() if i in wrt else each for i, each in enumerate(arguments)]
    torch.manual_seed(0)
    outputs = function(*arguments, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    floating = [each for each in outputs if each.is_floating_point()]
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randint(1, 9, each.shape, generator=generator).to(each) for each in floating]
    upstream = [LAYOUTS[upstream_layout](each) if each.dim() > 1 else each for each in upstream]
    return (*outputs, *torch.autograd.grad(floating, [arguments[i] for i in wrt], upstream))


def _units(tensor):
    """A sum of 16-bit values is rounded once."""
    return 1 if tensor.element_size() == 2 else 64


def assert_same(actual, expected, exact=True):
    for got, wanted in zip(actual, expected, strict=True):
        # Rounding is relative to the terms of a sum, which are of order 1 to 10 here, and not to the sum.
        tolerance = 0 if exact or not got.is_floating_point() else _units(got) * torch.finfo(got.dtype).eps
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
