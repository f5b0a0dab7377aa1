"""Curves as inline SVG, which needs neither a script nor the network."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Points = Sequence[tuple[float, float]]

_MOST_POINTS = 500
_BLUE, _ORANGE, _GREY, _GREEN = "#2563eb", "#c2410c", "#64748b", "#15803d"
_OUTCOMES = {
    "promoted": (_GREEN, "o"),
    "rejected": ("#b91c1c", "X"),
    "held": ("#b45309", "s"),
    "rolled back": (_GREY, "v"),
    "lost": (_GREY, "x"),
}
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a user's metric may have $ in its name
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e2e8f0",
    "legend.edgecolor": "white",
    "legend.framealpha": 1,
}


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    figure: Figure
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    """All of its points, of which the picture may have fewer."""


@matplotlib.rc_context(STYLE)
def curve(
    title: str,
    points: Points,
    unit: str,
    breaks: Sequence[int],
    zero: bool = False,
    result: int | None = None,
) -> Chart:
    """`breaks` are where training started again, and `result` is the step that was delivered."""
    axes = new_axes(unit)
    marker = "o" if len(points) <= 30 else None
    axes.plot(*zip(*thinned(points), strict=True), color=_BLUE, lw=1.4, marker=marker, ms=3.5)
    for number, step in enumerate(breaks):
        axes.axvline(step, color=_ORANGE, ls="--", lw=1, label=None if number else "interrupted")
    if zero:
        axes.set_ylim(0, 1.1 * max(y for _, y in points) or None)
    if result:
        axes.axvline(result, color=_GREEN, lw=1, label="result")
    if breaks or result:
        axes.legend()
    return drawn(title, axes, (unit, "value"), points)


@matplotlib.rc_context(STYLE)
def history(title: str, runs: Sequence[tuple[int, str, float, float]]) -> Chart:
    """Each run's number, outcome, figure, and the figure that it had to match."""
    axes = new_axes("run")
    numbers, _, _, bars = zip(*runs, strict=True)
    axes.plot(numbers, bars, color=_GREY, ls="", marker="_", ms=16, label="to match")
    for outcome, (colour, marker) in _OUTCOMES.items():
        if own := [(number, figure) for number, became, figure, _ in runs if became == outcome]:
            axes.plot(*zip(*own, strict=True), color=colour, ls="", marker=marker, label=outcome)
    axes.margins(0.08, 0.12)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, handletextpad=0.3)
    return drawn(title, axes, ("run", "outcome", "value", "to match"), runs)


def finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def thinned(points: Points, most: int = _MOST_POINTS) -> Points:
    """Means over neighbours, so that a million steps make no larger a page than a thousand."""
    size = math.ceil(len(points) / most)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def new_axes(unit: str, height: float = 2.3) -> Axes:
    axes = Figure(figsize=(5.2, height), layout="constrained").subplots()
    axes.set_xlabel(unit)
    axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return axes


def drawn(title: str, axes: Axes, header: Sequence[str], rows: Sequence[Sequence[object]]) -> Chart:
    text, figure = io.StringIO(), axes.get_figure()
    assert isinstance(figure, Figure)
    unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text, format="svg", transparent=True, metadata=unsigned)
    svg = Markup(text.getvalue()[text.getvalue().index("<svg") :])
    return Chart(title, svg, figure, header, rows)
