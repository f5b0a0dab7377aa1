"""Series that are killed wherever they can be."""

import json
import subprocess

import pytest

from launcher.merging.report import read_complete
from tests.series.team import SLURM, Team, rows
from tests.testbed import wait_until

pytestmark = pytest.mark.slow

SLOW_ONCE = "if [ -e slow ]; then rm slow; sleep 300; fi; echo ${LAUNCHER_RUN##*/} >> reloads"


@pytest.mark.slurm
def test_killed_at_every_stage_current_stays_whole_and_the_next_retrain_recovers(
    tmp_path, llama, cluster
):
    sections = {"slurm": SLURM, "retrain": {"on_promote": SLOW_ONCE, "retries": 1}}
    team = Team(tmp_path, llama, cluster, train={"checkpoint_steps": 5}, **sections)
    assert team.retrain("--wait")["outcome"] == "promoted"
    team.add(rows(range(200, 264)))
    (tmp_path / "slow").touch()

    command = team.launch("retrain", team.config, "train.steps=300")
    wait_until(lambda: list(team.output.glob("run-0002/data/*/*")), "the snapshot")
    command.kill()
    command.communicate()
    assert team.retrain("train.steps=300")["text"].startswith("Started run-0002")

    moments = {
        "train": lambda: list(team.output.glob("run-0002/checkpoints/step-*")),
        "merge": lambda: True,
        "evaluate": lambda: True,
        "promote": lambda: not (tmp_path / "slow").exists(),
    }
    for stage, moment in moments.items():
        current = team.kill("run-0002", stage, moment)
        assert current == ("run-0002" if stage == "promote" else "run-0001")
        assert read_complete(team.output / "current" / "merged")
        done = team.retrain("train.steps=300", *["--wait"] * (stage == "promote"))
        assert done["text"] == f"Resumed run-0002 at {stage}."
    assert (done["outcome"], team.written("reloads")) == ("promoted", ["run-0001", "run-0002"])
    attempts = team.status()["attempts"]
    assert [attempt["from_step"] > 0 for attempt in attempts] == [False, True]


@pytest.mark.ranks
def test_local_series_recovers_starts_warm_and_keeps_its_split(tmp_path, llama):
    retrain = {"warm_start": True, "keep": 1, "webhook": "http://127.0.0.1:9/hunter2"}
    data = {"eval": None, "eval_size": 6}
    command = 'cp "$LAUNCHER_ROWS" held_out_$LAUNCHER_ROLE; echo \'{"one": 1}\''
    team = Team(tmp_path, llama, data=data, retrain=retrain, evaluate={"command": command})
    killed = team.launch("retrain", team.config, env={"no_proxy": "127.0.0.1"})
    wait_until(lambda: team.stage("run-0001", "evaluate") == "running", "evaluate", 400)
    killed.kill()
    killed.communicate()
    assert team.retrain(env={"no_proxy": "127.0.0.1"})["outcome"] == "promoted"
    first = team.written("held_out_candidate")
    assert len(first) == 6

    team.add(rows(range(200, 264)))
    assert team.retrain(env={"no_proxy": "127.0.0.1"})["outcome"] == "promoted"
    later = team.written("held_out_candidate")
    assert [row for row in later if json.loads(row)["prompt"] < "200"] == first
    assert len(later) > len(first)
    run = team.output / "run-0002"
    at_start = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["eval_loss"]
    assert at_start == pytest.approx(team.history()[1]["verdict"]["incumbent"], abs=1e-5)
    assert subprocess.run(["grep", "-r", "hunter2", team.output]).returncode == 1
