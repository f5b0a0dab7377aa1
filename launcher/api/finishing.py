"""`Run.finish`. It may have to submit the run, so it works in a child process."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from launcher.api import isolated, progress
from launcher.api.arguments import converted
from launcher.api.reporting import PlainReporter
from launcher.config.layers import Override
from launcher.runs.folder import RunFolder
from launcher.stages.status import Status


def call(run: RunFolder, overrides: Mapping[str, Any] | None, wait: bool, quiet: bool) -> Status:
    reporter = PlainReporter(quiet)
    with converted(run.submitted_file, overrides) as (_, layers):
        work = partial(_finish, run.path, layers)
        now, on_slurm = isolated.call(work, "finishing the run", reporter)
    return progress.wait(run, reporter) if now.active and (wait or not on_slurm) else now


def _finish(run: Path, overrides: Sequence[Override]) -> tuple[Status, bool]:
    from launcher.api.workflows import finish as workflow

    finished = workflow.finish(run, overrides, PlainReporter())
    return finished.status, finished.on_slurm
