"""Trackers write to folders here, and send nothing anywhere."""

import base64
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
import yaml

from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder, SweepRecord
from launcher.training import tracker_clients, trackers
from tests import damage
from tests.testbed import wait_until
from tests.training.runs import in_tensorboard


@pytest.fixture
def tracked(tmp_path, monkeypatch):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": tmp_path,
        "WANDB_CONFIG_DIR": tmp_path,
        "MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(),
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    def run_with(*names, **options):
        run = RunFolder(tmp_path / "run")
        run.logs.mkdir(parents=True)
        config = {"model": {"name": "m"}, "data": {"train": "t"}}
        config["trackers"] = {"use": list(names), **options}
        run.config_file.write_text(yaml.safe_dump(config))
        return run

    return run_with


def write(run, steps):
    """As a job does that resumes from a checkpoint: the file is written anew."""
    lines = [{"step": 0, "eval_loss": 9.0, "eval_ndcg@10": 0.5}]
    lines += [{"step": n, "loss": 1 / n, "client": "text"} for n in range(1, steps + 1)]
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"ste')


def train(run, steps, outcome="completed"):
    with trackers.following(run) as ending:
        write(run, steps)
        ending.state = outcome


def each_once(steps):
    return [(n, pytest.approx(1 / n)) for n in range(1, steps + 1)]


