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
from launcher.evaluation.subjects import checkpoint_of, model_files, require_result
from launcher.runs.folder import RunFolder, checkpoint_at
from launcher.series.folder import Series


def evaluate(
    path: Path, overrides: Sequence[Override], against: Path | None, reporter: Reporter
) -> Evaluation:
    run, step = checkpoint_at(path) or (_trained_run(path), None)
    record = results.of_command(step)
    current = RunFolder.open(against.resolve()) if against else _current_beside(run)
    config = finished.config_of(run, overrides)
    for one in filter(None, (run, current)):
        finished.require_trust(one, config)
    needs.require_something_to_measure(config)
    if finished.needs_a_job(config):
        candidate = run.path if step is None else checkpoint_of(run, step)
        for one in filter(None, (run if step is None else None, current)):
            model_files(one)
        if config.data != run.config().data:  # This fetches it too, which the job could not.
            _check_rows(config)
        resources, memory = needs.resources(config), needs.memory(config, run.plan())
        paths = {one.path: "the run" for one in filter(None, (run, current))}
        prefix.verify(resources, paths | {run.plan().model.path: "the model"}, reporter.warn)
        arguments = ["evaluate", str(candidate), *finished.as_arguments(overrides)]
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
            evaluation, data = stage.evaluate(run, config, current, step=step)
        with contextlib.suppress(PermissionError):  # someone else's run
            results.write(run, record, evaluation, data)
    if evaluation.trained_on:
        reporter.warn(
            f"{evaluation.trained_on:,} of the {evaluation.rows:,} held-out rows are in the "
            "training data too, so the scores look better than they are."
        )
    return evaluation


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
