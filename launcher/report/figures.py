"""A report's charts as files for a paper: a PDF of each, and a CSV of its points."""

import csv
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import matplotlib

from launcher import manifest
from launcher.errors import InputError
from launcher.report.charts import STYLE, Chart
from launcher.swapping import Place

KIND = "figures"
_MOST_IN_A_LEGEND = 12


def replaced_files(folder: Path) -> list[str]:
    """Those of earlier figures. Refuses a folder that holds anything else."""
    found = manifest.survey_as(KIND, folder)
    if folder.is_file() or found.foreign or found.changed or Path.cwd().is_relative_to(folder):
        raise InputError(
            f"--figures: {folder} is in use for more than a report's figures. Name a new folder."
        )
    return list(found.sizes)


def save(charts: Iterable[Chart], folder: Path) -> None:
    place = Place(folder, "report", partial(manifest.survey_as, KIND), lambda _: False)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with place.claimed(), place.partial() as staged:
        for number, chart in enumerate(charts, 1):
            name = "-".join(re.findall(r"[a-z0-9]+", chart.title.lower().replace("'", "")))[:100]
            name += f"-{number}" * (staged / f"{name}.csv").exists()
            with (staged / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(map(_inert, row) for row in [chart.header, *chart.rows])
            _print(chart, staged / f"{name}.pdf")
        place.seal(staged, KIND, {})
        place.swap(staged, replaced_files(folder))


def _inert(cell: object) -> object:
    """A spreadsheet would run a run's or a metric's name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]", cell) else cell


@matplotlib.rc_context(STYLE | {"pdf.fonttype": 42})  # Publishers refuse Type 3 fonts.
def _print(chart: Chart, target: Path) -> None:
    """With the title and the legend that the page has around it."""
    [axes] = chart.figure.axes
    axes.set_title(chart.title, size=9, loc="left", pad=18 if axes.texts else None)
    named = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    if named and not axes.get_legend():
        labels = list(named)[:_MOST_IN_A_LEGEND]
        handles = [named[one] for one in labels]
        axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    chart.figure.set_layout_engine("none")
    undated = {"CreationDate": None}
    chart.figure.savefig(target, format="pdf", bbox_inches="tight", metadata=undated)
