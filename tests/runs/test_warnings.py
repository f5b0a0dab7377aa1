"""Warnings are stored as they are emitted. Only an earlier release's are read from its logs."""

from launcher import events
from launcher.runs import warnings
from tests.runs.recorded import recorded


def test_a_warning_is_printed_each_time_and_stored_once_and_whole(tmp_path, capsys):
    run = recorded(tmp_path / "run")
    with events.listening(warnings.recorder(run)):
        events.warn("two\nlines")
        events.warn("two\nlines")
    events.warn("of no run")
    assert capsys.readouterr().out == "warning: two\nlines\n" * 2 + "warning: of no run\n"
    assert warnings.read(run) == ["two\nlines"]


def test_a_resumed_run_keeps_what_an_earlier_release_printed(tmp_path):
    run = recorded(tmp_path / "run")
    run.logs.mkdir()
    run.stage_log("prepare").write_text("warning: of the rows\n")
    run.rank_log(1, 0).write_text("step 1/3\nwarning: of the model\n")
    assert warnings.read(run) == ["of the rows", "of the model"]

    warnings.store(run)
    run.rank_log(2, 0).write_text("warning: printed by the user's own code\n")
    warnings.store(run, "new")
    assert warnings.read(run) == ["of the rows", "of the model", "new"]


def test_a_warning_does_not_bring_back_a_run_that_was_moved(tmp_path):
    run = recorded(tmp_path / "run")
    run.path.rename(tmp_path / "moved")
    with events.listening(warnings.recorder(run)):
        events.warn("too late")
    assert not run.path.exists()
