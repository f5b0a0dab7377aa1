"""Trackers write to folders here, and send nothing anywhere."""

import json

import pytest
import yaml

from launcher.runs.folder import RunFolder
from launcher.training import trackers


@pytest.fixture
def tracked(tmp_path, monkeypatch):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": tmp_path,
        "WANDB_CONFIG_DIR": tmp_path,
        "MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    def run_with(*names):
        run = RunFolder(tmp_path / "run")
        run.logs.mkdir(parents=True)
        config = {"model": {"name": "m"}, "data": {"train": "t"}, "trackers": {"use": list(names)}}
        run.config_file.write_text(yaml.safe_dump(config))
        return run

    return run_with


def train(run, steps):
    """As a job does that resumes from a checkpoint: the file is written anew."""
    lines = [{"step": 0, "eval_loss": 9.0}]
    lines += [{"step": n, "loss": 1 / n, "client": "text"} for n in range(1, steps + 1)]
    with trackers.following(run):
        run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"ste')


def in_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.path / "tensorboard"), {"tensors": 0}).Reload()
    return [(one.step, one.tensor_proto.float_val[0]) for one in events.Tensors("train/loss")]


def in_mlflow(run):
    import mlflow

    client = mlflow.MlflowClient()
    (only,) = client.search_runs([client.get_experiment_by_name("launcher").experiment_id])
    return [
        (one.step, one.value) for one in client.get_metric_history(only.info.run_id, "train/loss")
    ]


def in_wandb(run):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(run.logs.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1  # the run's id
    found = []
    for file in files:
        # A header, then records that each follow a checksum, their length and their kind.
        rest = file.read_bytes()[7:]
        while rest:
            end = 7 + int.from_bytes(rest[4:6], "little")
            items, rest = Record.FromString(rest[7:end]).history.item, rest[end:]
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            found += [(row["step"], row["train/loss"])] if "train/loss" in row else []
    return found


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("tensorboard", in_tensorboard),
        pytest.param("mlflow", in_mlflow, marks=pytest.mark.slow),
        pytest.param("wandb", in_wandb, marks=pytest.mark.slow),
    ],
)
def test_one_run_goes_on_across_requeues_with_each_step_once(tracked, capsys, name, read):
    run = tracked(name)
    train(run, 4)
    train(run, 7)
    assert capsys.readouterr().out == "", (run.logs / f"{name}.log").read_text()
    assert read(run) == [(n, pytest.approx(1 / n)) for n in range(1, 8)]


def test_tracker_that_crashes_or_hangs_only_warns(tracked, tmp_path, monkeypatch, capsys):
    (tmp_path / "wandb.py").write_text("import time; time.sleep(600)")
    (tmp_path / "mlflow.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(trackers, "PATIENCE", 1)
    train(tracked("wandb", "mlflow"), 3)
    assert capsys.readouterr().out.count("lacks some metrics") == 2
