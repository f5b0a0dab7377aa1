import json
import shutil
from collections import Counter

import pytest

from launcher.runs.folder import Settings
from tests.experiments.conftest import completed


def test_status_finds_each_run_below_the_working_directory_once(tmp_path, monkeypatch, said):
    home = tmp_path / "home"
    names = ["a", "a/inner", "far", "runs/grid/r-8", "runs/grid/r-16"]
    for name in {*names} - {"far"}:
        completed(home / name, 1.0, 1.25)
    (home / "far").symlink_to(completed(tmp_path / "scratch/far", 1.25).path)
    completed(tmp_path / "outside", 1.0)
    for name, target in {"0-again": "a", "up": "..", "self": "self", "round": "."}.items():
        (home / name).symlink_to(target)
    shutil.copytree(home / "runs/grid/r-8", home / "a/earlier/1")
    monkeypatch.chdir(home)
    header, *lines = map(str.split, said("status").out.splitlines())
    assert [line[0] for line in lines] == names
    assert {line[header.index("eval_loss")] for line in lines} == {"1.2500"}
    listed = json.loads(said("status", "--json").out)
    assert [one["run"] for one in listed] == [str(home / name) for name in names]


def test_an_empty_working_directory_is_no_mistake(tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    assert "no runs below" in said("status").out
    assert json.loads(said("status", "--json").out) == []


def test_a_list_notices_a_result_that_was_written_to(tmp_path, said):
    (completed(tmp_path / "a", 1.0).adapter / "adapter_config.json").write_text("\0\0")
    assert [one["state"] for one in json.loads(said("status", tmp_path, "--json").out)] == [
        "failed"
    ]


@pytest.mark.parametrize("text", ["plain", "Grüße \U0001f600", "long " * 40 + "\t\n"])
def test_a_config_counts_as_edited_only_if_it_is(text):
    settings = Settings({"data": {"system_prompt": text}})
    assert settings.is_written_as(settings.text.encode())
    assert not settings.is_written_as(settings.text.encode() + b"# mine\n")


@pytest.mark.slurm
@pytest.mark.parametrize("command", ["status", "compare", "clean"])
def test_runs_at_any_depth_take_one_call(tmp_path, login, cluster, said, command):
    for number in range(3):
        login.to(cluster).queued(f"runs/{number}/waiting", ("train", "merge")).checkpoints.mkdir()
        completed(tmp_path / f"runs/{number}/done", 1.0)
    login.calls()
    words = Counter(said(command, tmp_path / "runs").out.split())
    assert login.calls() == ["squeue"]
    assert words["pending"] == 3
