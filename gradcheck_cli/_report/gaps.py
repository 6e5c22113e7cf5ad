"""The gradients of two runs, layer by layer: as a table, and as a plot of each gap against its noise."""

import math
from collections.abc import Sequence

from .._model.records import LayerGap
from . import svg
from .flow import decades, figure
from .page import Page

ROWS = 12
WIDTH, TOP, ROW, LEAST_ROW, HEIGHT = 420, 24, 16, 3, 640  # pixels
SAME = "#0072b2"


def draw(page: Page, gaps: Sequence[LayerGap], *, verbose: bool) -> None:
    """Write the table. If it must be cut short, it keeps the layers that are furthest beyond their noise."""
    ranked = sorted(gaps, key=lambda one: (not one.differs, -one.gap / (one.noise or 1.0)))
    kept = [one for one in gaps if verbose or one in ranked[:ROWS]]
    rows = [["!" * one.differs, one.name, *map(figure, (one.base, one.changed, one.gap, one.noise))] for one in kept]
    page.table([["", "gradient of", "base", "changed", "gap", "noise"], *rows], 2, alarm="!")
    if len(kept) < len(gaps):
        page.prose(f"and {len(gaps) - len(kept)} more, which --verbose shows", 2, style="dim")
    page.prose("gap: how far apart the two are, relative to their norms; noise: rounding's gap", 2, style="dim")


def plot(gaps: Sequence[LayerGap]) -> str:
    low, high = decades(number for one in gaps for number in (one.gap, one.noise))
    row = max(min(ROW, HEIGHT // len(gaps)), LEAST_ROW)
    names = [one.name for one in gaps]
    left, bottom = svg.room_for(names), TOP + row * len(gaps)

    def place(number: float) -> float:
        return left + (WIDTH * (math.log10(number) - low) / (high - low) if number else 0)

    parts = svg.row_names(names, {one.name for one in gaps if one.differs}, left, TOP, row)
    for exponent in range(high, low - 1, -math.ceil((high - low) / 8)):
        x = place(10.0**exponent)
        parts.append(f'<path d="M{x:.0f} {TOP}V{bottom}" stroke="#888" stroke-opacity=".3"/>')
        parts.append(svg.text(x, TOP - 7, f"1e{exponent}", "middle"))
    for number, one in enumerate(gaps):
        y, colour = TOP + (number + 0.5) * row, svg.ALARM if one.differs else SAME
        band = f'<path d="M{left:.0f} {y}H{place(one.noise):.0f}" stroke="#8886" stroke-width="{row * 0.7:.1f}"/>'
        dot = f'<circle cx="{place(one.gap):.0f}" cy="{y}" r="{min(row / 2, 4)}" fill="{colour}"/>'
        parts.append(svg.with_tip(band + dot, f"{one.name}: gap {figure(one.gap)}, noise {figure(one.noise)}"))
    legend = "The dot is the relative gap of a layer's gradient, and the bar ends at what rounding does to it."
    picture = svg.picture("the gap of each layer against its noise", left + WIDTH + 24, bottom + 6, parts)
    return f'<div class="flow">{picture}<p class="quiet">{legend}</p></div>'
