"""What `submit` does about a run's damaged files. It deletes none, as each may be an edit."""

import os
from contextlib import suppress

from launcher import atomic
from launcher.errors import InputError
from launcher.privacy import Readers
from launcher.runs import delivery, length, metrics, result, stored
from launcher.runs.folder import RunFolder, Settings, Setup
from launcher.runs.records import StageRecord


def result_to_replace(run: RunFolder) -> str | None:
    """Why the run's result has to be published again. Raises where that cannot be done."""
    folder, record = run.result, run.read("train", StageRecord)
    if length.is_extending(run):
        return None
    if not os.path.lexists(folder):
        if not (record and record.state == "completed"):
            return None
        problem = f"{folder} is gone"
    elif record and not _may_have_published(run, record):
        raise InputError(
            f"{folder} is in the way: this run has not finished training, so that is not its "
            "result. Move it away."
        )
    elif not folder.is_dir():
        problem = f"{folder} is not a folder"
    elif damage := result.damage(run):
        problem = damage
    else:
        return None
    if not run.saved_step():
        raise InputError(
            f"{problem}, and no checkpoint is left to write it from. Restore it, or train anew "
            "with --restart (in a series, `retrain --force`), which deletes nothing."
        )
    if folder.is_symlink() or folder.is_file():
        raise InputError(f"{problem}. Move {folder} away, and it is written anew.")
    if folder.exists() and (foreign := result.survey(run).foreign):
        raise InputError(
            f"{problem}. The folder is not replaced, as it also holds {', '.join(foreign[:5])}. "
            f"Move {folder} away, and it is written anew from the checkpoint."
        )
    return problem


def _may_have_published(run: RunFolder, record: StageRecord) -> bool:
    """The job may have been killed between publishing its result and saying so."""
    if record.state == "completed":
        return True
    setup, ended_early = run.read("setup", Setup), record.attempts and record.attempts[-1].fault
    at_the_end = run.read(delivery.RECORD, delivery.Delivery) or (
        setup and run.saved_step() >= setup.steps
    )
    return bool(at_the_end and not ended_early)


def mend(run: RunFolder) -> None:
    """Afterwards the records are intact, and the result is there only if it is whole."""
    for path in stored.damaged(run.state):
        spare = stored.intact_copy(path)
        if os.path.lexists(path):
            run.set_aside(path)
        if spare:
            atomic.write_bytes(path, spare.read_bytes(), Readers.of([spare], path))
    for path in run.state.glob("*.json"):
        stored.keep_twice(path)
    if not run.read("config", Settings):
        with suppress(InputError):
            run.write("config", run.settings())
            atomic.write_text(run.config_file, run.settings().text)
    elif run.config_is_edited():
        if os.path.lexists(run.config_file):
            run.set_aside(run.config_file)
        atomic.write_text(run.config_file, run.settings().text)
    if not length.is_trained(run):
        return
    if result_to_replace(run):
        run.set_aside(run.result)
    elif (record := run.record("train")).state != "completed":
        record.state, record.fault = "completed", None
        run.write("train", record)


def forget_metrics(run: RunFolder) -> None:
    """Those of attempts that saved nothing. The settings may have changed since."""
    for name in ("setup", delivery.RECORD):
        stored.remove(run.record_file(name))
    if run.metrics.exists():
        if len(metrics.read(run.metrics)) == len(run.metrics.read_bytes().splitlines()):
            run.metrics.unlink()
        else:
            run.set_aside(run.metrics)
