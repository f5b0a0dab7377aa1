"""What the readers of a run folder make of a damaged file."""

import json
import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from launcher.cluster import scripts, slurm
from launcher.config.loading import Loaded, load
from launcher.config.slurm import SlurmConfig
from launcher.errors import InputError
from launcher.runs import locks, metrics
from launcher.runs.plan import Topology
from launcher.runs.records import Attempt, Fault, StageRecord, Submission
from launcher.series.folder import Series, run_at
from launcher.series.history import Inputs, RunEntry
from launcher.stages import claim
from launcher.stages.status import status
from tests import damage
from tests.runs.recorded import as_released, command, recorded

FILES = ["config.yaml", *(f"state/{name}.json" for name in ("plan", "submission", "train"))]


def empty(path):
    path.write_bytes(b"")


HARMS = [*damage.KINDS, empty]


def loaded(run):
    return Loaded(run.config(), lambda key: "run.yaml")


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", [*FILES, "state/config.json"])
def test_one_damaged_record_loses_nothing_and_is_named(tmp_path, name, harm):
    run = recorded(tmp_path, train={"learning_rate": 1e-5}, trackers={"project": "p"})

    def known():
        return run.config(), run.plan(), run.submission(), run.record("train")

    before, file = known(), load(run.config_file).config
    assert not status(run).warnings
    harm(tmp_path / name)
    assert known() == before
    assert load(run.submitted_file).config == file
    (warning,) = status(run).warnings
    assert warning.startswith(str(tmp_path / name))


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", FILES)
def test_a_released_run_with_a_damaged_file_can_be_seen_and_restarted(tmp_path, name, harm):
    run = recorded(tmp_path / "run")
    config, plan = loaded(run), run.plan()
    run.write("train", StageRecord(state="stopped", attempts=[attempt(None)]))
    (run.checkpoints / "step-3").mkdir(parents=True)
    harm(as_released(run).path / name)
    for arguments in (("status", tmp_path), *((c, run.path) for c in ("status", "logs", "cancel"))):
        command(*arguments)
    if name in ("config.yaml", "state/plan.json"):
        with pytest.raises(InputError, match=f"{name} is missing or damaged.*--restart"):
            claim.refuse_conflicts(run, config, plan, restart=False)
    with claim.claimed(
        config, SimpleNamespace(plan=plan, warnings=[]), ["train"], restart=True
    ) as left:
        assert left == ["train"]
    assert (run.earlier / "1/checkpoints/step-3").exists()


def attempt(job):
    topology = Topology(nodes=1, ranks_per_node=1, gpus=False)
    return Attempt(number=1, job=job, layout=topology, nodes=["a"], from_step=0)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("name", ["submission", "train"])
@pytest.mark.parametrize("holder", ["queued job", "allocation", "process"])
def test_restart_leaves_a_live_run_alone_whatever_is_damaged(
    tmp_path, monkeypatch, holder, name, released
):
    run = recorded(tmp_path / "a run")
    job = None if holder == "process" else "12"
    began = [] if holder == "queued job" else [attempt(job)]
    run.write("train", StageRecord(state="running" if began else "pending", attempts=began))
    run.write("submission", Submission(stages=["train"], jobs={"train": job} if job else {}))
    if holder == "queued job":
        request = scripts.JobRequest("a", SlurmConfig(), run.stage_log("train"))
        scripts.submitit_folder(request).mkdir(parents=True)
        for number in (9, 12):
            (run.logs / f"submitit/{number}_submission.sh").write_text(scripts.script(request))
    log = str(run.stage_log("train"))
    shown = slurm.ListedJob("12", "12", "c", "RUNNING", "None", "a", log, "/", os.getuid(), 0, 0)
    alive = {"12": shown}
    monkeypatch.setattr(slurm, "listed", lambda *_: alive)
    monkeypatch.setattr(slurm, "settings", lambda _: slurm.ClusterSettings("c", "login", False))
    monkeypatch.setattr(slurm, "accounted", lambda *_: {})
    config = loaded(run)
    damage.cut_short((as_released(run) if released else run).record_file(name))
    held = nullcontext() if job else locks.working(run)
    with held, pytest.raises(InputError, match="Cancel it before --restart"):
        claim.refuse_conflicts(run, config, None, restart=True)
    alive.clear()
    assert not claim.refuse_conflicts(run, config, None, restart=True)


def test_a_newer_launchers_run_is_not_taken_for_damaged_nor_hides_the_others(tmp_path, capsys):
    newer, other = recorded(tmp_path / "a"), recorded(tmp_path / "b")
    newer.record_file("submission").write_text('{"format": 2}')
    command("status", tmp_path, "--json")
    said = capsys.readouterr()
    assert [one["run"] for one in json.loads(said.out)] == [str(other.path)]
    assert "newer launcher" in said.err


def test_status_keeps_an_early_eval_loss_and_skips_damaged_lines(tmp_path):
    run = recorded(tmp_path, steps=9000)
    damage.zero_inside(run.metrics)
    with run.metrics.open("ab") as file:
        file.write(b'{"loss": 1}\n\xff}\n[]\n{"step": 9001, "lo')
    now = status(run)
    assert (now.step, now.eval_loss, now.tokens_per_second) == (9000, 3.0, 20)
    lines = metrics.read(run.metrics)
    assert 6700 < len(lines) < 6800
    assert list(metrics._newest_first(run.metrics, "loss")) == lines[:0:-1]


def test_status_writes_nothing(tmp_path):
    run = recorded(tmp_path)
    run.write("train", StageRecord(state="running"))
    before = sorted(tmp_path.rglob("*"))
    assert status(run).state == "failed"
    assert sorted(tmp_path.rglob("*")) == before
    with locks.working(run):
        assert status(run).state == "running"


def test_a_long_error_takes_one_line_of_the_list(tmp_path, capsys):
    fault = Fault(kind="error", message="Not finite: " + "/a/long/path " * 60, rank=0, node="n")
    recorded(tmp_path / "a").write("train", StageRecord(state="failed", fault=fault))
    command("status", tmp_path)
    _, line = capsys.readouterr().out.splitlines()
    assert "  Not finite: /a/long" in line
    assert len(line) <= int(os.environ.get("COLUMNS", 200))


@pytest.fixture
def series(tmp_path):
    series = Series(tmp_path)
    inputs = Inputs(data="", base="", settings="", evaluation="")
    with series.decision_lock(), series.editing() as history:
        for number, outcome in enumerate(("promoted", "promoted", "rejected"), 1):
            name = recorded(tmp_path / f"run-{number:04}").path.name
            against = series.current()
            history.runs.append(
                RunEntry(name=name, why="", inputs=inputs, against=against, outcome=outcome)
            )
            if outcome == "promoted":
                series.switch(name)
    return series


@pytest.mark.parametrize("harm", HARMS)
def test_a_series_outlives_its_damaged_history(series, harm):
    history = series.history()
    harm(series.path / "series.json")
    assert series.history() == history

    (series.path / ".spare/series.json").unlink()
    assert run_at(series.path) == series.run("run-0003")
    for name in ("status", "logs", "cancel"):
        command(name, series.path)
    assert series.history().runs == history.runs


@pytest.mark.parametrize("name", ["current", "run-0001", "run-0002", "run-0003"])
def test_restart_takes_away_no_model_that_is_served_or_may_be_again(series, name):
    run = series.run(name)
    if name == "run-0003":
        assert not claim.refuse_conflicts(run, loaded(run), None, restart=True)
    else:
        with pytest.raises(InputError, match="retrain --force"):
            claim.refuse_conflicts(run, loaded(run), None, restart=True)
