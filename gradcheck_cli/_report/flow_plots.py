"""The flow of a training run as inline SVG: maps over layers and steps, and curves of the loss's terms.

Its styles are attributes, so that it looks the same in a notebook.
"""

import math
from collections.abc import Mapping, Sequence

from .._model.flow import Flow, LayerFlow, Series
from .._model.records import Finding
from .escaping import html_text
from .flow import decades, figure, marks

MAP_WIDTH, GAP, TOP, BOTTOM = 216, 20, 20, 52  # pixels
ROW, LEAST_ROW, MAP_HEIGHT = 16, 2, 640
LETTER, MAX_NAME = 6.7, 34
MAX_LAYERS = 512  # more are thinned out
CURVE_WIDTH, CURVE_HEIGHT, AXIS = 250, 130, 52
RAMP = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))  # even in lightness
LINES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#882255")
ALARM, ZERO = "#e5484d", "#000"
_SVG = 'role="img" font-family="ui-monospace,monospace" font-size="11" fill="currentColor" style="max-width:100%"'


def render(flow: Flow, findings: Sequence[Finding]) -> str:
    marked = marks(findings, flow)
    legend = "Layers run down in the order of forward. Black is exactly zero, and a gap was not measured."
    legend += "".join(f" Red marks {code}." for code in dict.fromkeys(marked.values()))
    return f'<div class="flow">{_maps(flow, marked)}<p class="quiet">{legend}</p>{_curves(flow, marked)}</div>'


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "currentColor") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{html_text(text)}</text>'


def _svg(label: str, width: float, height: float, parts: Sequence[str]) -> str:
    size = f'width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f'<svg aria-label="{label}" {size} {_SVG}>{"".join(parts)}</svg>'


def _cell(x: float, y: float, width: float, height: float, colour: str) -> str:
    """It overlaps the next a little, so that no seam shows."""
    return f'<path d="M{x:.1f} {y}h{width + 0.4:.1f}v{height}h-{width + 0.4:.1f}z" fill="{colour}"/>'


def _ramp(share: float) -> str:
    place = min(max(share, 0.0), 1.0) * (len(RAMP) - 1)
    start = min(int(place), len(RAMP) - 2)
    ends = zip(RAMP[start], RAMP[start + 1], strict=True)
    return "#" + "".join(f"{round(low + (place - start) * (high - low)):02x}" for low, high in ends)


def _short(name: str) -> str:
    return name if len(name) <= MAX_NAME else "..." + name[3 - MAX_NAME :]


