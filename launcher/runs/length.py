"""What has changed a run's length since it began: `finish`, and `submit --extend`."""

from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from launcher.runs import stored
from launcher.runs.folder import RunFolder


class FinishRequest(BaseModel):
    """It stays until the run is extended, so it outlives a preemption."""

    format: Literal[1] = 1
    step: int
    """How far the run was. An attempt that resumes before that trains the lost steps again."""


class Extension(BaseModel):
    """The latest."""

    format: Literal[1] = 1
    from_step: int
    delivered: bool = False
    """Until then, a result in the run folder is the earlier one."""
    earlier_weights: list[str] = []
    """The fingerprints of the run's earlier adapters, by which a merge of one is known."""


def request_finish(run: RunFolder, step: int) -> None:
    run.write("finish", FinishRequest(step=step))


def withdraw_finish(run: RunFolder) -> None:
    stored.remove(run.record_file("finish"))


def finish_step(run: RunFolder) -> int | None:
    run.is_cancelled()  # This makes NFS look at the records again.
    request = run.read("finish", FinishRequest)
    return request.step if request else None


def is_finishing(run: RunFolder) -> bool:
    return finish_step(run) is not None


def extension(run: RunFolder) -> Extension | None:
    run.is_cancelled()
    return run.read("extension", Extension)


def store_extension(run: RunFolder, latest: Extension) -> None:
    run.write("extension", latest)


def earlier_weights(run: RunFolder) -> list[str]:
    latest = extension(run)
    return latest.earlier_weights if latest else []


def is_extending(run: RunFolder) -> bool:
    latest = extension(run)
    return bool(latest and not latest.delivered)


def is_trained(run: RunFolder) -> bool:
    """Whether the result is there, and is not one that an extension is still to replace."""
    with suppress(FileNotFoundError, NotADirectoryError):  # There is no run yet, or it was moved.
        return run.holds(run.result) and run.result.exists() and not is_extending(run)
    return False
