from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated, NoReturn

import typer

from launcher.cli import history, listing
from launcher.cli.console import err, out, print_json, printable, warn, warnings_to_stderr
from launcher.cli.options import Json
from launcher.config.fields import format_duration, format_size
from launcher.experiments import finding, table
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import in_words
from launcher.runs.rounds import Figures
from launcher.runs.sweep import SweepFolder
from launcher.series.folder import Series
from launcher.stages import status as runs


def status(
    path: Annotated[
        Path | None,
        typer.Argument(metavar="[PATH]", help="A run, a sweep, a series, or a folder of them."),
    ] = None,
    json: Json = False,
) -> None:
    folder = (path or Path()).expanduser().absolute()
    series = Series(folder)
    if newest := next(series.newest_first(), None):
        now = runs.status(newest)
        if json:
            print_json(now.model_dump(mode="json") | history.as_json(series))
        else:
            if now.worse_than_start:
                out.print(f"{newest.path.name} is worse: {now.worse_than_start}", style="red")
            history.show(series)
            show(now, json)
    elif SweepFolder(folder).exists():
        listing.show_sweep(SweepFolder(folder), json)
    elif RunFolder(folder).exists():
        show(runs.status(RunFolder(folder)), json)
    else:
        with warnings_to_stderr():
            found = finding.require_runs([path]) if path else finding.runs_below(folder)
        listing.show(found, folder, json)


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
        figures = f"{listing.step(now)}, loss {now.loss:.4f}, {now.tokens_per_second:,.0f} tokens/s"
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
    if now.clients:
        rows.append(("clients", _clients(now.clients)))
    if now.result_step is not None and not now.rounds:
        kept = ", which keep_best chose" * (now.result_step < now.step)
        rows.append(("result", f"step {now.result_step}{kept}"))
    if now.eval_loss is not None and not now.rounds:
        others = {name[5:]: v for name, v in now.eval_metrics.items() if name != "eval_loss"}
        more = "".join(f", {name} {in_words(name, value)}" for name, value in others.items())
        rows.append(("eval loss", f"{now.eval_loss:.4f} at step {now.eval_step}{more}"))
    if now.gpu_hours:
        rows.append(("GPU-hours", table.hours(now.gpu_hours)))
    if len(now.attempts) > 1:
        for attempt in now.attempts[-5:]:
            end = f": {attempt.fault}".partition("\n")[0] if attempt.fault else ""
            rows.append((f"attempt {attempt.number}", f"from step {attempt.from_step}{end}"))
    optional = [
        ("adapter", now.adapter),
        ("model", now.model),
        ("merged", now.merged),
        *(("exported", f"{one.path}: {one.headline()}") for one in now.exports),
        ("error", now.error),
        ("next", now.advice),
        ("log", now.log if now.error else None),
    ]
    for name, text in [*rows, *((name, text) for name, text in optional if text)]:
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
    if (worst := one.eval_metrics.get("eval_client_worst_loss")) is not None:
        parts.append(f"worst client {worst:.4f}")
    if one.bytes_sent:
        parts.append(f"{format_size(one.bytes_sent)} sent")
    if one.aggregation_error is not None:
        parts.append(f"aggregation error {one.aggregation_error:.2%}")
    return ", ".join(parts)


def _clients(clients: dict[str, Figures]) -> str:
    losses = {name: figures["eval_loss"] for name, figures in clients.items()}
    best, worst = (pick(losses, key=losses.__getitem__) for pick in (min, max))
    return printable(
        f"own eval loss {fmean(losses.values()):.4f} ± {pstdev(losses.values()):.4f}, from "
        f"{losses[best]:.4f} ({best}) to {losses[worst]:.4f} ({worst})"
    )
