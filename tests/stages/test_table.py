"""A stage is one entry of the table."""

from dataclasses import replace

import pytest

from launcher import events
from launcher.config.loading import load
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from launcher.runs.records import Submission
from launcher.series import written
from launcher.stages import claim, execute, ownership, requests, submission, table
from launcher.stages.status import status
from tests.runs.recorded import command, recorded


def _count(run):
    (run.path / "count.txt").write_text(str(len(list(run.adapter.iterdir()))))
    print("counted the files")
    print("warning: this is only printed")
    events.warn("that was quick")


COUNT = table.StageSpec(
    name="count",
    wanted=lambda config, plan: True,
    request=lambda job, *_: replace(job, cpus=3),
    is_done=lambda run, config: table.completed(run, "train", "count"),
    work=_count,
    outputs=lambda run: [run.path / "count.txt"],
)


@pytest.mark.ranks
def test_one_entry_adds_a_stage(finished, monkeypatch, capfd):
    monkeypatch.setattr(table, "STAGES", [*table.STAGES, COUNT])
    loaded, run = load(finished.folder / "run.yaml"), RunFolder(finished.folder / "run")
    report = claim.checked(loaded, False)
    job = requests.request("count", loaded.config, report)
    assert (job.name, job.cpus, job.resources.gpus_per_node) == ("run-count", 3, 0)

    with submission.taken_on(loaded, report, False, None, []) as left:
        assert left == ["count"]
        execute.foreground(run, lambda: pytest.fail("it is trained already"), None)

    now = status(run)
    assert [(one.name, one.state) for one in now.stages] == [
        (name, "completed") for name in ("train", "merge", "count")
    ]
    assert "that was quick" in now.warnings and "this is only printed" not in now.warnings
    command("logs", run.path)
    assert capfd.readouterr().out.endswith(
        "==> count.log <==\ncounted the files\n"
        "warning: this is only printed\nwarning: that was quick\n"
    )
    assert run.path / "count.txt" in ownership.entries(run)
    assert {"logs/count.log", "state/count.json"} <= set(written.files(run))
    with submission.taken_on(loaded, report, False, None, []) as left:
        assert not left
    (run.path / "count.txt").unlink()
    assert f"{run.path / 'count.txt'} was deleted." in status(run).warnings


def test_an_unknown_stage_is_not_taken_for_another(tmp_path):
    run = recorded(tmp_path / "run")
    run.write("submission", Submission(stages=["count"], known_stages=["train", "count"]))
    with pytest.raises(InputError, match="the stage count, which this launcher does not know"):
        table.spec(run.submission().stages[0])
