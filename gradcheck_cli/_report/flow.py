"""The flow of a training run as a few rows of text, and what every picture of it needs."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence

from .._model.flow import Flow, LayerFlow, Series, TermFlow
from .._model.records import Finding
from .page import Page

MAX_ROWS = 12  # with the headings
LEAST_LAYER_ROWS = 5
BAR, TERM_LENGTH = 16, 28  # columns
LEAST_DECADES = 3  # of a scale, so that layers of like size look alike


def marks(findings: Iterable[Finding], flow: Flow) -> dict[str, str]:
    """Return the code of a finding for each layer and term that one is about."""
    layers, terms = {layer.name for layer in flow.layers}, {term.name for term in flow.terms}
    found: dict[str, str] = {}
    for finding in (one for one in findings if one.severity != "waived"):
        names = {name if name in layers else name.rpartition(".")[0] for name in finding.names} & layers
        names |= {finding.evidence.get("term", "")} & terms
        found = dict.fromkeys(names, finding.code) | found
    return found


def decades(figures: Iterable[float | None]) -> tuple[int, int]:
    """Return the exponents of the ends of a logarithmic scale for these figures."""
    logs = [math.log10(figure) for figure in figures if figure and figure > 0] or [0.0]
    high = math.ceil(max(logs))
    return min(math.floor(min(logs)), high - LEAST_DECADES), high


def figure(number: float | None) -> str:
    return "-" if number is None else f"{number:.2g}"


def _known(series: Iterable[float | None]) -> list[float]:
    return [one for one in series if one is not None]


def _last(series: Series) -> float | None:
    return next(reversed(_known(series)), None)


def draw(page: Page, flow: Flow, findings: Sequence[Finding]) -> None:
    """Write the last figures of each layer, or of each band of layers, and then how the loss and its terms went."""
    marked = marks(findings, flow)
    terms = _term_rows(flow.terms, marked, MAX_ROWS - 2 - min(len(flow.layers), LEAST_LAYER_ROWS))
    low, high = decades(_last(layer.gradient) for layer in flow.layers)
    rows = [["", "layer", f"1e{low}".ljust(BAR - len(f"1e{high}")) + f"1e{high}", "gradient", "update", "inactive"]]
    room = MAX_ROWS - 1 - (len(terms) + 1 if terms else 0)
    rows += [_band_row(band, marked, low, high) for band in _bands(flow.layers, room)]
    if terms:
        rows.append(["", "term", f"steps {flow.steps[0]} to {flow.steps[-1]}", "gradient", "", ""])
        rows += terms
    page.table(rows, 2, headings=(0, len(rows) - len(terms) - 1) if terms else (0,), alarm="!")


def _term_rows(terms: Sequence[TermFlow], marked: dict[str, str], most: int) -> list[list[str]]:
    """Keep the terms with a finding, the whole losses, and then the largest."""
    ranked = sorted(terms, key=lambda one: (one.name not in marked, not one.is_whole, -abs(_last(one.value) or 0.0)))
    kept = ranked if len(terms) <= most else ranked[: most - 1]
    rest = [["", f"and {len(terms) - len(kept)} more", "", "", "", ""]] if len(kept) < len(terms) else []
    return [*(_term_row(term, marked) for term in terms if term in kept), *rest]


def _bands(layers: Sequence[LayerFlow], most: int) -> list[Sequence[LayerFlow]]:
    """Keep the model's own parts apart if there is room, and otherwise at least its last layer."""
    parts = [list(part) for _, part in itertools.groupby(layers, lambda layer: layer.name.partition(".")[0])]
    if len(parts) > most:
        parts = [list(layers[:-1]), list(layers[-1:])]
    counts = [1] * len(parts)
    for _ in range(min(len(layers), most) - len(parts)):
        counts[max(range(len(parts)), key=lambda i: len(parts[i]) / counts[i])] += 1
    return [
        part[band * len(part) // count : (band + 1) * len(part) // count]
        for part, count in zip(parts, counts, strict=True)
        for band in range(count)
    ]


def _band_row(band: Sequence[LayerFlow], marked: dict[str, str], low: int, high: int) -> list[str]:
    """A band shows its range in the bar, its median gradient and update, and its most inactive layer."""
    gradients, updates = _known(_last(one.gradient) for one in band), _known(_last(one.update) for one in band)
    inactive = _known(_last(one.inactive) for one in band)
    name = band[0].name + (f" +{len(band) - 1}" if len(band) > 1 else "")
    lengths = [max(round(BAR * (math.log10(one) - low) / (high - low)), 1) if one else 0 for one in gradients or [0.0]]
    medians = (figure(statistics.median_low(column) if column else None) for column in (gradients, updates))
    mark = "!" if any(one.name in marked for one in band) else ""
    bar = ("#" * min(lengths)).ljust(max(lengths), "-")
    return [mark, name, bar, *medians, f"{max(inactive):.0%}" if inactive else ""]


def _term_row(term: TermFlow, marked: dict[str, str]) -> list[str]:
    known = _known(term.value)
    change = f"{known[0]:.3g} -> {known[-1]:.3g}" if known else "a constant"
    name = term.name if term.is_whole else f"+ {term.name}"
    name = name if len(name) <= TERM_LENGTH else name[: TERM_LENGTH - 3] + "..."
    gradient = "" if term.is_whole else figure(_last(term.gradient))
    return ["!" if term.name in marked else "", name, change, gradient, "", ""]
