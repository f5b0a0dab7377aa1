"""Each task's example runs as it stands, and its model gets better."""

import json
import subprocess
import sys

import pytest

from launcher.config.loading import load
from launcher.data import rows, sources
from tests.driver import ROOT

TASKS = ["embedding", "reranker", "dpo", "grpo", "classification", "reward"]


@pytest.mark.parametrize("task", TASKS)
def test_its_config_and_rows_are_sound(task):
    config = load(ROOT / "examples" / task / "run.yaml").config
    assert config.task.type == task
    assert rows.check_rows(config, sources.locate(config)) == []


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_it_is_trained_merged_and_beats_its_base(task, tmp_path):
    def launch(*arguments):
        command = [sys.executable, "-m", "launcher", *map(str, arguments), "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    run = tmp_path / "run"
    config = ROOT / "examples" / task / "run.yaml"
    launch("submit", config, f"output={run}", f"data.cache={tmp_path / 'cache'}")
    assert (run / "merged" / "config.json").exists()
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    scores = launch("evaluate", run)["metrics"]
    print(task, scores)
    assert scores["candidate"]["loss"] == pytest.approx(last["eval_loss"], abs=1e-4)
    assert scores["candidate"]["loss"] < scores["base"]["loss"]
