import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from launcher.cli import history
from launcher.cli.console import err, out, print_json, warn
from launcher.cli.options import Json
from launcher.config.fields import format_duration
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from launcher.series.folder import Series
from launcher.stages import status as runs
from launcher.stages.stored_jobs import JobSurvey

_SHORTEST_NOTE = 30


def status(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a folder of them.")],
    json: Json = False,
) -> None:
    series = Series(path.absolute())
    if newest := next(series.newest_first(), None):
        now = runs.status(newest)
        if json:
            print_json(now.model_dump(mode="json") | history.as_json(series))
        else:
            if now.worse_than_start:
                out.print(f"{newest.path.name} is worse: {now.worse_than_start}", style="red")
            history.show(series)
            show(now, json)
        return
    listed = [] if RunFolder(path).exists() else list(_listed(path.absolute()))
    if not listed:
        show(runs.status(RunFolder.open(path)), json)
    elif json:
        print_json([one.model_dump(mode="json") for one in listed])
    else:
        rows = [("run", "state", "stage", "step", "loss", "note"), *map(_row, listed)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for *cells, note in rows:
            start = "  ".join(map(str.ljust, cells, widths))
            room = max(out.width - len(start) - 2, _SHORTEST_NOTE)
            note = note if len(note) <= room else note[: room - 3] + "..."
            out.print(f"{start}  {note}".rstrip())


def _listed(folder: Path) -> Iterator[runs.Status]:
    found = list(map(RunFolder, sorted(folder.glob("*/"))))
    survey = JobSurvey(found)
    for run in found:
        try:
            if run.exists():
                yield runs.status(run, survey=survey)
        except (InputError, OSError) as error:
            warn(f"{run.path.name} is left out: {error}")


def _row(one: runs.Status) -> tuple[str, ...]:
    loss = "" if one.loss is None else f"{one.loss:.4f}"
    note = (one.error or one.reason or one.worse_than_start or "").partition("\n")[0]
    # The cause has to fit on the line. The run's own status says on which rank it arose.
    note = re.sub(r"^rank \d+ on \S+: ", "", note)
    return Path(one.run).name, one.state, one.stage, _step(one), loss, note


def show(now: runs.Status, json: bool) -> None:
    if json:
        print_json(now.model_dump(mode="json"))
        return
    rows = [("run", now.run), ("state", now.state)]
    if now.worse_than_start:
        rows.append(("worse", now.worse_than_start))
    for stage in now.stages:
        job = f", job {stage.job}" if stage.job else ""
        rows.append(
            (stage.name, stage.state + job + (f" ({stage.reason})" if stage.reason else ""))
        )
    if now.step:
        figures = f"{_step(now)}, loss {now.loss:.4f}, {now.tokens_per_second:,.0f} tokens/s"
        left = f", {format_duration(now.seconds_left)} left" if now.seconds_left else ""
        rows.append(("step", figures + left))
    if now.mfu is not None:
        rows.append(("GPU use", f"{now.mfu:.1%} of the peak FLOPs (MFU)"))
    if now.memory:
        rows.append(("memory", f"peak {now.memory}"))
    if now.kernels_in_words:
        rows.append(("kernels", now.kernels_in_words))
    for one in now.rounds[:1] + now.rounds[1:][-10:]:
        rows.append((f"round {one.round}", _round(one, now.planned_rounds)))
    if now.eval_loss is not None and not now.rounds:
        rows.append(("eval loss", f"{now.eval_loss:.4f}"))
    if len(now.attempts) > 1:
        for attempt in now.attempts[-5:]:
            end = f": {attempt.fault}".partition("\n")[0] if attempt.fault else ""
            rows.append((f"attempt {attempt.number}", f"from step {attempt.from_step}{end}"))
    optional = {
        "adapter": now.adapter,
        "model": now.model,
        "merged": now.merged,
        "error": now.error,
        "next": now.advice,
        "log": now.log if now.error else None,
    }
    for name, text in [*rows, *((name, text) for name, text in optional.items() if text)]:
        out.print(f"{name:<11}{text}", style="red" if name in ("error", "worse") else None)
    for warning in now.warnings:
        warn(warning)


def conclude(now: runs.Status, json: bool) -> NoReturn:
    """Show the run, and exit with its result. A run that goes on elsewhere is no failure."""
    show(now, json)
    if now.error and (json or not out.is_terminal):
        err.print(f"error: {now.error}", style="red")
    raise typer.Exit(1 if now.state in ("failed", "stopped") else 0)


def _round(one: runs.RoundStatus, planned: int | None) -> str:
    parts = [f"of {planned}, {len(one.clients)} clients" if one.round else "before training"]
    if one.left_out:
        parts.append(f"{len(one.left_out)} left out")
    if one.eval_loss is not None:
        parts.append(f"eval loss {one.eval_loss:.4f}")
    if one.aggregation_error is not None:
        parts.append(f"aggregation error {one.aggregation_error:.2%}")
    return ", ".join(parts)


def _step(now: runs.Status) -> str:
    return f"{now.step}/{now.steps}" if now.steps else str(now.step)
