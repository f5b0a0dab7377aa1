"""A comparison as rows of text, for the terminal and for the report."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.federated import OVER_CLIENTS
from launcher.config.fields import format_size
from launcher.experiments.comparison import ComparedRun, Leaderboard, SeedGroup
from launcher.experiments.federations import OverSeeds
from launcher.experiments.settings import SEED
from launcher.runs.metrics import in_words

_PATH = re.compile(r'(?:^|(?<="))/[^"]*')


@dataclass(frozen=True)
class TextTable:
    header: list[str]
    rows: list[list[str]]

    def without_empty_columns(self) -> "TextTable":
        used = [n for n in range(len(self.header)) if any(row[n] for row in self.rows)]
        return TextTable(
            [self.header[n] for n in used], [[row[n] for n in used] for row in self.rows]
        )


def of_runs(comparison: Leaderboard) -> TextTable:
    """A row for each of its runs, in their order."""
    runs, keys, metrics = comparison.runs, comparison.keys, _metrics(comparison)
    grouped = any((run.group or 1) > 1 for run in runs)
    columns = [_values([run.settings.get(key) for run in runs]) for key in keys]
    rows = [
        [
            str(run.group or "") * grouped,
            str(run.rank or "-"),
            name,
            *(own if run.settings else [""] * len(keys)),
            *(figure(run.metrics.get(metric), metric) for metric in metrics),
            _steps(run),
            hours(run.gpu_hours),
            run.outcome,
            run.note or "",
        ]
        for run, name, *own in zip(runs, names([run.path for run in runs]), *columns, strict=True)
    ]
    header = ["group", "#", "run", *_short(keys), *metrics, "steps", "GPU-h", "state", "note"]
    return TextTable(header, rows).without_empty_columns()


def of_seeds(comparison: Leaderboard) -> TextTable:
    """A row for each setting, with the mean and the standard deviation over its seeds."""
    seeds, metrics = comparison.seeds, _metrics(comparison)
    keys = [key for key in comparison.keys if key != SEED]
    grouped = any(one.group > 1 for one in seeds)
    columns = [_values([one.settings.get(key) for one in seeds]) for key in keys]
    rows = [
        [
            str(one.group) * grouped,
            *own,
            *(_spread(one, metric) for metric in metrics),
            f"{len(one.paths)}" + f" of {len(one.paths) + one.unfinished}" * bool(one.unfinished),
        ]
        for one, *own in zip(seeds, *columns, strict=True)
    ]
    header = ["group", *_short(keys), *(f"{metric} (mean ± std)" for metric in metrics), "seeds"]
    return TextTable(header, rows).without_empty_columns()


def labels(comparison: Leaderboard) -> list[str]:
    """A short name for each of its federations."""
    found = comparison.federations
    keys = [key for key in comparison.keys if len({_value(f.settings.get(key)) for f in found}) > 1]
    if not keys:
        return names([one.paths[0] for one in found])
    columns = [_values([one.settings.get(key) for one in found]) for key in keys]
    words = [
        "" if key.endswith("aggregation") else f"{k} "
        for key, k in zip(keys, _short(keys), strict=True)
    ]
    return [", ".join(map(str.__add__, words, own)) for own in zip(*columns, strict=True)]


def of_rounds(comparison: Leaderboard, most: int) -> TextTable:
    """The metric of each federation in up to `most` rounds, which are evenly spread."""
    found, metric = comparison.federations, comparison.metric
    scored = sorted({n for f in found for n, own in enumerate(f.rounds) if metric in own.mean})
    step = max(1, math.ceil((len(scored) - 1) / (most - 1)))
    rows = [
        [str(n), *(_spread(f.rounds[n], metric) if n < len(f.rounds) else "" for f in found)]
        for n in dict.fromkeys([*scored[::step], *scored[-1:]])
    ]
    sent = [sum(own.mean.get("bytes_sent", 0) for own in one.rounds) for one in found]
    rows += [["sent", *(format_size(round(one)) if one else "-" for one in sent)]] * bool(rows)
    return TextTable([f"{metric} by round", *labels(comparison)], rows)


def of_clients(comparison: Leaderboard) -> TextTable:
    """The metric of each federation on each client's own rows, and over all clients."""
    found, name = comparison.federations, _without_clients(comparison.metric)
    clients = dict.fromkeys(client for one in found for client in one.clients)
    rows = [
        [client, *(_spread(f.clients[client], name) if client in f.clients else "" for f in found)]
        for client in clients
    ]
    for prefix in OVER_CLIENTS if clients else ():
        key = f"eval_{prefix}{name.removeprefix('eval_')}"
        newest = (next((r for r in reversed(f.rounds) if key in r.mean), None) for f in found)
        rows.append([f"({prefix.split('_')[1]})", *(_spread(r, key) if r else "" for r in newest)])
    return TextTable([f"{name} by client", *labels(comparison)], rows)


def names(paths: Sequence[str]) -> list[str]:
    """Without the folders that all of them share."""
    shared = os.path.commonpath([Path(path).parent for path in paths]) if paths else ""
    return [str(Path(path).relative_to(shared)) for path in paths]


def figure(value: float | None, name: str = "") -> str:
    return "" if value is None else in_words(name, value)


def hours(value: float) -> str:
    return "0" if not value else "<0.01" if value < 0.005 else f"{value:,.2f}"


def total(runs: int, gpu_hours: float) -> str:
    return f"{runs:,} run{'s' * (runs != 1)}, {hours(gpu_hours)} GPU-hours."


def _metrics(comparison: Leaderboard) -> list[str]:
    """Of those over clients, only the one to rank by: they have a table of their own."""
    found = (name for run in comparison.runs for name in run.metrics)
    return list(dict.fromkeys([comparison.metric, *map(_without_clients, found)]))


def _without_clients(metric: str) -> str:
    return re.sub(f"^eval_({'|'.join(OVER_CLIENTS)})", "eval_", metric)


def _short(keys: list[str]) -> list[str]:
    """`learning_rate` for `train.learning_rate`, where the last word says enough."""
    words = [key.rpartition(".")[2] for key in keys]
    counts = Counter([*words, "name", "type", "steps", "train", "eval"])
    return [word if counts[word] == 1 else key for key, word in zip(keys, words, strict=True)]


def _values(column: list[Any]) -> list[str]:
    """Paths lose the folders that all of them share, also inside lists."""
    texts = list(map(_value, column))
    folders = [Path(path).parent for text in texts for path in _PATH.findall(text)]
    shared = f"{os.path.commonpath(folders)}/" if folders else ""
    return [_PATH.sub(lambda path: path[0].removeprefix(shared), text) for text in texts]


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, str):
        return value
    return "default" if value is None else json.dumps(value, ensure_ascii=False)


def _steps(run: ComparedRun) -> str:
    """With the step of the figures, where that is not the last."""
    if not run.state:
        return ""
    done = f"{run.step}/{run.steps}" if run.steps not in (None, run.step) else str(run.step)
    if run.result_step not in (None, run.step):
        return f"{done} (kept {run.result_step})"
    return done if run.eval_step in (None, run.step) else f"{done} (scored at {run.eval_step})"


def _spread(seeds: SeedGroup | OverSeeds, metric: str) -> str:
    parts = seeds.mean.get(metric), seeds.std.get(metric)
    return " ± ".join(figure(part, metric) for part in parts if part is not None)
