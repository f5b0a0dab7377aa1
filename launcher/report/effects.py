"""A held-out figure against one key of the config."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import matplotlib
from matplotlib.axes import Axes

from launcher.experiments.settings import SEED
from launcher.report.charts import STYLE, Chart, drawn, finite, new_axes
from launcher.report.overlays import GREY, mark, scale_to

_LABELS = 10
"""The most values that are named on a numeric axis."""


@dataclass(frozen=True)
class EffectPoint:
    settings: dict[str, Any]
    value: float | None
    """None for a run that did not get as far as the others. It has no place among them."""
    fate: str
    colour: str


def in_words(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@matplotlib.rc_context(STYLE)
def effect(title: str, key: str, points: Sequence[EffectPoint]) -> Chart:
    """Seeds are a mean with its standard deviation. A line joins what differs only in `key`."""
    axes = new_axes(key, height=2.9)
    places, ordered = _lay_out(axes, key, [point.settings.get(key) for point in points])
    lines: dict[str, dict[float, list[EffectPoint]]] = defaultdict(lambda: defaultdict(list))
    absent: dict[str, Counter[float]] = defaultdict(Counter)
    for point, x in zip(points, places, strict=True):
        if point.value is None:
            absent[point.fate][x] += 1
        else:
            others = {name: one for name, one in point.settings.items() if name not in (key, SEED)}
            lines[json.dumps(others, sort_keys=True)][x].append(point)
    for line in lines.values():
        means = {}
        for x, seeds in sorted(line.items()):
            values, colour = [one.value or 0 for one in seeds], seeds[0].colour
            means[x], layer = fmean(values), 3 + (colour != GREY)
            if len(values) > 1:
                axes.errorbar(x, means[x], stdev(values), color=colour, capsize=3, zorder=layer)
            axes.plot(x, means[x], "o", color=colour, ms=6, zorder=layer)
        if ordered:
            axes.plot(list(means), list(means.values()), color=GREY, lw=0.9)
    scale_to(axes, [point.value for point in points if point.value is not None])
    if not lines:
        axes.set_yticks([])
    _mark_above(axes, absent)
    keys = list(dict.fromkeys(name for point in points for name in point.settings))
    rows = [[*(p.settings.get(name) for name in keys), p.value, p.fate] for p in points]
    return drawn(title, axes, [*keys, "value", "state"], rows)


def _lay_out(axes: Axes, key: str, values: list[Any]) -> tuple[list[float], bool]:
    """Each value's place, and whether the axis has an order."""
    if all(finite(value) and not isinstance(value, bool) for value in values):
        distinct = sorted(set(values))
        if distinct[0] > 0 and (key.endswith("learning_rate") or distinct[-1] >= 8 * distinct[0]):
            axes.set_xscale("log")
            axes.minorticks_off()
        low, high = axes.xaxis.get_transform().transform([distinct[0], distinct[-1]])
        named: list[float] = []
        last = -float("inf")
        for value, place in zip(
            distinct, axes.xaxis.get_transform().transform(distinct), strict=True
        ):
            if place - last >= (high - low) / _LABELS:
                named.append(value)
                last = place
        axes.set_xticks(
            named, [f"{one:.3g}" if isinstance(one, float) else str(one) for one in named]
        )
        margin = 0.08 * (high - low) or 1
        axes.set_xlim(
            *axes.xaxis.get_transform().inverted().transform([low - margin, high + margin])
        )
        return values, True
    names = sorted(set(map(in_words, values)))
    # Paths and the names of models differ at their ends.
    short = [name if len(name) <= 24 else f"…{name[-23:]}" for name in names]
    slanted = len(names) * max(map(len, short)) > 60
    options: dict[str, Any] = {"rotation": 30, "ha": "right"} if slanted else {}
    step = -(-len(names) // 20)
    axes.set_xticks(
        range(0, len(names), step), [" ".join(s.split()) for s in short[::step]], **options
    )
    axes.set_xlim(-0.5, len(names) - 0.5)
    return [names.index(in_words(value)) for value in values], False


def _mark_above(axes: Axes, absent: dict[str, Counter[float]]) -> None:
    """Outside the plot, a row for each fate, since they have no figure to compare."""
    across = axes.get_xaxis_transform()
    for row, (fate, counts) in enumerate(sorted(absent.items())):
        (marker, colour), y = mark(fate), 1.06 + 0.075 * row
        look: dict[str, Any] = {"ls": "", "marker": marker, "mec": colour, "mfc": "white"}
        axes.plot(list(counts), [y] * len(counts), transform=across, clip_on=False, **look)
        words: dict[str, Any] = {"color": colour, "size": 8, "va": "center"}
        axes.text(-0.01, y, fate, transform=axes.transAxes, ha="right", **words)
        for x, count in counts.items():
            if count > 1:
                axes.annotate(str(count), (x, y), (6, 0), across, "offset points", **words)
