"""Curves by federated round."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import matplotlib
import numpy as np

from launcher.config.federated import OVER_CLIENTS
from launcher.experiments.federations import Federation
from launcher.report.charts import STYLE, Chart, Points, drawn, finite, new_axes
from launcher.runs.metrics import POOL_SIZE, Line

Labelled = tuple[str, str, Federation]
"""With its name and its colour."""
_IN_WORDS = ("Mean client's {}", "Worst client's {}", "Standard deviation of the clients' {}")


def is_curve(key: str) -> bool:
    """Whether it is a held-out figure that training changes."""
    return key.startswith("eval_") and POOL_SIZE not in key and "retriever_" not in key


def title_of(key: str) -> str:
    """Of a held-out figure."""
    name = key.removeprefix("eval_")
    for prefix, words in zip(OVER_CLIENTS, _IN_WORDS, strict=True):
        if name.startswith(prefix):
            return words.format(f"held-out {name.removeprefix(prefix)}")
    return f"Held-out {name}"


def by_round(lines: Sequence[Line], key: str) -> Points:
    """The mean over each round's lines, which are the steps of all its clients."""
    values = defaultdict(list)
    for line in lines:
        if "round" in line and finite(line.get(key)):
            values[line["round"]].append(line[key])
    return [(number, fmean(own)) for number, own in values.items()]


def overlays(federations: Sequence[Labelled]) -> Iterator[Chart]:
    keys = (key for *_, one in federations for figures in one.rounds for key in figures.mean)
    for key in dict.fromkeys(keys):
        if is_curve(key):
            yield _overlay(title_of(key), key, federations)


@matplotlib.rc_context(STYLE)
def _overlay(title: str, key: str, federations: Sequence[Labelled]) -> Chart:
    """The band is one standard deviation over the seeds, to either side."""
    axes, table = new_axes("round", height=2.9), []
    for name, colour, one in federations:
        rows = [
            (number, figures.mean[key], figures.std.get(key))
            for number, figures in enumerate(one.rounds)
            if key in figures.mean
        ]
        if not rows:
            continue
        xs, means, spreads = zip(*rows, strict=True)
        marker = "o" if len(xs) <= 12 else None
        axes.plot(xs, means, color=colour, lw=1.5, marker=marker, ms=2.5, label=name)
        if None not in spreads:
            middle, reach = np.array(means), np.array(spreads)
            axes.fill_between(xs, middle - reach, middle + reach, color=colour, alpha=0.18, lw=0)
        table += [(name, *row, len(one.paths)) for row in rows]
    return drawn(f"{title} by round", axes, ("setting", "round", "mean", "std", "seeds"), table)
