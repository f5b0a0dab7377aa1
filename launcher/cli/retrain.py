from contextlib import nullcontext
from functools import partial
from typing import Annotated

import typer

from launcher.cli import progress
from launcher.cli.console import err, out, print_json, warn
from launcher.cli.options import ConfigFile, Json, Overrides
from launcher.cluster import layout
from launcher.config.loading import Loaded, load
from launcher.config.series import Retrain
from launcher.errors import InputError, RunError
from launcher.runs.status import Status, status
from launcher.series import outcomes
from launcher.series.folder import Series
from launcher.series.settings import for_series
from launcher.series.tick import Tick, tick
from launcher.stages import cancelling, execute
from launcher.stages.train import train


def retrain(
    config: ConfigFile,
    overrides: Overrides = None,
    force: Annotated[
        bool, typer.Option("--force", help="Start a new run even if nothing has changed.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the run to its outcome.")] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", help="Print only failures and promotions, for cron's mail.")
    ] = False,
    json: Json = False,
) -> None:
    loaded = load(config, overrides or ())
    series, settings = Series(loaded.config.output), loaded.config.retrain
    try:
        done, ended = _tick(loaded, force, wait, quiet, json)
    except (InputError, RunError, OSError) as error:
        _announce(series, settings, quiet, json, outcomes.refusal(series, str(error)))
        raise
    if ended:
        outcomes.note_failure(series, ended)
    told = _announce(series, settings, quiet, json)
    if done.action == "given up":
        err.print(f"error: {done.text}", style="red")
    if json:
        entry = series.history()[done.run] if done.run else None
        print_json(
            {
                "action": done.action,
                "text": done.text,
                "run": str(series.run(done.run).path) if done.run else None,
                "outcome": entry and entry.outcome,
                "current": series.current(),
                "news": [outcome.model_dump(mode="json") for outcome in told],
            }
        )
    raise typer.Exit(int(done.action == "given up" or bool(ended and ended.state != "completed")))


def _tick(
    loaded: Loaded, force: bool, wait: bool, quiet: bool, json: bool
) -> tuple[Tick, Status | None]:
    """With the run's last status, if this command saw it to its end."""
    loaded, series = for_series(loaded), Series(loaded.config.output)
    with tick(loaded, force) as done:
        if not quiet:
            for warning in done.warnings:
                warn(warning)
            if done.action != "given up":
                (err if json else out).print(done.text)
        run, own = series.run(done.run or ""), done.action in ("started", "continued")
        if here := own and not loaded.config.slurm:
            training = partial(train, run, layout.planned(loaded.config), None)
            with nullcontext() if quiet else progress.watching(run):
                execute.foreground(run, training, None)
    if here:
        return done, status(run)
    # Cron's ticks would pile up behind a long run.
    if not (wait and (own or (done.action == "under way" and done.run and not quiet))):
        return done, None
    try:
        err.quiet = quiet
        now = progress.follow(run)
    except KeyboardInterrupt:
        raise typer.Exit(1) from None
    finally:
        err.quiet = False
    cancelling.withdraw_waiting_jobs(run)
    return done, now


def _announce(
    series: Series, settings: Retrain, quiet: bool, json: bool, *more: outcomes.Outcome
) -> list[outcomes.Outcome]:
    news = outcomes.untold(series)
    for outcome in news:
        if outcome.event == "failed":
            err.print(f"error: {outcome.text}", style="red")
        elif not json and (outcome.event == "promoted" or not quiet):
            out.print(outcome.text)
    for warning in outcomes.deliver(series, settings, *more):
        warn(warning)
    return news
