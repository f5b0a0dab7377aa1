"""TensorBoard, W&B and MLflow, each given every step once, wherever the last client was killed.

`send` gets all lines of metrics.jsonl. A resumed run writes those after its checkpoint again, in
the same order, so the number of lines that a tracker holds says where to go on.
"""

import json
import os
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel

from launcher import secrets
from launcher.compat import tensorboard
from launcher.errors import InputError
from launcher.runs import stored
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import Line
from launcher.runs.sweep import SweepFolder


class Cursor(BaseModel):
    format: Literal[1] = 1
    id: str | None = None
    """The tracker's own name for the run."""
    lines: int = 0
    """How many are known to have arrived."""
    size: int = 0
    """TensorBoard: the bytes of the event file that hold those lines."""
    unfinished: Path | None = None
    """W&B: the file of a client that has not finished."""


class TrackerClient(Protocol):
    def send(self, lines: list[Line]) -> None: ...

    def finish(self, outcome: str) -> None: ...


class TensorBoard:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.cursor = run, run.read("tensorboard", Cursor) or Cursor()
        folder = run.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        if self.cursor.id and not _has_bytes(folder / self.cursor.id, self.cursor.size):
            self.cursor = Cursor()
        # TensorBoard reads a folder's files in the order of their names, and later steps win.
        name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
        self.cursor.id = self.cursor.id or name
        run.write("tensorboard", self.cursor)
        self.file = (folder / self.cursor.id).open("ab")
        self.file.truncate(self.cursor.size)  # What follows is sent again, and may be torn.
        if not self.cursor.size:
            tensorboard.write_header(self.file)

    def send(self, lines: list[Line]) -> None:
        if new := lines[self.cursor.lines :]:
            for line in new:
                for name, value in _values(line).items():
                    tensorboard.write_scalar(self.file, _step(line), name, value)
            self.file.flush()
            os.fsync(self.file.fileno())
            self.cursor.lines, self.cursor.size = len(lines), self.file.tell()
            self.run.write("tensorboard", self.cursor)

    def finish(self, outcome: str) -> None:
        self.file.close()


class WandB:
    """Its helper process buffers what is logged, so lines have arrived only after `finish`."""

    def __init__(self, run: RunFolder) -> None:
        import wandb

        self.run, self.cursor = run, run.read("wandb", Cursor) or Cursor()
        if file := self.cursor.unfinished:
            # Its lines are sent again, and `wandb sync` would add those that it holds too.
            with suppress(FileNotFoundError):
                file.rename(file.with_name(f"{file.name}.unfinished"))
        self.cursor.id = self.cursor.id or uuid.uuid4().hex[:16]
        self.tracked = wandb.init(
            project=run.config().trackers.project or os.environ.get("WANDB_PROJECT", "launcher"),
            id=self.cursor.id,
            resume="allow",
            name=_name(run, os.environ.get("WANDB_NAME")),
            dir=os.environ.get("WANDB_DIR", run.logs),
            config=_settings(run),
            settings=wandb.Settings(symlink=False),  # Its links replace whatever has their names.
        )
        self.cursor.unfinished = Path(self.tracked.settings.sync_file).absolute()
        run.write("wandb", self.cursor)
        # W&B's own step must rise with every call, and an evaluation shares its step with training.
        # So it counts lines, by which W&B also drops those that its server has already.
        self.tracked.define_metric("*", step_metric="step")
        self.sent = self.cursor.lines

    def send(self, lines: list[Line]) -> None:
        for line in lines[self.sent :]:
            self.tracked.log({"step": _step(line), **_values(line)}, step=self.sent, commit=True)
            self.sent += 1

    def finish(self, outcome: str) -> None:
        import wandb

        if outcome == "pending":
            self.tracked.mark_preempting()
        self.tracked.finish(exit_code=int(outcome != "completed"))
        wandb.teardown()  # It fails if the helper has died.
        self.run.write("wandb", Cursor(id=self.cursor.id, lines=self.sent))


