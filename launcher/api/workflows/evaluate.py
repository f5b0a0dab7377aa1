"""Scoring a finished run, here or in a Slurm job."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher import install
from launcher.api.reporting import Reporter
from launcher.api.workflows import finished
from launcher.cluster import jobs, prefix
from launcher.config.layers import Override
from launcher.config.schema import Config
from launcher.data import rows, sources
from launcher.errors import RunError
from launcher.evaluation import needs, results, stage
from launcher.evaluation.results import Evaluation
from launcher.evaluation.subjects import model_files, part_at, require_result
from launcher.runs.folder import RunFolder
from launcher.series.folder import Series


def evaluate(
    path: Path, overrides: Sequence[Override], against: Path | None, reporter: Reporter
) -> Evaluation:
    run, part = part_at(path) or (_trained_run(path), None)
    current = RunFolder.open(against.resolve()) if against else _current_beside(run)
    config = finished.config_of(run, overrides)
    other_rows = _other_rows(run.config(), config)
    record = results.of_command(run, part, bool(other_rows))
    for one in filter(None, (run, current)):
        finished.require_trust(one, config)
    needs.require_something_to_measure(config)
    if finished.needs_a_job(config):
        for one in filter(None, (None if part else run, current)):
            model_files(one)
        if config.data != run.config().data:  # This fetches it too, which the job could not.
            _check_rows(config)
        resources, memory = needs.resources(config), needs.memory(config, run.plan())
        paths = {one.path: "the run" for one in filter(None, (run, current))}
        prefix.verify(resources, paths | {run.plan().model.path: "the model"}, reporter.warn)
        arguments = ["evaluate", str(part or run.path), *finished.as_arguments(overrides)]
        arguments += ["--against", str(current.path)] if current else []
        reporter.say("Waiting for a job to do this. Give slurm=null to evaluate on this machine.")
        earlier = run.read(record, Evaluation)
        jobs.queue_command(arguments, resources, memory=memory, logs=run.logs / "asked", wait=True)
        evaluation = run.read(record, Evaluation)
        if not evaluation or (earlier and evaluation.time == earlier.time):
            raise RunError(f"The job ended without an evaluation. See {run.logs / 'asked'}.")
    else:
        install.require("Evaluating on this machine")
        with contextlib.redirect_stdout(sys.stderr):
            evaluation, data = stage.evaluate(run, config, current, part=part)
        evaluation.other_rows = other_rows
        with contextlib.suppress(PermissionError):  # someone else's run
            results.write(run, record, evaluation, data)
    if evaluation.trained_on:
        reporter.warn(
            f"{evaluation.trained_on:,} of the {evaluation.rows:,} held-out rows are in the "
            "training data too, so the scores look better than they are."
        )
    return evaluation


def _other_rows(own: Config, asked: Config) -> str | None:
    before, now = (one.data.model_dump(mode="json", exclude={"cache"}) for one in (own, asked))
    changed = (key for key in now if now[key] != before[key] and now[key] is not None)
    return ", ".join(f"data.{key}={now[key]}" for key in changed) or None


@prefix.through
def _check_rows(config: Config) -> None:
    rows.check_rows(config, sources.locate(config))


def _trained_run(path: Path) -> RunFolder:
    runs = Series(path.resolve()).newest_first()
    trained = (run for run in runs if run.record("train").state == "completed")
    run = next(trained, None) or RunFolder.open(path.resolve())
    require_result(run)
    return run


def _current_beside(run: RunFolder) -> RunFolder | None:
    """For the current model itself, the one that it replaced."""
    if not (series := Series.of(run)):
        return None
    name = series.current()
    name = series.history()[run.path.name].against if name == run.path.name else name
    return series.run(name) if name and series.run(name).exists() else None
