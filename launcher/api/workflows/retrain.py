"""One check of a series: retrain if something has changed, and announce what came of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from launcher.api import progress
from launcher.api.reporting import Reporter
from launcher.cluster import topology
from launcher.config.loading import Loaded, load_messengers
from launcher.config.series import RetrainConfig
from launcher.errors import InputError, RunError
from launcher.retrain import outcomes
from launcher.retrain.decision import RetrainDecision, deciding
from launcher.retrain.outcomes import Outcome
from launcher.series.folder import Series
from launcher.series.history import Event
from launcher.series.settings import for_series
from launcher.stages import cancelling, execute
from launcher.stages.settings import load_run
from launcher.stages.status import Status, status
from launcher.stages.train import train

STUCK: dict[str, Event] = {"held": "held", "given up": "failed"}
"""The actions after which a series waits for a person, and the event that says so."""


class RetrainReporter(Reporter, Protocol):
    def show_decision(self, done: RetrainDecision) -> None: ...

    def show_outcome(self, outcome: Outcome) -> None: ...


class WaitInterrupted(KeyboardInterrupt):
    """Ctrl-C ended the wait, and the run goes on."""


@dataclass(frozen=True)
class RetrainResult:
    series: Series
    decision: RetrainDecision
    news: list[Outcome]
    """What has become of the series' runs since that was last announced."""
    failed: bool


def retrain(
    config: Path,
    overrides: Sequence[str],
    reporter: RetrainReporter,
    *,
    force: bool,
    accept: bool,
    wait: bool,
    by_cron: bool,
) -> RetrainResult:
    try:
        loaded = load_run(config, overrides)
        series, settings = Series(loaded.config.output), loaded.config.retrain
        done, ended = _decide(loaded, reporter, force, accept, wait, by_cron)
        if ended:
            outcomes.note_failure(series, ended)
        event = STUCK.get(done.action)
        stuck = [outcomes.of_series(series, event, done.text)] if event else []
        news = _announce(series, settings, reporter, *stuck)
    except Exception as error:
        _announce_error(error, config, overrides, reporter)
        raise
    return RetrainResult(series, done, news, bool(stuck or (ended and ended.state != "completed")))


def _decide(
    loaded: Loaded, reporter: RetrainReporter, force: bool, accept: bool, wait: bool, by_cron: bool
) -> tuple[RetrainDecision, Status | None]:
    """With the run's last status, if this process saw it to its end."""
    loaded, series = for_series(loaded), Series(loaded.config.output)
    with deciding(loaded, force, accept) as done:
        reporter.show_decision(done)
        run, own = series.run(done.run or ""), done.action in ("started", "continued")
        if here := own and not loaded.config.slurm:
            training = partial(train, run, topology.planned(loaded.config), None)
            with progress.watching(run, reporter):
                execute.foreground(run, training, None)
    if here:
        return done, status(run)
    # Cron's calls would pile up behind a long run.
    if not (wait and (own or (done.action == "under way" and done.run and not by_cron))):
        return done, None
    try:
        now = progress.follow(run, reporter)
    except KeyboardInterrupt:
        raise WaitInterrupted from None
    cancelling.withdraw_waiting_jobs(run)
    return done, now


def _announce_error(
    error: Exception, config: Path, overrides: Sequence[str], reporter: RetrainReporter
) -> None:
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
        _announce(series, settings, reporter, failure)
    except (InputError, OSError):
        for warning in outcomes.notify(failure, settings):
            reporter.warn(warning)


def _announce(
    series: Series, settings: RetrainConfig, reporter: RetrainReporter, *more: Outcome
) -> list[Outcome]:
    news = outcomes.untold(series)
    for outcome in news:
        reporter.show_outcome(outcome)
    for warning in outcomes.deliver(series, settings, *more):
        reporter.warn(warning)
    return news
