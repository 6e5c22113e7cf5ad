"""A wrong gradient as inline SVG: three maps, and the error against the step."""

import math
from collections.abc import Sequence

from .._model.records import Grid, Picture
from . import escaping, values

SIDE = 192  # pixels, for the longer side of a map
LARGEST_CELL = 40
NEUTRAL, NEGATIVE, POSITIVE = (247, 247, 247), (33, 102, 172), (178, 24, 43)  # told apart in colour blindness too
UNRESOLVED = "#9aa0a6"
PLOT_LEFT, PLOT_TOP, PLOT_WIDTH, PLOT_HEIGHT = 44, 6, 176, 152


def render(picture: Picture) -> str:
    if not picture.analytic or not picture.analytic[0]:
        return ""
    difference = tuple(
        tuple(analytic - numeric for analytic, numeric in zip(*rows, strict=True))
        for rows in zip(picture.analytic, picture.numeric, strict=True)
    )
    scale = _largest(picture.analytic + picture.numeric)
    figures = [
        _map("analytic", picture.analytic, scale),
        _map("expected", picture.numeric, scale),
        _map("difference", difference, _largest(difference), picture.wrong),
        _curve(picture.curve),
    ]
    legend = f"{picture.title}. Down: {picture.rows}. Across: {picture.columns}. Cells beyond the bound are outlined."
    if any(math.isnan(cell) for row in difference for cell in row):
        legend += " Grey cells were not resolved."
    return f'<div class="figures">{"".join(figures)}</div><p class="quiet">{escaping.html_text(legend)}</p>'


def _largest(grid: Grid) -> float:
    return max((abs(cell) for row in grid for cell in row if math.isfinite(cell)), default=0.0)


def _colour(cell: float, scale: float) -> str:
    if math.isnan(cell):
        return UNRESOLVED
    if math.isinf(cell):
        share = 1.0
    elif scale:
        share = abs(cell) / scale
    else:
        share = 0.0
    ends = zip(NEUTRAL, POSITIVE if cell > 0 else NEGATIVE, strict=True)
    return "#" + "".join(f"{round(start + share * (end - start)):02x}" for start, end in ends)


def _map(name: str, grid: Grid, scale: float, wrong: Sequence[Sequence[bool]] = ()) -> str:
    rows, columns = len(grid), len(grid[0])
    size = min(SIDE // max(rows, columns), LARGEST_CELL)
    tall = max(size, 24 // rows)
    cells = [
        f'<rect x="{x * size}" y="{y * tall}" width="{size}" height="{tall}" fill="{_colour(cell, scale)}">'
        f"<title>{'not resolved' if math.isnan(cell) else values.value(float(cell))}</title></rect>"
        for y, row in enumerate(grid)
        for x, cell in enumerate(row)
    ]
    outline = "".join(
        f"M{x * size + 0.5} {y * tall + 0.5}h{size - 1}v{tall - 1}h{1 - size}z"
        for y, row in enumerate(wrong)
        for x, beyond in enumerate(row)
        if beyond
    )
    return (
        f'<figure><figcaption>{name}</figcaption><svg class="map" role="img" aria-label="{name} gradient" '
        f'width="{columns * size}" height="{rows * tall}">{"".join(cells)}<path d="{outline}"/></svg>'
        f'<div class="scale">{-scale or 0:.3g}<span></span>{scale:.3g}</div></figure>'
    )


def _curve(curve: Sequence[tuple[float, float]]) -> str:
    """Plot the error against the step, on logarithmic axes.

    An error that no step makes smaller lies in the gradient, and not in the finite differences.
    """
    points = sorted(point for point in curve if all(0 < part < math.inf for part in point))
    if len(points) < 2:
        return ""
    (left, right), (low, high) = (_decades(axis) for axis in zip(*points, strict=True))
    places = [
        (
            PLOT_LEFT + PLOT_WIDTH * (math.log10(step) - left) / (right - left),
            PLOT_TOP + PLOT_HEIGHT * (high - math.log10(error)) / (high - low),
        )
        for step, error in points
    ]
    dots = "".join(
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3"><title>step {step:.3g}: error {error:.3g}</title></circle>'
        for (x, y), (step, error) in zip(places, points, strict=True)
    )
    bottom, edge = PLOT_TOP + PLOT_HEIGHT, PLOT_LEFT + PLOT_WIDTH
    labels = (
        (PLOT_LEFT - 5, PLOT_TOP + 8, "end", f"1e{high}"),
        (PLOT_LEFT - 5, bottom, "end", f"1e{low}"),
        (PLOT_LEFT, bottom + 16, "start", f"1e{left}"),
        (edge, bottom + 16, "end", f"1e{right}"),
        (PLOT_LEFT + PLOT_WIDTH // 2, bottom + 16, "middle", "step"),
    )
    return (
        '<figure><figcaption>error at the worst element</figcaption><svg class="curve" role="img" '
        f'aria-label="error against step" width="{edge + 6}" height="{bottom + 22}">'
        f'<path d="M{PLOT_LEFT} {PLOT_TOP}V{bottom}H{edge}"/>'
        f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in places)}"/>{dots}'
        + "".join(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>' for x, y, anchor, text in labels)
        + "</svg></figure>"
    )


def _decades(axis: Sequence[float]) -> tuple[int, int]:
    """Whole decades around the values, with room to spare, so that a flat line looks flat."""
    return math.floor(math.log10(min(axis)) - 0.3), math.ceil(math.log10(max(axis)) + 0.3)
