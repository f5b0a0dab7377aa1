"""A job that the last release queued, and that starts after the upgrade."""

import json
import shutil

import pytest

from launcher.runs.records import StageRecord
from launcher.stages import execute
from launcher.stages.status import status
from tests.driver import ROOT, Run
from tests.release import unpacked
from tests.runs.recorded import recorded
from tests.testbed import wait_until


@pytest.fixture
def queued(tmp_path):
    run = recorded(tmp_path / "run", steps=0)
    run.write("plan", run.plan().model_copy(update={"launcher_version": "0.1.0"}))
    run.write("train", StageRecord())
    run.logs.mkdir()
    return run


def assert_asks_for_a_submission(now):
    assert now["state"] == "failed"
    assert "submitted with launcher 0.1.0" in now["error"] and "Submit it again" in now["error"]


def test_a_stage_does_not_follow_the_plan_of_another_version(queued):
    execute.foreground(queued, lambda: pytest.fail("it must not train"), None)
    assert_asks_for_a_submission(status(queued).model_dump())


def test_a_job_whose_entry_point_is_gone_asks_for_a_submission(queued):
    queued.stage_log("train").write_text("ModuleNotFoundError: No module named 'launcher.old'\n")
    assert_asks_for_a_submission(status(queued).model_dump())


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.ranks
def test_a_queued_run_is_submitted_again_after_the_upgrade(tmp_path, llama, cluster):
    installed = unpacked(tmp_path)
    run = Run(tmp_path, llama, cluster, steps=3, slurm={"sbatch": {"hold": True}}, merge=True)
    run.environment["PYTHONPATH"], run.forks = str(installed), False
    run.submit()
    assert json.loads((run.path / "state/plan.json").read_text())["launcher_version"] == "0.1.0"

    shutil.rmtree(installed / "launcher")
    (installed / "launcher").symlink_to(ROOT / "launcher")
    cluster.run("scontrol", "release", run.jobs()["train"])
    wait_until(lambda: run.state() == "failed", "the old job to fail")
    assert_asks_for_a_submission(run.status())

    run.config.write_text(run.config.read_text().replace("hold: true", "comment: again"))
    assert run.submit("--wait")["state"] == "completed"
    assert run.step() == 3 and (run.path / "merged" / "config.json").is_file()
