"""What `retrain` decides, after three runs. Submitting itself is the story's to show."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from launcher.errors import InputError
from launcher.retrain.starting import Starter
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault, StageRecord
from tests.series.team import Team, decide, rows

pytestmark = pytest.mark.ranks


@pytest.fixture
def team(past, series, llama, tmp_path):
    """Its files have moved."""
    team = Team(tmp_path, llama)
    shutil.copy(past.data, team.data)
    return team


@pytest.fixture
def submitted(monkeypatch):
    configs = []

    def submit(starter, config, *_):
        configs.append(config)
        return []

    monkeypatch.setattr(Starter, "_submit", submit)
    return configs


def fail(series, kind, stage="train"):
    run = series.run("run-0003")
    run.write(stage, StageRecord(state="failed", fault=Fault(kind=kind, message="boom")))
    with series.editing() as history:
        history["run-0003"].outcome = history["run-0003"].verdict = None
        history["run-0003"].reached, history["run-0003"].without_progress = (3, 60), 0


def test_unchanged_inputs_are_seen_without_heavy_imports(team):
    os.utime(team.data)
    free = ["train.keep_checkpoints=9", "engine.type=fsdp", "retrain.keep=9"]
    command = [sys.executable, "-X", "importtime", "-m", "launcher", "retrain", team.config, *free]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "Nothing has changed since run-0003.\n"
    imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"torch", "transformers", "matplotlib", "submitit", "pyarrow", "numpy"}


@pytest.mark.parametrize(
    ("override", "why"),
    [
        ("train.steps=61", "train.steps: was 60 and is now 61"),
        ("merge.dtype=bfloat16", "merge or export has changed"),
        ("data.train={path: rows.jsonl, weight: 2}", "the data has changed"),
    ],
)
def test_changed_setting_starts_a_run(team, submitted, monkeypatch, override, why):
    monkeypatch.chdir(team.config.parent)
    assert why in decide(team, override).text
    assert submitted[0].output.name == "run-0004"


def test_changed_base_starts_a_run_that_is_not_warm(team, llama, submitted, tmp_path):
    decide(team, "retrain.warm_start=true", force=True)
    assert submitted[0].adapter.init_from == str(team.output / "run-0001" / "adapter")
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "generation_config.json").write_text("{}")
    assert (
        "base model has changed"
        in decide(team, f"model.name={base}", "retrain.warm_start=true").text
    )
    assert submitted[1].adapter.init_from is None


@pytest.mark.parametrize("name", ["run-0001", "run-0002"])
def test_data_that_is_put_back_neither_trains_nor_undoes_the_rollback(team, series, name):
    shutil.copy(series.run(name).plan().data.files[0].path, team.data)
    done = decide(team)
    assert (done.action, done.run) == ("unchanged", name)


def test_new_rows_are_counted_by_content(team, submitted):
    team.data.write_text("".join(team.data.read_text().splitlines(keepends=True)[5:]))
    team.add(rows(range(400, 409)))
    assert decide(team, "retrain.min_new_rows=10").text.startswith("9 rows are new")
    team.add(rows([409]))
    assert decide(team, "retrain.min_new_rows=10").action == "started"


def test_changed_gate_judges_a_rejected_run_again_without_training(team, series, submitted):
    assert decide(team, "retrain.gate.margin=1").run == "run-0003"
    run = RunFolder(submitted[0].output)
    assert (run.record("train").state, run.record("promote").state) == ("completed", "pending")


def test_run_that_keeps_failing_is_given_up_until_the_data_changes(team, series, submitted):
    fail(series, "error")
    decisions = [decide(team) for _ in range(4)]
    assert [one.action for one in decisions] == ["continued", "continued", "given up", "given up"]
    assert "boom" in decisions[-1].text
    team.add(rows([400]))
    assert decide(team).run == "run-0004"


@pytest.mark.parametrize(("kind", "run"), [("lost", "run-0003"), ("error", "run-0004")])
def test_with_new_data_only_an_interrupted_run_is_resumed(team, series, submitted, kind, run):
    fail(series, kind)
    team.add(rows([400]))
    assert decide(team).run == run


def test_bad_row_is_named_in_the_users_file_and_leaves_no_run(team, series):
    team.add([{"prompt": "no answer"}])
    with pytest.raises(InputError) as refusal:
        decide(team)
    assert str(refusal.value).startswith(f"{team.data}:99: ")
    assert not (series.path / "run-0004").exists()
    assert "rows.jsonl:99" in team.cli("retrain", team.config, "--quiet", code=2)
    (notified,) = map(json.loads, team.written("notified"))
    assert (notified["event"], notified["current"]) == ("failed", "run-0001")
