"""TensorBoard, W&B and MLflow: `python -m launcher.training.trackers RUN NAME`.

Each follows metrics.jsonl from a process of its own, where it can crash or hang without training
noticing. A resumed run writes the lines after its checkpoint again, in the same order, so a count
of the lines sent is all that it takes to continue the tracker's run.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from launcher.config.schema import Config
from launcher.runs.folder import RunFolder

PATIENCE = 60
"""Seconds that trackers get to send the rest, once training has ended."""

Send = Callable[[int, dict[str, float]], None]


class Cursor(BaseModel):
    format: Literal[1] = 1
    id: str | None = None
    """The tracker's own name for the run."""
    lines: int = 0


@contextmanager
def following(run: RunFolder) -> Iterator[None]:
    followers = {}
    for name in run.config().trackers.names:
        try:
            with (run.logs / f"{name}.log").open("ab") as log:
                followers[name] = subprocess.Popen(
                    [sys.executable, "-m", __name__, run.path, name],
                    stdin=subprocess.PIPE,  # its end, also by a kill, tells the follower to finish
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            print(f"warning: {name} could not be started: {error}", flush=True)
    try:
        yield
    finally:
        deadline = time.monotonic() + PATIENCE
        for name, process in followers.items():
            try:
                process.communicate(timeout=max(1, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
            if process.wait():
                print(f"warning: {name} lacks some metrics; see {run.logs / name}.log", flush=True)


def _follow(run: RunFolder, name: str) -> None:
    cursor = run.read(name, Cursor) or Cursor()
    trackers: dict[str, Callable[[RunFolder, Cursor], AbstractContextManager[Send]]] = {
        "tensorboard": _tensorboard,
        "wandb": _wandb,
        "mlflow": _mlflow,
    }
    with trackers[name](run, cursor) as send:
        ended = False
        run.write(name, cursor)
        while not ended:
            ended = bool(select.select([sys.stdin], [], [], 5)[0])
            lines = run.metrics.read_bytes().split(b"\n")[:-1] if run.metrics.exists() else []
            for line in map(json.loads, lines[cursor.lines :]):
                step = line.pop("step", None) or line.get("round", 0)
                send(step, {_named(k): v for k, v in line.items() if isinstance(v, int | float)})
            if len(lines) > cursor.lines:
                cursor.lines = len(lines)
                run.write(name, cursor)


def _named(key: str) -> str:
    return f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}"


def _settings(config: Config) -> dict[str, Any]:
    """Not the sections that hold commands, hosts or the environment."""
    sections = config.model_dump(mode="json", include={"model", "task", "adapter", "train"})
    return {f"{name}.{k}": v for name, section in sections.items() for k, v in section.items()}


@contextmanager
def _tensorboard(run: RunFolder, _: Cursor) -> Iterator[Send]:
    from tensorboard.summary import Writer

    writer = Writer(str(run.path / "tensorboard"))

    def send(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, float(value), step)
        writer.flush()

    yield send
    writer.close()


@contextmanager
def _wandb(run: RunFolder, cursor: Cursor) -> Iterator[Send]:
    import wandb

    config, cursor.id = run.config(), cursor.id or uuid.uuid4().hex[:16]
    tracked = wandb.init(
        project=config.trackers.project or os.environ.get("WANDB_PROJECT", "launcher"),
        id=cursor.id,
        resume="allow",
        name=os.environ.get("WANDB_NAME", run.path.name),
        dir=os.environ.get("WANDB_DIR", run.logs),
        config=_settings(config),
    )
    # W&B's own step must rise with every call, and an evaluation shares its step with training.
    tracked.define_metric("*", step_metric="step")
    yield lambda step, values: tracked.log({"step": step, **values})
    tracked.finish()


@contextmanager
def _mlflow(run: RunFolder, cursor: Cursor) -> Iterator[Send]:
    import mlflow

    config = run.config()
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        sys.exit("Set MLFLOW_TRACKING_URI, in your environment or under slurm.env.")
    if cursor.id:
        mlflow.start_run(cursor.id)
    else:
        default = os.environ.get("MLFLOW_EXPERIMENT_NAME", "launcher")
        mlflow.set_experiment(config.trackers.project or default)
        cursor.id = mlflow.start_run(run_name=run.path.name).info.run_id
        mlflow.log_params(_settings(config))
    yield lambda step, values: mlflow.log_metrics(values, step)
    mlflow.end_run()


if __name__ == "__main__":
    # Slurm's warning reaches every process of a job, and training still has steps to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _follow(RunFolder(Path(sys.argv[1])), sys.argv[2])
