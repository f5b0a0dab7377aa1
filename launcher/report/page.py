"""Gathering what a run's folder knows into the page."""

import time
from collections import Counter
from typing import Any

from launcher.config.fields import format_duration
from launcher.data import mined
from launcher.evaluation import results
from launcher.events import Step
from launcher.merging.report import read_complete
from launcher.report import charts, rounds
from launcher.report.templates import template
from launcher.runs import exhibits, metrics, queries
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import Line
from launcher.series import usage
from launcher.series.folder import Series
from launcher.series.history import RunEntry
from launcher.stages.status import status
from launcher.version import __version__

_FROM_ZERO = "learning_rate", "speed", "mfu"
_MOST_LABELS = 30
_NO_COLUMN = "step", "by_client"


def render(run: RunFolder) -> tuple[str, list[charts.Chart]]:
    """The page, and its charts."""
    now, series, lines = status(run), Series.of(run), metrics.read(run.metrics)
    entries = series.history().runs if series else []
    config = run.config()
    trained = sum(usage.seconds(run, attempt) for attempt in now.attempts)
    hours = {
        entry.name: usage.gpu_hours(series.run(entry.name)) or entry.gpu_hours or 0
        for entry in entries
        if series
    }
    ends = [line for line in lines if "round" in line and "clients" in line]
    kept = None if now.result_step == now.step else now.result_step
    curves = _curves(lines, [attempt.from_step for attempt in now.attempts[1:]], kept)
    history, changes = _history(entries), queries.read(run)
    shown = exhibits.read(run) or exhibits.Exhibits()
    page = template("page.html").render(
        name=f"{series.path.name} / {run.path.name}" if series else run.path.name,
        now=now,
        config=config,
        plan=run.plan(),
        config_text=run.settings().text,
        training_time=format_duration(trained),
        tokens=sum(line.get("tokens", 0) for line in lines if "loss" in line),
        speed=metrics.summary([line for line in reversed(lines) if "loss" in line]),
        gpu_hours=usage.gpu_hours(run),
        charts=curves,
        kept=kept,
        rounds=ends,
        round_keys=[
            k for k in dict.fromkeys(k for line in ends for k in line) if k not in _NO_COLUMN
        ],
        clients_before=ends[0].get("by_client", {}) if ends else {},
        evaluation=results.newest(run),
        on_other_rows=results.read(run, results.OF_OTHER_ROWS),
        query_metric=changes.metric if changes else None,
        queries=changes.by_step.get(now.eval_step or 0, []) if changes else [],
        mining=run.read(mined.RECORD, mined.Mining) if config.task.mining else None,
        confusion=_confusion(shown.by_step.get(now.eval_step or 0), run),
        answers={n: one.answers for n, one in shown.spread(6, now.step).items() if one.answers},
        merge=read_complete(run.merged),
        entry=next((entry for entry in entries if entry.name == run.path.name), None),
        entries=entries,
        current=series and series.current(),
        hours=hours,
        history=history,
        version=__version__,
        written=time.time(),
    )
    return page, [*curves, *filter(None, [history])]


def _is_the_tasks(key: str) -> bool:
    return key not in (*Step.NAMES, "step", "speed", "round", "client", "local_step")


def _confusion(exhibit: exhibits.Exhibit | None, run: RunFolder) -> dict[str, Any] | None:
    """Of many labels, the most frequent."""
    if not (exhibit and (counts := exhibit.confusion) and (head := run.plan().model.head)):
        return None
    given = Counter[str]()
    for own in counts.values():
        given.update(own)
    if is_square := head.problem == "single_label":
        given.update({label: sum(own.values()) for label, own in counts.items()})
    frequent = given if is_square else Counter({k: sum(own.values()) for k, own in counts.items()})
    kept = dict(frequent.most_common(_MOST_LABELS))
    labels = [label for label in dict.fromkeys([*head.labels, *counts]) if label in kept]
    return {
        "is_square": is_square,
        "columns": labels if is_square else list(given),
        "rows": {label: counts.get(label, {}) for label in labels},
        "left_out": len(frequent) - len(labels),
    }


def _curves(lines: list[Line], breaks: list[int], kept: int | None) -> list[charts.Chart]:
    steps = [
        {**line, "speed": line["tokens"] / line["seconds"]} if line.get("seconds") else line
        for line in lines
        if "loss" in line
    ]
    names = dict.fromkeys(
        key for line in lines for key in metrics.held_out(line) if rounds.is_curve(key)
    )
    federated = any("round" in line for line in lines)
    own = dict.fromkeys(key for line in steps for key in line if _is_the_tasks(key))
    wanted = [
        *((f"Training {key}", steps, key) for key in own),
        ("Training loss", steps, "loss"),
        *((rounds.title_of(name), lines, name) for name in names),
        ("Learning rate", steps, "learning_rate"),
        ("Tokens per second", steps, "speed"),
        ("Share of the GPUs' peak FLOPs (MFU)", steps, "mfu"),
    ]
    found = []
    for title, source, key in wanted:
        points: charts.Points
        points = [(line["step"], line[key]) for line in source if charts.finite(line.get(key))]
        # By step, these would string the clients into one line.
        if by_round := federated and (key == "loss" or key in names):
            points = rounds.by_round(source, key)
        if points:
            unit, marks = ("round", []) if by_round else ("step", breaks)
            found.append(charts.curve(title, points, unit, marks, key in _FROM_ZERO, kept))
    return found


def _history(entries: list[RunEntry]) -> charts.Chart | None:
    gated = [(entry, entry.verdict) for entry in entries if entry.verdict]
    if not gated:
        return None
    metric = gated[-1][1].metric
    runs = [
        (entry.number, str(entry.outcome), verdict.candidate, verdict.incumbent)
        for entry, verdict in gated
        if verdict.metric == metric
    ]
    return charts.history(f"The gate's {metric}, on each run's own held-out rows", runs)
