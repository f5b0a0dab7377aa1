"""`submit` on a run that has been trained, and whose folder or config has changed since."""

import json
import os
import shutil

import pytest

from launcher.cli.app import main
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault, StageRecord
from tests.driver import Run

pytestmark = pytest.mark.ranks


@pytest.fixture
def run(tmp_path, llama, undisturbed):
    copy = Run(tmp_path, llama, merge=True)
    shutil.copytree(undisturbed.path, copy.path)
    return copy


@pytest.fixture
def submit(run, capsys):
    def call(*overrides):
        with pytest.raises(SystemExit) as ended:
            main(["submit", str(run.config), "--json", *overrides])
        said = capsys.readouterr()
        assert ended.value.code == 0, said
        return {stage["name"]: stage["state"] for stage in json.loads(said.out)["stages"]}

    return call


def test_a_failed_stage_that_is_dropped_no_longer_fails_the_run(run, submit):
    failed = StageRecord(state="failed", fault=Fault(kind="error", message="no room"))
    RunFolder(run.path).write("merge", failed)
    assert submit("merge=false") == {"train": "completed"}
    assert RunFolder(run.path).config().merge is None


def test_cut_weights_are_merged_again_but_an_edited_card_stays(run, submit):
    card, weights = run.path / "merged/README.md", run.path / "merged/model.safetensors"
    whole = weights.read_bytes()
    card.write_text("Mine")
    (run.path / "merged/merge_report.json").unlink()
    submit()
    assert card.read_text() == "Mine"
    os.truncate(weights, 100)
    submit()
    assert weights.read_bytes() == whole


def test_a_merge_waits_for_no_tokens(run, submit, monkeypatch):
    monkeypatch.setattr("launcher.data.sources.LARGE", 0)
    shutil.rmtree(run.path / "merged")
    assert submit() == {"train": "completed", "merge": "completed"}
