import json
import os
import shutil
import time

import pytest

import launcher
from launcher import manifest
from launcher.api.workflows.clean import cleaner
from launcher.runs import cache_users, locks
from launcher.runs.folder import RunFolder
from launcher.runs.records import StageRecord
from launcher.runs.sweep import SweepFolder
from tests.runs.recorded import command, recorded
from tests.safety.conftest import desk  # noqa: F401

pytestmark = pytest.mark.ranks


def contents(folder):
    return {name: manifest.digest(folder / name) for name in manifest.names(folder)}


def verdicts(*paths, **options):
    return {item.kind: item.kept for item in launcher.clean(*paths, **options).items}


@pytest.fixture
def run(finished):
    return RunFolder(finished.folder / "run")


def test_nothing_goes_unasked(finished, run, capsys):
    before = contents(finished.folder)
    for options in ([], ["--json"], ["--yes", "--dry-run"]):
        command("clean", run.path, "--unused-days", "0", *options)
    assert contents(finished.folder) == before
    assert capsys.readouterr().out.count("Nothing was deleted.") == 2


def test_a_cleaned_run_stays_completed_and_usable(finished, run, capsys):
    entry = run.plan().data.cache
    going = [run.checkpoints, run.merged, entry]
    sizes = [sum(f.stat().st_size for f in one.rglob("[!.]*") if f.is_file()) for one in going]
    adapter, merged, before = (
        contents(run.adapter),
        contents(run.merged),
        launcher.compare(run.path),
    )
    command("clean", finished.folder, "--yes", "--unused-days", "0", "--json")
    found = json.loads(capsys.readouterr().out)
    assert [item["bytes"] for item in found["items"]] == sizes
    assert found["freed_bytes"] == sum(sizes)
    assert not any(map(os.path.lexists, going))
    assert launcher.Run(run.path).status().state == "completed"
    assert launcher.compare(run.path) == before

    assert "was cleaned" in finished.give("submit run.yaml --extend train.steps=5").err
    finished.succeed("merge run", "evaluate run evaluate.generate=0", "submit run.yaml")
    assert len(run.record("train").attempts) == 1
    assert contents(run.adapter) == adapter
    assert contents(run.merged)["model.safetensors"] == merged["model.safetensors"]
    assert {user.run for user in cache_users.of(entry.parent)} == {run.path}


def test_a_stopped_run_is_given_up_only_by_name(stopped):
    run = RunFolder(stopped.folder / "run")
    kept = verdicts(stopped.folder, yes=True, unused_days=0)
    assert "can be resumed" in kept["checkpoints"] and "needs it" in kept["cache"]
    with pytest.raises(launcher.InputError, match="runs and sweeps that you name"):
        launcher.clean(stopped.folder, yes=True, unfinished=True)
    assert run.saved_step() == 2
    launcher.clean(run.path, yes=True, unfinished=True)
    assert not run.checkpoints.exists()
    stopped.succeed("submit run.yaml")
    weights = "adapter_model.safetensors"
    assert contents(run.adapter)[weights] == contents(stopped.folder / "unbroken")[weights]


def test_the_only_copy_of_a_result_stays(run):
    shutil.rmtree(run.adapter)
    before = contents(run.path)
    assert "only copy" in verdicts(run.path, yes=True)["merged"]
    assert before.items() <= contents(run.path).items()


def test_users_files_stay(run):
    for folder in (run.merged, run.checkpoints / "step-2"):
        (folder / "notes.txt").write_text("mine")
    merged = contents(run.merged)
    launcher.clean(run.path, yes=True)
    assert contents(run.merged) == merged
    assert list(contents(run.checkpoints)) == ["step-2/notes.txt"]


def test_a_merge_that_cannot_be_made_again_stays(run):
    plan = run.plan()
    plan.model.path = run.path / "purged"
    run.write("plan", plan)
    assert "base is gone" in verdicts(run.path, yes=True)["merged"]
    assert run.merged.is_dir()


@pytest.mark.parametrize("is_beside", [True, False])
def test_what_another_run_needs_stays(finished, run, tmp_path, is_beside):
    other = recorded((finished.folder if is_beside else tmp_path) / "other")
    plan = run.plan()
    (other.checkpoints / "step-1").mkdir(parents=True)
    plan.model.path = run.merged
    other.write("plan", plan)
    if not is_beside:
        cache_users.note(plan.data.cache, other.path)
    assert verdicts(run.path, unused_days=0) == {
        "checkpoints": None,
        "merged": f"{other.path} starts from it",
        "cache": f"{other.path} needs it",
    }
    shutil.rmtree(other.path)
    assert not any(verdicts(run.path, unused_days=0).values())


def test_a_cache_entry_goes_once_it_has_been_unused_for_a_week(run):
    entry = run.plan().data.cache
    for days, stays in ((6, True), (8, False)):
        for path in entry.parent.rglob("*"):
            os.utime(path, (time.time() - days * 86400,) * 2)
        launcher.clean(entry.parent, yes=True)
        assert entry.exists() == stays
    assert run.merged.exists()


def test_a_run_that_began_while_the_user_was_asked_keeps_everything(run):
    asking = cleaner([run.path], [], unfinished=False, unused_days=0)
    shown = asking.look()
    assert len(shown.going) == 3
    run.write("train", StageRecord(state="running"))
    with locks.working(run):
        asking.free(shown)
    assert shown.freed_bytes == 0
    assert all(item.path.is_dir() for item in shown.items)


def test_a_cleaned_sweep_keeps_its_winner(desk, capsys):  # noqa: F811
    grid = "sweep: {grid: {train.learning_rate: [1e-4, 1e-2]}, halving: {rungs: [0.5]}}\n"
    (desk.folder / "sweep.yaml").write_text(
        "extends: run.yaml\noutput: rates\nevaluate: false\n" + grid
    )
    desk.succeed("submit sweep.yaml")
    sweep = SweepFolder(desk.folder / "rates")
    winner = sweep.winner()
    (loser,) = set(sweep.runs()) - {winner}
    ranked = [(one.path, one.outcome) for one in launcher.compare(sweep.path).runs]
    assert ranked == [(str(winner.path), "finished"), (str(loser.path), "paused")]
    launcher.clean(sweep.path, yes=True)
    assert (winner.checkpoints.exists(), loser.checkpoints.exists()) == (False, True)
    launcher.clean(sweep.path, yes=True, unfinished=True)
    assert not loser.checkpoints.exists()
    assert verdicts(sweep.path, yes=True, unused_days=0) == {"cache": None}
    attempts = [trial.record("train").attempts for trial in (winner, loser)]
    desk.succeed("submit sweep.yaml")
    assert sweep.winner() == winner and winner.merged.exists()
    assert [trial.record("train").attempts for trial in (winner, loser)] == attempts
    command("status", desk.folder)
    _, first, *trials = capsys.readouterr().out.splitlines()
    assert first.split()[:3] == ["rates", "completed", "sweep"]
    assert [" best" in line for line in trials].count(True) == 1
