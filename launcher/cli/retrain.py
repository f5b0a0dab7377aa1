from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli import progress
from launcher.cli.console import err, out, print_json, warn
from launcher.cli.options import ConfigFile, Json, Overrides
from launcher.cluster import layout
from launcher.config.loading import Loaded, load_messengers
from launcher.config.series import RetrainConfig
from launcher.errors import InputError, RunError
from launcher.retrain import outcomes
from launcher.retrain.tick import Tick, tick
from launcher.series.folder import Series
from launcher.series.history import Event
from launcher.series.settings import for_series
from launcher.stages import cancelling, execute
from launcher.stages.settings import load_run
from launcher.stages.status import Status, status
from launcher.stages.train import train


def retrain(
    config: ConfigFile,
    overrides: Overrides = None,
    force: Annotated[
        bool, typer.Option("--force", help="Start a new run even if nothing has changed.")
    ] = False,
    accept: Annotated[
        bool, typer.Option("--accept", help="Go on with data or a model that is being held.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the run to its outcome.")] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", help="Print only promotions and trouble, for cron's mail.")
    ] = False,
    json: Json = False,
) -> None:
    try:
        loaded = load_run(config, overrides or ())
        series, settings = Series(loaded.config.output), loaded.config.retrain
        done, ended = _tick(loaded, force, accept, wait, quiet, json)
        if ended:
            outcomes.note_failure(series, ended)
        stuck: list[outcomes.Outcome] = []
        if done.action in ("held", "given up"):
            err.print(f"error: {done.text}", style="red")
            event: Event = "held" if done.action == "held" else "failed"
            stuck.append(outcomes.of_series(series, event, done.text))
        told = _announce(series, settings, quiet, json, *stuck)
    except typer.Exit:
        raise
    except Exception as error:
        _tell_of(error, config, overrides or [], quiet, json)
        raise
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
    raise typer.Exit(int(bool(stuck or (ended and ended.state != "completed"))))


def _tick(
    loaded: Loaded, force: bool, accept: bool, wait: bool, quiet: bool, json: bool
) -> tuple[Tick, Status | None]:
    """With the run's last status, if this command saw it to its end."""
    loaded, series = for_series(loaded), Series(loaded.config.output)
    with tick(loaded, force, accept) as done:
        for warning in done.lasting if quiet else done.warnings:
            warn(warning)
        if not quiet and done.action not in ("held", "given up"):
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


def _tell_of(error: Exception, config: Path, overrides: list[str], quiet: bool, json: bool) -> None:
    """Whatever has gone wrong, be it in the config or in the series' own records."""
    try:
        output, settings = load_messengers(config, overrides)
    except InputError:
        return
    series = Series(output or config.absolute())
    known = isinstance(error, InputError | RunError | OSError)
    text = f"retrain cannot go on: {error if known else repr(error)}"
    failure = outcomes.of_series(series, "failed", text)
    try:
        _announce(series, settings, quiet, json, failure)
    except (InputError, OSError):
        for warning in outcomes.tell(failure, settings):
            warn(warning)


def _announce(
    series: Series, settings: RetrainConfig, quiet: bool, json: bool, *more: outcomes.Outcome
) -> list[outcomes.Outcome]:
    news = outcomes.untold(series)
    for outcome in news:
        if outcome.event == "failed":
            err.print(f"error: {outcome.text}", style="red")
        elif not json and (outcome.event not in ("rejected", "rolled back") or not quiet):
            out.print(outcome.text)
    for warning in outcomes.deliver(series, settings, *more):
        warn(warning)
    return news
