"""Gathering what a run's folder knows into the page."""

import time

from launcher.config.fields import format_duration
from launcher.evaluation.results import newest
from launcher.merging.report import read_complete
from launcher.report import charts
from launcher.report.templates import template
from launcher.runs import metrics
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import Line
from launcher.series import usage
from launcher.series.folder import Series
from launcher.series.history import RunEntry
from launcher.stages.status import status
from launcher.version import __version__


def render(run: RunFolder) -> str:
    now, series, lines = status(run), Series.of(run), metrics.read(run.metrics)
    entries = series.history().runs if series else []
    config = run.config()
    trained = sum(usage.seconds(run, attempt) for attempt in now.attempts)
    hours = {
        entry.name: usage.gpu_hours(series.run(entry.name)) or entry.gpu_hours or 0
        for entry in entries
        if series
    }
    rounds = [line for line in lines if "round" in line and "eval_loss" in line]
    kept = None if now.result_step == now.step else now.result_step
    return template("page.html").render(
        name=f"{series.path.name} / {run.path.name}" if series else run.path.name,
        now=now,
        config=config,
        plan=run.plan(),
        config_text=run.settings().text,
        training_time=format_duration(trained),
        tokens=sum(line.get("tokens", 0) for line in lines if "loss" in line),
        speed=metrics.summary([line for line in reversed(lines) if "loss" in line]),
        gpu_hours=usage.gpu_hours(run),
        charts=_curves(lines, [attempt.from_step for attempt in now.attempts[1:]], kept),
        kept=kept,
        rounds=rounds,
        round_keys=list(dict.fromkeys(key for line in rounds for key in line if key != "step")),
        evaluation=newest(run),
        merge=read_complete(run.merged),
        entry=next((entry for entry in entries if entry.name == run.path.name), None),
        entries=entries,
        current=series and series.current(),
        hours=hours,
        history=_history(entries),
        version=__version__,
        written=time.time(),
    )


def _curves(lines: list[Line], breaks: list[int], kept: int | None) -> list[charts.Chart]:
    steps = [
        {**line, "speed": line["tokens"] / line["seconds"]} if line.get("seconds") else line
        for line in lines
        if "loss" in line
    ]
    evaluations = [line for line in lines if "eval_loss" in line]
    unit = "round" if evaluations and all("round" in line for line in evaluations) else "step"
    names = dict.fromkeys(key for line in evaluations for key in line if key.startswith("eval_"))
    wanted = [
        ("Training loss", steps, "step", "loss"),
        *((f"Held-out {name[5:]}", evaluations, unit, name) for name in names),
        ("Learning rate", steps, "step", "learning_rate"),
        ("Tokens per second", steps, "step", "speed"),
        ("Share of the GPUs' peak FLOPs (MFU)", steps, "step", "mfu"),
    ]
    from_zero = "learning_rate", "speed", "mfu"
    return [
        charts.curve(title, points, x, breaks * (x == "step"), y in from_zero, kept)
        for title, source, x, y in wanted
        if (
            points := [
                (line[x], line[y]) for line in source if x in line and charts.finite(line.get(y))
            ]
        )
    ]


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
