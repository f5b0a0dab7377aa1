"""The curves of several runs in one chart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import matplotlib
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from launcher.report.charts import STYLE, Chart, Points, drawn, new_axes, thinned

COLOURS = ("#2563eb", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7c3aed", "#8c510a", "#0f172a")
"""For the best settings. More than these cannot be told apart, so the others are grey."""
GREY, RED = "#b6c0cf", "#dc2626"
_POINTS = 8000
"""Of all curves of a chart together."""


@dataclass(frozen=True)
class OverlaidCurve:
    number: int
    """Its run's row in the table."""
    name: str
    colour: str
    fate: str
    points: Points


@matplotlib.rc_context(STYLE)
def overlay(title: str, unit: str, curves: Sequence[OverlaidCurve], rates: bool = False) -> Chart:
    """The first curves are drawn on top."""
    axes, most = new_axes(unit, height=2.9), min(_POINTS // len(curves), 400)
    for curve in reversed(curves):
        xs, ys = zip(*thinned(curve.points, max(most, 20)), strict=True)
        axes.plot(
            xs,
            ys,
            color=curve.colour,
            lw=0.8 if curve.colour == GREY else 1.5,
            ls="-" if curve.fate == "finished" else "--",
            marker="o" if len(xs) == 1 or (len(xs) <= 12 and curve.colour != GREY) else None,
            ms=2.5,
            label=None if curve.colour == GREY else curve.name,
            gid=f"run-{curve.number}",
        )
        if curve.fate != "finished":
            marker, colour = mark(curve.fate)
            axes.plot(xs[-1], ys[-1], marker=marker, mec=colour, mfc="white", ms=6, zorder=3)
    if rates:  # A warm-up starts at zero and a decay ends there, so the peaks set the range.
        peaks = [max(y for _, y in curve.points) for curve in curves]
        if scale_to(axes, peaks):
            axes.set_ylim(min(peaks) / 20, max(peaks) * 1.5)
    else:
        scale_to(axes, [y for curve in curves for _, y in curve.points])
    rows = [(curve.name, *point) for curve in curves for point in curve.points]
    return _named(drawn(title, axes, ("run", unit, "value"), rows), curves)


def mark(fate: str) -> tuple[str, str]:
    """The marker and colour of a run that has not finished."""
    if fate in ("diverged", "failed", "damaged"):
        return "x", RED
    return (">" if fate in ("running", "pending") else "v"), "#475569"


def scale_to(axes: Axes, values: Sequence[float]) -> bool:
    """A log scale where one bad run would flatten all others. Whether it was chosen."""
    if not (values and 0 < 5 * min(values) < max(values)):
        return False
    axes.set_yscale("log", nonpositive="mask")
    wide = max(values) > 100 * min(values)
    axes.yaxis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    return True


def _named(chart: Chart, curves: Sequence[OverlaidCurve]) -> Chart:
    """A curve tells its run's name under the pointer, and the page's style can find it."""
    names = {curve.number: escape(curve.name) for curve in curves}
    svg = re.sub(
        r'<g id="run-(\d+)">',
        lambda found: f'<g class="run run-{found[1]}"><title>{names[int(found[1])]}</title>',
        str(chart.svg),
    )
    return replace(chart, svg=Markup(svg))