def mlflow_run(experiment="launcher"):
    import mlflow

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        client = mlflow.MlflowClient()
        (only,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        return only, client.get_metric_history(only.info.run_id, "train/loss")


def in_mlflow(run):
    return [(one.step, one.value) for one in mlflow_run()[1]]


def wandb_records(run):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(run.logs.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1  # the run's id
    for file in files:
        # A header, then records that each follow a checksum, their length and their kind.
        rest = file.read_bytes()[7:]
        while rest:
            end = 7 + int.from_bytes(rest[4:6], "little")
            yield Record.FromString(rest[7:end])
            rest = rest[end:]


def in_wandb(run):
    found = []
    for record in wandb_records(run):
        items = record.history.item
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        found += [(row["step"], row["train/loss"])] if "train/loss" in row else []
    return found


each_tracker = pytest.mark.parametrize(
    ("name", "read"),
    [
        ("tensorboard", in_tensorboard),
        pytest.param("mlflow", in_mlflow, marks=pytest.mark.slow),
        pytest.param("wandb", in_wandb, marks=pytest.mark.slow),
    ],
)


@each_tracker
def test_one_run_goes_on_across_requeues_with_each_step_once(tracked, capsys, name, read):
    run = tracked(name)
    train(run, 4)
    train(run, 7)
    assert capsys.readouterr().out == "", (run.logs / f"{name}.log").read_text()
    assert read(run) == each_once(7)


KILLED = """
import os, signal, sys
from pathlib import Path
from launcher.runs import folder
from launcher.training import tracker_clients

run = folder.RunFolder(Path(sys.argv[1]))
client = tracker_clients.CLIENTS[sys.argv[2]](run)
folder.RunFolder.write = lambda *_: None
client.send(tracker_clients.lines_of(run))
import psutil
for helper in psutil.Process().children(recursive=True):
    helper.kill()
os.kill(os.getpid(), signal.SIGKILL)
"""


@each_tracker
def test_a_kill_between_sending_and_noting_it_loses_and_repeats_no_step(tracked, name, read):
    run = tracked(name)
    train(run, 2)
    write(run, 5)
    assert subprocess.run([sys.executable, "-c", KILLED, run.path, name]).returncode == -9
    train(run, 7)
    assert read(run) == each_once(7)


def send_to_tensorboard(run, steps):
    write(run, steps)
    client = tracker_clients.TensorBoard(run)
    client.send(tracker_clients.lines_of(run))
    client.finish("completed")


@pytest.mark.parametrize("harm", damage.KINDS)
def test_a_damaged_cursor_repeats_no_step(tracked, harm):
    run = tracked("tensorboard")
    send_to_tensorboard(run, 4)
    harm(run.record_file("tensorboard"))
    send_to_tensorboard(run, 7)
    assert in_tensorboard(run) == each_once(7)


@pytest.mark.parametrize(
    "loss",
    [
        tracker_clients.forget,
        lambda run: damage.remove(*run.path.glob("tensorboard/*")),
        lambda run: damage.cut_short(*run.path.glob("tensorboard/*")),
    ],
)
def test_without_cursor_or_events_all_steps_go_to_a_new_file_and_others_stay(tracked, loss):
    run = tracked("tensorboard")
    send_to_tensorboard(run, 4)
    loss(run)
    (run.path / "tensorboard" / "events.out.tfevents.1.mine").write_text("mine")
    before = {file: file.read_bytes() for file in run.path.glob("tensorboard/*")}
    send_to_tensorboard(run, 7)
    for file, content in before.items():
        assert file.read_bytes() == content
        file.unlink()
    assert in_tensorboard(run) == each_once(7)


@pytest.mark.slow
def test_wandb_goes_on_when_slurms_warning_ends_its_helper(tracked, capsys):
    run = tracked("wandb")
    write(run, 3)
    with trackers.following(run):
        wait_until((run.state / "wandb.json").exists, "W&B to start")
        (follower,) = (p for p in psutil.Process().children() if str(run.path) in p.cmdline())
        os.killpg(follower.pid, signal.SIGTERM)
        for helper in follower.children(recursive=True):
            helper.terminate()
        write(run, 7)
    assert capsys.readouterr().out == "", (run.logs / "wandb.log").read_text()
    assert in_wandb(run) == each_once(7)


@pytest.mark.slow
def test_the_configs_name_is_that_of_the_tracked_run(tracked, monkeypatch):
    monkeypatch.setenv("WANDB_NAME", "of-the-environment")
    run = tracked("mlflow", "wandb", name="second try")
    train(run, 1)
    assert mlflow_run()[0].info.run_name == "second try"
    names = {record.run.display_name for record in wandb_records(run) if record.HasField("run")}
    assert names == {"second try"}


def test_trials_of_a_sweep_add_their_own_names(tmp_path):
    sweep = SweepFolder(tmp_path)
    run = sweep.trial("r-8")
    run.path.mkdir(parents=True)
    sweep.store(SweepRecord(keys=[], trials=[]))
    config = {"model": {"name": "m"}, "data": {"train": "t"}, "trackers": {}}
    run.config_file.write_text(yaml.safe_dump(config))
    assert tracker_clients._name(run) == "r-8"
    run.config_file.write_text(yaml.safe_dump(config | {"trackers": {"name": "ranks"}}))
    assert tracker_clients._name(run) == "ranks/r-8"


@pytest.mark.slow
def test_mlflow_gets_the_outcome_and_names_that_it_allows(tracked):
    run = tracked("mlflow")
    for outcome, status in {
        "pending": "SCHEDULED",
        "stopped": "KILLED",
        "failed": "FAILED",
    }.items():
        train(run, 2, outcome)
        assert mlflow_run()[0].info.status == status
    assert mlflow_run()[0].data.metrics["eval/ndcg_at_10"] == 0.5


@pytest.mark.slow
def test_mlflow_server_that_fails_for_a_while_gets_each_step_once(tracked, monkeypatch, capsys):
    held, failures, logins = [], [503, 503], set()

    class Handler(BaseHTTPRequestHandler):
        """It fails after it has stored the metrics, as behind a proxy that times out."""

        def do_GET(self):
            size = int(self.headers["Content-Length"] or 0)
            sent = json.loads(self.rfile.read(size) or "{}")
            held.extend(sent.get("metrics", []))
            logins.add(self.headers["Authorization"])
            info = {"run_id": "a" * 32, "experiment_id": "7", "lifecycle_stage": "active"}
            latest = list({metric["key"]: metric for metric in held}.values())
            answer = {"experiment": info, "run": {"info": info, "data": {"metrics": latest}}}
            assert sent.get("experiment_id", "7") == "7"
            self.send_response(failures.pop() if "metrics" in sent and failures else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

    run = tracked("mlflow")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{server.server_port}"
        )
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "7")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        write(run, 3)
        with trackers.following(run):
            wait_until(lambda: held, "the first steps")
            write(run, 7)
        server.shutdown()
    log = (run.logs / "mlflow.log").read_text()
    assert (capsys.readouterr().out, failures) == ("", []), log
    assert [(int(m["step"]), m["value"]) for m in held if m["key"] == "train/loss"] == each_once(7)
    assert logins == {"Basic " + base64.b64encode(b"me:hunter2").decode()}
    assert "hunter2" not in log


def test_tracker_that_crashes_or_hangs_only_warns(tracked, tmp_path, monkeypatch, capsys):
    (tmp_path / "wandb.py").write_text("import time; time.sleep(600)")
    (tmp_path / "mlflow.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(trackers, "PATIENCE", 1)
    train(tracked("wandb", "mlflow"), 3)
    assert capsys.readouterr().out.count("lacks some metrics") == 2
