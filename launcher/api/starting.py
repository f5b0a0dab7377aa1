"""`launcher.init`."""

import os
from functools import partial
from pathlib import Path

from launcher.api import isolated
from launcher.api.arguments import PathLike
from launcher.api.reporting import PlainReporter
from launcher.errors import as_run_errors


@as_run_errors()
def init(
    data: PathLike | None = None,
    model: PathLike | None = None,
    *,
    task: str | None = None,
    from_file: PathLike | None = None,
    gpus: int | None = None,
    output: PathLike = "run.yaml",
    quiet: bool = False,
) -> Path:
    """Write a first config for this data and model, or from axolotl's or LLaMA-Factory's.

    Returns its path, and warns of each line that is marked TODO and each key that is lost.
    Raises InputError if `output` exists.
    """
    rows, name = (os.fspath(one) if one else None for one in (data, model))
    source = Path(from_file).expanduser() if from_file else None
    work = partial(_init, rows, name, source, gpus, Path(output), task)
    return isolated.call(work, "writing the config", PlainReporter(quiet))


def _init(
    data: str | None,
    model: str | None,
    source: Path | None,
    gpus: int | None,
    output: Path,
    task: str | None,
) -> Path:
    from launcher.api.workflows import init as workflow

    written, reporter = workflow.init(data, model, source, gpus, output, task), PlainReporter()
    for note in written.draft.notes:
        reporter.say(note)
    lost = [f"{one.key} is lost: {one.note}" for one in written.draft.fates if one.fate == "lost"]
    for warning in [*lost, *written.todo]:
        reporter.warn(warning)
    return written.path
