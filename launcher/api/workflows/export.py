"""Exporting a run's result, here or in a Slurm job."""

import contextlib
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from launcher import events, install
from launcher.api.options import validated
from launcher.api.reporting import Reporter
from launcher.api.results import ExportResult
from launcher.api.workflows import finished
from launcher.checks import disk
from launcher.cluster import environment, jobs, prefix
from launcher.config import side_jobs
from launcher.config.export import ExportConfig
from launcher.config.layers import Override
from launcher.config.schema import Config
from launcher.errors import InputError, RunError
from launcher.exporting import needs, report, stage
from launcher.exporting.output import ExportJob
from launcher.exporting.report import ExportReport
from launcher.inference.trained import Trained


def export(
    path: Path,
    options: dict[str, Any],
    output: Path | None,
    replace: bool,
    overrides: Sequence[Override],
    reporter: Reporter,
) -> ExportResult:
    """`options` are keys of a config's `export:` section."""
    run = finished.result_in_use(path)
    config = finished.config_of(run, overrides)
    finished.require_trust(run, config)
    finished.require_prompts_as_trained(run, config)
    needs.require_language_model(config)
    model = Trained.of(run, config).plan.model.path
    job = ExportJob(run, config, _settings(options), output and output.expanduser(), replace)
    if done := job.done():
        return _result(job, done, skipped=True)
    job.removable()
    needs.require_servable(run, job.settings)
    disk.require_writable(job.output, "--output")
    disk.require_room(job.output, needs.disk([job.settings], run.plan()), "--output")
    if finished.needs_a_job(config):
        return _result(job, _in_a_job(job, model, overrides, reporter))
    install.require("Exporting on this machine")
    needs.check(config, [job.settings], None, queued=False)
    environment.settle_in(1)

    def warn(event: events.Event) -> None:
        if isinstance(event, events.Warned):
            reporter.warn(event.message)

    # Slurm ends jobs this way, and Python would leave the unfinished files behind.
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: The export was stopped."))
    try:
        with contextlib.redirect_stdout(sys.stderr), events.listening(warn, alone=True):
            [(_, done, skipped)] = stage.export([job])
    finally:
        signal.signal(signal.SIGTERM, usual)
    return _result(job, done, skipped)


def _settings(options: dict[str, Any]) -> ExportConfig:
    """Not the run's own `llama_cpp`: whoever made that folder would decide what runs here."""
    folder = options.get("llama_cpp")
    located = {"llama_cpp": Path(folder).expanduser().absolute()} if folder else {}
    settings = validated(ExportConfig, options | located)
    if problems := [f"--{key}: {problem}" for key, problem in settings.conflicts()]:
        raise InputError(*problems)
    return settings


def _in_a_job(
    job: ExportJob, model: Path, overrides: Sequence[Override], reporter: Reporter
) -> ExportReport:
    run, resources = job.run, side_jobs.of_small_job(job.config)
    paths = {run.path: "the run", model: "the model", job.output: "the output"}
    work = partial(_check, job.config, job.settings, model)
    for warning in prefix.call(resources, work, "trying the converter", paths, reporter.warn):
        reporter.warn(warning)
    options = job.settings.model_dump(mode="json", exclude={"adapter", "check"}, exclude_none=True)
    options |= {"output": job.output} if job.elsewhere else {}
    switches = {"adapter": job.settings.adapter, "no-check": not job.settings.check}
    arguments = ["export", str(run.path), *finished.as_arguments(overrides)]
    arguments += [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    arguments += [f"--{name}" for name, on in (switches | {"replace": job.replace}).items() if on]
    reporter.say("Waiting for a job to do this. Give slurm=null to export on this machine.")
    memory, logs = needs.memory(run.plan()), run.logs / "asked"
    jobs.queue_command(arguments, resources, memory=memory, logs=logs, wait=True, cpus=needs.CPUS)
    is_written = run.holds(job.output) and report.survey(job.output).about == job.about
    if not (is_written and (done := report.read(job.output))):
        raise RunError(f"The job ended without writing {job.output}. See {logs}.")
    return done


def _check(config: Config, settings: ExportConfig, model: Path) -> list[str]:
    return needs.check(config, [settings], model, queued=True)


def _result(job: ExportJob, done: ExportReport, skipped: bool = False) -> ExportResult:
    summary = stage.summary(job, done, skipped)
    return ExportResult(job.output, summary, skipped, done.model_dump(mode="json"))
