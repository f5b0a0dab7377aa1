import subprocess

import psutil
import pytest

from tests.driver import Run
from tests.training.runs import in_tensorboard

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.ranks]


def test_withheld_variables_reach_a_requeued_and_a_resubmitted_job(tmp_path, llama, cluster):
    env = {"DOOR": "hunter2 $x", "ALERTS": "http://127.0.0.1:9/hunter2", "NCCL_DEBUG": "WARN"}
    slurm = {"partition": "batch", "cpus_per_task": 1, "env": env, "setup": ["export DOOR=other"]}
    run = Run(tmp_path, llama, cluster, 3000, slurm=slurm, trackers={"use": "tensorboard"})

    def has_them(attempt):
        run.wait_for_training(attempt)
        return env.items() <= psutil.Process(run.pid(0)).environ().items()

    def stop():
        run.cli("cancel", run.path)
        run.wait(lambda: not cluster.run("squeue", "--noheader").strip(), "the job to end")

    run.submit()
    assert has_them(1)
    run.preempt()
    assert has_them(2)
    stop()
    run.cli("submit", run.path / "config.yaml")
    assert has_them(3)
    stop()
    run.cli("report", run.path)
    assert subprocess.run(["grep", "-r", "hunter2", run.path]).returncode == 1
    assert "NCCL_DEBUG: WARN" in (run.path / "config.yaml").read_text()
    assert [step for step, _ in in_tensorboard(run)] == list(range(1, run.step() + 1))