class MLflow:
    """A request that fails may have arrived, so the store itself is asked what it holds."""

    def __init__(self, run: RunFolder) -> None:
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            raise InputError("Set MLFLOW_TRACKING_URI, in your environment or under slurm.env.")
        server, login = secrets.without_login(uri)
        if login and uri.startswith("http"):  # MLflow prints its server's URL.
            os.environ["MLFLOW_TRACKING_URI"] = server
            os.environ["MLFLOW_TRACKING_USERNAME"], os.environ["MLFLOW_TRACKING_PASSWORD"] = login
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        import mlflow

        self.client, self.sent = mlflow.MlflowClient(), 0
        cursor = run.read("mlflow", Cursor) or Cursor()
        if cursor.id and self._holds(cursor.id):
            tracked = mlflow.start_run(cursor.id)
        else:
            project = run.config().trackers.project
            if not project and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
                mlflow.set_experiment(experiment_id=number)
            else:
                default = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "launcher"
                mlflow.set_experiment(project or default)
            tracked = mlflow.start_run(run_name=_name(run))
        self.id = tracked.info.run_id
        run.write("mlflow", Cursor(id=self.id))
        self.reached = {metric.key: metric.step for metric in tracked.to_proto().data.metrics}
        # A parameter cannot be changed, and some settings may when a run is submitted again.
        new = {k: v for k, v in _settings(run).items() if k not in tracked.data.params}
        mlflow.log_params(new, synchronous=True)

    def send(self, lines: list[Line]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        found = (
            Metric(re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")), value, now, _step(line))
            for line in lines[self.sent :]
            for name, value in _values(line).items()
        )
        new = []
        for metric in found:
            if metric.step > self.reached.get(metric.key, -1):
                self.reached[metric.key] = metric.step
                new.append(metric)
        self.client.log_batch(self.id, new, synchronous=True)
        self.sent = max(self.sent, len(lines))

    def finish(self, outcome: str) -> None:
        import mlflow

        statuses = {"completed": "FINISHED", "failed": "FAILED", "pending": "SCHEDULED"}
        mlflow.end_run(statuses.get(outcome, "KILLED"))

    def _holds(self, run_id: str) -> bool:
        """Not if the user has deleted the run, or has chosen another store."""
        from mlflow.exceptions import MlflowException

        try:
            return self.client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False


CLIENTS: dict[str, Callable[[RunFolder], TrackerClient]] = {
    "tensorboard": TensorBoard,
    "wandb": WandB,
    "mlflow": MLflow,
}


def lines_of(run: RunFolder) -> list[Line]:
    """All that can be read of metrics.jsonl, whichever figures a line holds."""
    lines = []
    for text in run.metrics.read_bytes().splitlines() if run.metrics.is_file() else []:
        with suppress(ValueError):
            lines.append(json.loads(text.decode()))
    return [line for line in lines if isinstance(line, dict)]


def forget(run: RunFolder) -> None:
    """Make the trackers begin new runs, for a training that begins again with other settings."""
    for name in CLIENTS:
        stored.remove(run.record_file(name))


def _name(run: RunFolder, default: str | None = None) -> str:
    """Trials share their config and environment, and must still be told apart."""
    given = run.config().trackers.name or default
    if given and SweepFolder.of(run):
        return f"{given}/{run.path.name}"
    return given or run.path.name


def _has_bytes(file: Path, size: int) -> bool:
    return file.is_file() and not file.is_symlink() and file.stat().st_size >= size


def _step(line: Line) -> int:
    return line.get("step") or line.get("round", 0)


def _values(line: Line) -> dict[str, float]:
    return {
        f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}": value
        for key, value in line.items()
        if key != "step" and isinstance(value, int | float)
    }


def _settings(run: RunFolder) -> dict[str, Any]:
    """Not the sections that hold commands, hosts or the environment."""
    sections = run.config().model_dump(mode="json", include={"model", "task", "adapter", "train"})
    return {f"{name}.{k}": v for name, section in sections.items() for k, v in section.items()}
