"""The flow of a training run as inline SVG: maps over layers and steps, and curves of the loss's terms."""

import math
from collections.abc import Mapping, Sequence

from .._model.flow import Flow, Series
from .._model.records import Finding
from .flow import decades, figure, marks
from .svg import ALARM, LETTER, MAX_NAME, picture, room_for, row_names, text, with_tip

MAP_WIDTH, GAP, TOP, BOTTOM = 216, 20, 20, 52  # pixels
ROW, LEAST_ROW, MAP_HEIGHT = 16, 2, 640
MAX_LAYERS = 512  # more are thinned out
CURVE_WIDTH, CURVE_HEIGHT, AXIS = 250, 130, 52
RAMP = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))  # even in lightness
LINES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#882255")
ZERO = "#000"


def render(flow: Flow, findings: Sequence[Finding]) -> str:
    marked = marks(findings, flow)
    legend = "Layers run down in the order of forward. Black is exactly zero, and a gap was not measured."
    legend += "".join(f" Red marks {code}." for code in dict.fromkeys(marked.values()))
    return f'<div class="flow">{_maps(flow, marked)}<p class="quiet">{legend}</p>{_curves(flow, marked)}</div>'


def _cell(x: float, y: float, width: float, height: float, colour: str) -> str:
    """It overlaps the next a little, so that no seam shows."""
    return f'<path d="M{x:.1f} {y}h{width + 0.4:.1f}v{height}h-{width + 0.4:.1f}z" fill="{colour}"/>'


def _ramp(share: float) -> str:
    place = min(max(share, 0.0), 1.0) * (len(RAMP) - 1)
    start = min(int(place), len(RAMP) - 2)
    ends = zip(RAMP[start], RAMP[start + 1], strict=True)
    return "#" + "".join(f"{round(low + (place - start) * (high - low)):02x}" for low, high in ends)


def _maps(flow: Flow, marked: Mapping[str, str]) -> str:
    layers = flow.layers[:: math.ceil(len(flow.layers) / MAX_LAYERS) or 1]
    row = max(min(ROW, MAP_HEIGHT // max(len(layers), 1)), LEAST_ROW)
    names = [layer.name for layer in layers]
    left = room_for(names)
    parts = row_names(names, marked, left, TOP, row)
    maps = {
        "gradient": [layer.gradient for layer in layers],
        "update / weight": [layer.update for layer in layers],
        "inactive units": [layer.inactive for layer in layers],
    }
    shown = {title: rows for title, rows in maps.items() if any(one is not None for own in rows for one in own)}
    for number, (title, rows) in enumerate(shown.items()):
        cells = _map(title, rows, flow.steps, names, row)
        parts.append(f'<g transform="translate({left + number * (MAP_WIDTH + GAP):.0f} {TOP})">{cells}</g>')
    width = left + len(shown) * (MAP_WIDTH + GAP)
    return picture("the gradient over layers and steps", width, TOP + row * len(layers) + BOTTOM, parts)


def _map(title: str, rows: Sequence[Series], steps: Sequence[int], names: Sequence[str], row: int) -> str:
    low, high = decades(one for own in rows for one in own)
    is_share, width, bottom = title == "inactive units", MAP_WIDTH / len(steps), row * len(rows)

    def colour(cell: float) -> str:
        if is_share:
            return _ramp(cell)
        return _ramp((math.log10(cell) - low) / (high - low)) if cell else ZERO

    parts = [text(0, -7, title), f'<path d="M0 0H{MAP_WIDTH}V{bottom}H0z" fill="#888" fill-opacity=".12"/>']
    for y, (name, own) in enumerate(zip(names, rows, strict=True)):
        known = [(x, cell) for x, cell in enumerate(own) if cell is not None]
        cells = "".join(_cell(x * width, y * row, width, row, colour(cell)) for x, cell in known)
        if known:
            tip = f"{name}: from {figure(known[0][1])} to {figure(known[-1][1])}"
            parts.append(with_tip(cells, tip))
    ticks = {len(steps) // 2: "middle", 0: "start", len(steps) - 1: "end"}
    places = {"start": 0.0, "middle": (len(steps) // 2 + 0.5) * width, "end": MAP_WIDTH}
    for x, side in ticks.items():
        parts.append(text(places[side], bottom + 13, str(steps[x]) if x else f"step {steps[x]}", side))
    return "".join(parts) + _scale(("0%", "100%") if is_share else (f"1e{low}", f"1e{high}"), bottom + 24)


def _scale(ends: tuple[str, str], y: float) -> str:
    count, start = 24, 42
    width = (MAP_WIDTH - 2 * start) / count
    blocks = (_cell(start + i * width, y, width, 8, _ramp(i / (count - 1))) for i in range(count))
    return text(start - 4, y + 8, ends[0], "end") + "".join(blocks) + text(MAP_WIDTH - start + 4, y + 8, ends[1])


def _curves(flow: Flow, marked: Mapping[str, str]) -> str:
    terms = sorted(flow.terms, key=lambda term: (term.name not in marked, not term.is_whole))[: len(LINES)]
    terms = [term for term in flow.terms if term in terms]
    plots = {"value": [term.value for term in terms], "gradient of each term": [term.gradient for term in terms]}
    shown = {title: rows for title, rows in plots.items() if any(one is not None for own in rows for one in own)}
    if not shown:
        return ""
    parts, left = [], len(shown) * (AXIS + CURVE_WIDTH)
    for number, (title, rows) in enumerate(shown.items()):
        place = f"translate({AXIS + number * (AXIS + CURVE_WIDTH)} {TOP})"
        parts.append(f'<g transform="{place}">{_plot(title, rows, flow.steps)}</g>')
    for number, (term, colour) in enumerate(zip(terms, LINES, strict=False)):
        y = TOP + 8 + 15 * number
        parts.append(f'<path d="M{left + 14} {y - 4}h14" stroke="{colour}" stroke-width="3"/>')
        name = term.name if len(term.name) <= MAX_NAME else term.name[: MAX_NAME - 3] + "..."
        parts.append(text(left + 34, y, name, colour=ALARM if term.name in marked else "currentColor"))
    return picture(
        "the terms of the loss over the steps", left + 40 + LETTER * MAX_NAME, TOP + CURVE_HEIGHT + 20, parts
    )


def _plot(title: str, rows: Sequence[Series], steps: Sequence[int]) -> str:
    """The scale is logarithmic if the figures are positive and span over two decades."""
    known = [one for own in rows for one in own if one is not None]
    least, most = min(known), max(known)
    scaled = math.log10 if least > 0 and most > 100 * least else float
    span, length = scaled(most) - scaled(least) or 1.0, steps[-1] - steps[0] or 1
    parts = [
        text(0, -7, title + (", logarithmic" if scaled is math.log10 else "")),
        f'<path d="M0 0V{CURVE_HEIGHT}H{CURVE_WIDTH}" fill="none" stroke="#888"/>',
        text(-5, 8, figure(most), "end") + text(-5, CURVE_HEIGHT, figure(least), "end"),
        text(0, CURVE_HEIGHT + 14, f"step {steps[0]}") + text(CURVE_WIDTH, CURVE_HEIGHT + 14, str(steps[-1]), "end"),
    ]
    for own, colour in zip(rows, LINES, strict=False):
        points = " ".join(
            f"{CURVE_WIDTH * (step - steps[0]) / length:.1f},{CURVE_HEIGHT * (scaled(most) - scaled(one)) / span:.1f}"
            for step, one in zip(steps, own, strict=True)
            if one is not None
        )
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
    return "".join(parts)
