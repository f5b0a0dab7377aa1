"""Promotion, rollback and pruning, on copies of real run folders."""

import os

import pytest

from launcher.errors import InputError, RunError
from launcher.evaluation.results import OF_STAGE, Evaluation
from launcher.runs import exhibits
from launcher.runs.records import StageRecord
from launcher.series import promotion, pruning

pytestmark = pytest.mark.ranks


@pytest.fixture
def hook(series, tmp_path):
    """Sets the copy's hook, since the original's would write into the original's folder."""

    def use(command):
        for run in series.newest_first():
            config = run.config()
            own = config.retrain.on_promote.model_copy(update={"run": command, "folder": tmp_path})
            retrain = config.retrain.model_copy(update={"on_promote": own})
            run.store(config.model_copy(update={"retrain": retrain}), run.plan())

    use("echo >> reloads")
    return use


@pytest.fixture
def candidate(series, hook):
    """run-0002 as it was just before its promotion."""
    with series.editing() as history:
        history["run-0002"].outcome = history["run-0002"].verdict = None
    series.run("run-0002").write("promote", StageRecord(state="running"))
    return series.run("run-0002")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("renames", [0, 1])
def test_promotion_killed_before_any_rename_is_finished_later(
    series, candidate, monkeypatch, tmp_path, renames
):
    left, replace = iter(range(renames)), os.replace

    def dying(*paths):
        if next(left, None) is None:
            raise Killed
        replace(*paths)

    with monkeypatch.context() as patched, pytest.raises(Killed):
        patched.setattr(os, "replace", dying)
        promotion.promote(candidate)
    assert series.current() == ["run-0001", "run-0002"][renames]
    promotion.promote(candidate)
    assert (series.current(), series.history()["run-0002"].outcome) == ("run-0002", "promoted")
    assert (tmp_path / "reloads").read_text() == "\n"


def test_broken_model_is_neither_promoted_nor_rolled_back_to(series, candidate):
    weights = candidate.merged / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1])
    with pytest.raises(RunError, match="cut short"):
        promotion.promote(candidate)
    assert series.current() == "run-0001"

    weights.write_bytes(whole)
    promotion.promote(candidate)
    (series.run("run-0001").merged / "config.json").unlink()
    with pytest.raises(RunError, match="is missing"):
        promotion.roll_back(series)
    assert series.current() == "run-0002"


def test_failed_hook_is_a_failure_whose_retry_does_not_undo_a_rollback(series, candidate, hook):
    hook("false | true")
    with pytest.raises(RunError, match="on_promote exited with 1"):
        promotion.promote(candidate)
    assert series.current() == "run-0002"
    promotion.roll_back(series)
    promotion.promote(candidate)
    assert series.current() == "run-0001"


def test_run_that_was_under_way_during_a_rollback_is_not_promoted(series, hook):
    run = series.run("run-0003")
    evaluation = run.read(OF_STAGE, Evaluation)
    evaluation.metrics["candidate"]["loss"] = 0.0
    run.write(OF_STAGE, evaluation)
    with series.editing() as history:
        history["run-0003"].outcome = None
    promotion.promote(run)
    assert series.current() == "run-0001"
    assert "rolled back while" in str(series.history()["run-0003"].verdict)


def test_pruning_spares_current_and_the_one_before(series, candidate):
    promotion.promote(candidate)
    pruning.prune(series, keep=1)
    assert len(list(series.newest_first())) == 3
    series.switch("run-0003")
    pruning.prune(series, keep=1)
    assert sorted(path.name for path in series.path.glob("run-*")) == ["run-0002", "run-0003"]
    promotion.roll_back(series)
    with pytest.raises(InputError, match="was pruned"):
        promotion.roll_back(series)


def test_pruning_deletes_the_record_that_quotes_the_data(series):
    old = series.run("run-0002")
    old.write(exhibits.RECORD, exhibits.Exhibits())
    pruning.prune(series, keep=1)
    assert not old.path.exists()


def test_pruning_spares_the_run_that_the_config_starts_from(series):
    newest, start = series.run("run-0003"), series.run("run-0002").adapter
    config = newest.config()
    adapter = config.adapter.model_copy(update={"init_from": str(start)})
    newest.store(config.model_copy(update={"adapter": adapter}), newest.plan())
    pruning.prune(series, keep=1)
    assert (start / "adapter_model.safetensors").exists()


def test_pruning_deletes_nothing_that_the_launcher_did_not_write(series, tmp_path):
    old, elsewhere = series.run("run-0002"), tmp_path / "elsewhere"
    old.adapter.rename(elsewhere)
    old.adapter.symlink_to(elsewhere)
    moved = sorted(elsewhere.iterdir())
    (series.path / "run-0000").mkdir()
    theirs = [
        old.path / "notes.txt",
        old.merged / "model.gguf",
        series.path / "run-0000/config.yaml",
    ]
    for path in theirs:
        path.write_text("mine")
    for _ in range(2):
        pruning.prune(series, keep=1)
        assert sorted(old.path.rglob("*")) == sorted([old.adapter, old.merged, *theirs[:2]])
    assert theirs[2].exists()
    assert sorted(elsewhere.iterdir()) == moved