def _maps(flow: Flow, marked: Mapping[str, str]) -> str:
    layers = flow.layers[:: math.ceil(len(flow.layers) / MAX_LAYERS) or 1]
    row = max(min(ROW, MAP_HEIGHT // max(len(layers), 1)), LEAST_ROW)
    left = LETTER * max((len(_short(layer.name)) for layer in layers), default=0) + 14
    parts = _names(layers, marked, left, row)
    maps = {
        "gradient": [layer.gradient for layer in layers],
        "update / weight": [layer.update for layer in layers],
        "inactive units": [layer.inactive for layer in layers],
    }
    shown = {title: rows for title, rows in maps.items() if any(one is not None for own in rows for one in own)}
    for number, (title, rows) in enumerate(shown.items()):
        cells = _map(title, rows, flow.steps, [layer.name for layer in layers], row)
        parts.append(f'<g transform="translate({left + number * (MAP_WIDTH + GAP):.0f} {TOP})">{cells}</g>')
    width = left + len(shown) * (MAP_WIDTH + GAP)
    return _svg("the gradient over layers and steps", width, TOP + row * len(layers) + BOTTOM, parts)


def _names(layers: Sequence[LayerFlow], marked: Mapping[str, str], left: float, row: int) -> list[str]:
    """Label as many layers as there is room for, and put a bar beside each that has a finding."""
    parts = []
    for number, layer in enumerate(layers):
        y, colour = TOP + number * row, ALARM if layer.name in marked else "currentColor"
        if number % math.ceil(12 / row) == 0:
            parts.append(_text(left - 10, y + row / 2 + 4, _short(layer.name), "end", colour))
        if layer.name in marked:
            parts.append(f'<rect x="{left - 7:.0f}" y="{y}" width="4" height="{row}" fill="{ALARM}"/>')
    return parts


def _map(title: str, rows: Sequence[Series], steps: Sequence[int], names: Sequence[str], row: int) -> str:
    low, high = decades(one for own in rows for one in own)
    is_share, width, bottom = title == "inactive units", MAP_WIDTH / len(steps), row * len(rows)

    def colour(cell: float) -> str:
        if is_share:
            return _ramp(cell)
        return _ramp((math.log10(cell) - low) / (high - low)) if cell else ZERO

    parts = [_text(0, -7, title), f'<path d="M0 0H{MAP_WIDTH}V{bottom}H0z" fill="#888" fill-opacity=".12"/>']
    for y, (name, own) in enumerate(zip(names, rows, strict=True)):
        known = [(x, cell) for x, cell in enumerate(own) if cell is not None]
        cells = "".join(_cell(x * width, y * row, width, row, colour(cell)) for x, cell in known)
        if known:
            tip = f"{name}: from {figure(known[0][1])} to {figure(known[-1][1])}"
            parts.append(f'<g shape-rendering="crispEdges"><title>{html_text(tip)}</title>{cells}</g>')
    ticks = {len(steps) // 2: "middle", 0: "start", len(steps) - 1: "end"}
    places = {"start": 0.0, "middle": (len(steps) // 2 + 0.5) * width, "end": MAP_WIDTH}
    for x, side in ticks.items():
        parts.append(_text(places[side], bottom + 13, str(steps[x]) if x else f"step {steps[x]}", side))
    return "".join(parts) + _scale(("0%", "100%") if is_share else (f"1e{low}", f"1e{high}"), bottom + 24)


def _scale(ends: tuple[str, str], y: float) -> str:
    count, start = 24, 42
    width = (MAP_WIDTH - 2 * start) / count
    blocks = (_cell(start + i * width, y, width, 8, _ramp(i / (count - 1))) for i in range(count))
    return _text(start - 4, y + 8, ends[0], "end") + "".join(blocks) + _text(MAP_WIDTH - start + 4, y + 8, ends[1])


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
        parts.append(_text(left + 34, y, name, colour=ALARM if term.name in marked else "currentColor"))
    return _svg("the terms of the loss over the steps", left + 40 + LETTER * MAX_NAME, TOP + CURVE_HEIGHT + 20, parts)


def _plot(title: str, rows: Sequence[Series], steps: Sequence[int]) -> str:
    """The scale is logarithmic if the figures are positive and span over two decades."""
    known = [one for own in rows for one in own if one is not None]
    least, most = min(known), max(known)
    scaled = math.log10 if least > 0 and most > 100 * least else float
    span, length = scaled(most) - scaled(least) or 1.0, steps[-1] - steps[0] or 1
    parts = [
        _text(0, -7, title + (", logarithmic" if scaled is math.log10 else "")),
        f'<path d="M0 0V{CURVE_HEIGHT}H{CURVE_WIDTH}" fill="none" stroke="#888"/>',
        _text(-5, 8, figure(most), "end") + _text(-5, CURVE_HEIGHT, figure(least), "end"),
        _text(0, CURVE_HEIGHT + 14, f"step {steps[0]}") + _text(CURVE_WIDTH, CURVE_HEIGHT + 14, str(steps[-1]), "end"),
    ]
    for own, colour in zip(rows, LINES, strict=False):
        points = " ".join(
            f"{CURVE_WIDTH * (step - steps[0]) / length:.1f},{CURVE_HEIGHT * (scaled(most) - scaled(one)) / span:.1f}"
            for step, one in zip(steps, own, strict=True)
            if one is not None
        )
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
    return "".join(parts)
