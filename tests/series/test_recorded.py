"""Commands on a series whose runs are only recorded, so that no cluster is needed."""

import json
from unittest.mock import Mock

import pytest

from launcher import manifest
from launcher.artifacts import hub
from launcher.cli.app import main
from launcher.config.engine_request import EngineRequest
from launcher.data import sources
from launcher.errors import InputError
from launcher.retrain import snapshot
from launcher.retrain.starting import Starter
from launcher.runs import warnings
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.records import Fault, StageRecord, Submission
from launcher.runs.size import ModelSize
from launcher.series.folder import Series
from launcher.stages.status import status
from launcher.version import __version__
from tests.series.team import Team, decide, rows


def record(starter, config, *_):
    """Leave what a run that went through all its stages would."""
    run = RunFolder(config.output)
    plan = Plan(
        launcher_version=__version__,
        model=hub.pin(config.model.name),
        data=sources.locate(config),
        engine=EngineRequest(),
        size=ModelSize(
            parameters=1, trainable=1, largest_layer=1, layers=1, hidden=1, vocabulary=1
        ),
    )
    run.store(config, plan)
    run.write("submission", Submission(stages=["train", "promote"]))
    for stage in run.submission().stages:
        run.write(stage, StageRecord(state="completed"))
    for folder in (run.adapter, run.logs):
        folder.mkdir(exist_ok=True)
    manifest.write(run.adapter, "adapter")
    run.stage_log("train").write_text(f"warning: of {run.path.name}\n")
    return []


@pytest.fixture
def team(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(Starter, "_submit", record)
    return Team(tmp_path, llama)


@pytest.mark.parametrize(
    ("outcome", "action", "run"),
    [("promoted", "continued", "run-0001"), (None, "started", "run-0002")],
)
def test_new_data_waits_for_a_failed_hook_but_for_no_other_error(team, outcome, action, run):
    decide(team)
    series, fault = Series(team.output), Fault(kind="error", message="boom")
    series.run("run-0001").write("promote", StageRecord(state="failed", fault=fault))
    with series.editing() as history:
        history["run-0001"].outcome = outcome
    team.add(rows([400]))
    done = decide(team)
    assert (done.action, done.run) == (action, run)


@pytest.mark.parametrize("change", ["data.template=alpaca", "model.new_tokens=[<a>]"])
def test_dpo_series_keeps_its_tokens_where_another_may_change_them(team, change):
    decide(team)
    assert decide(team, change).action == "started"

    dpo = ("task.type=dpo", f"output={team.output}-dpo")
    decide(team, *dpo)
    with pytest.raises(InputError, match="DPO models compare only on the same tokens"):
        decide(team, *dpo, change)


def test_logs_and_cancel_take_a_series_for_its_newest_run(team, capfd):
    def command(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main([*arguments, str(team.output)])
        return capfd.readouterr().out

    decide(team)
    decide(team, force=True)
    assert command("logs") == "==> train.log <==\nwarning: of run-0002\n"
    cancelled = json.loads(command("cancel", "--json"))
    assert cancelled["run"] == str(team.output / "run-0002")
    assert cancelled["warnings"] == ["of run-0002"]


def test_warnings_are_read_only_when_they_are_shown(team, monkeypatch):
    decide(team)
    monkeypatch.setattr(warnings, "read", reading := Mock(wraps=warnings.read))
    now = status(RunFolder(team.output / "run-0001"))
    assert (now.state, reading.call_count) == ("completed", 0)
    assert now.warnings == ["of run-0001"]


def test_a_series_counts_transformed_rows_and_an_edit_starts_a_run(team, tmp_path):
    mine = tmp_path / "mine.py"
    mine.write_text("def keep(row):\n    return None if row.get('skip') else row\n")
    given = f"data.transform={mine}:keep"
    team.add([row | {"skip": True} for row in rows([400])])
    assert decide(team, given).action == "started"
    assert decide(team, given).action == "unchanged"
    run = Series(team.output).run("run-0001")
    assert len(snapshot.distinct_rows(run.config(), snapshot.files_of(run)[:1])) == 32
    mine.write_text(mine.read_text() + "# edited\n")
    done = decide(team, given)
    assert (done.action, done.run) == ("started", "run-0002")
