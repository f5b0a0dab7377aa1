"""Runs that a login node without torch submits to the test cluster."""

import shutil
import sys

import psutil
import pytest

from tests import tiny
from tests.containers.conftest import LoginRun, runtime
from tests.driver import ROOT
from tests.testbed import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.ranks]

TRANSFORM = """
import torch

def keep(row):
    return row if torch.tensor(True) else None
"""


def test_login_node_without_torch_trains_and_merges(tmp_path, small, llama, cluster):
    site = runtime(tmp_path / "image")
    (tmp_path / "image" / "only_there.py").write_text(TRANSFORM)
    sections = {"data": {"transform": "only_there:keep"}, "trackers": {"use": ["tensorboard"]}}
    run = LoginRun(small, tmp_path, llama, cluster, steps=3, slurm=site, merge=True, **sections)

    (tmp_path / "wrong.yaml").write_text("extends: run.yaml\ndata: {eval: absent.jsonl}\n")
    assert "wrong.yaml:2: data.eval" in run.cli("check", "wrong.yaml", code=2)

    ended = run.submit("--wait")
    assert ended["state"] == "completed"
    assert not [warning for warning in ended["warnings"] if "tensorboard" in warning]
    assert (run.path / "merged" / "model.safetensors").exists()
    assert b"train/loss" in next(run.path.glob("tensorboard/events.*")).read_bytes()

    before = (tmp_path / "image" / "calls").read_text()
    assert run.status()["state"] == "completed"
    assert "step 3" in run.cli("logs", run.path)
    assert "needs matplotlib" in run.cli("report", run.path, code=2)
    assert "--config" in run.cli("merge", run.path, "--output", "elsewhere", code=2)
    assert "needs torch" in run.cli("evaluate", run.path, "slurm=null", code=2)
    assert (tmp_path / "image" / "calls").read_text() == before


@pytest.mark.slow
def test_small_install_cancels_resumes_merges_and_evaluates(
    tmp_path, small, llama, cluster, undisturbed
):
    site = runtime(tmp_path / "image") | {"side_jobs": "inline"}
    run = LoginRun(small, tmp_path, llama, cluster, slurm=site, merge=True)
    run.submit()
    run.wait_for_training(1)
    assert run.json("cancel", run.path)["state"] == "stopped"
    assert (run.path / "checkpoints" / f"step-{run.step()}").exists()

    run.submit("slurm.sbatch.hold=true")
    shutil.rmtree(tmp_path / "cache")
    cluster.run("scontrol", "release", run.jobs()["train"])
    run.wait_for_end("merge")
    run.assert_ends_like(undisturbed)
    assert len(set(run.jobs().values())) == 1

    run.cli("merge", run.path, "--output", "again", "--config", run.config, "--wait")
    assert (tmp_path / "again" / "model.safetensors").exists()
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.rows(4, seed=2))
    overrides = f"data.eval={other}", "evaluate.generate=0", "slurm.sbatch.hold=false"
    scores = run.json("evaluate", run.path, *overrides)
    assert scores["rows"] == 4
    assert scores["metrics"]["candidate"]["loss"] < scores["metrics"]["base"]["loss"]


@pytest.mark.slow
def test_small_install_keeps_a_series(tmp_path, small, llama, cluster):
    import pyarrow
    import pyarrow.parquet

    (tmp_path / "rows").mkdir()
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(tiny.rows(40)), tmp_path / "rows" / "train.parquet"
    )
    sections = {
        "data": {"train": "rows", "eval": None, "eval_size": 8},
        "train": {"learning_rate": 5e-3},
        "evaluate": {"generate": 0},
        "retrain": {"gate": {"min_rows": 5}},
    }
    site = runtime(tmp_path / "image")
    run = LoginRun(small, tmp_path, llama, cluster, steps=10, slurm=site, **sections)
    run.cli("retrain", run.config, "--wait")
    assert (run.path / "current").resolve().name == "run-0001"
    assert "Nothing has changed" in run.cli("retrain", run.config)
    assert str(small) in run.cli("schedule", run.config, "--cron", "0 2 * * *")
    run.cli("rollback", run.path)


@pytest.mark.slow
def test_small_install_runs_in_its_users_allocation(tmp_path, small, llama, cluster):
    python = ["env", f"PYTHONPATH={ROOT}", sys.executable]
    run = LoginRun(small, tmp_path, llama, cluster, steps=2, slurm={"python": python}, merge=True)
    run.sbatch("--wait", f"--wrap={small} -m launcher run {run.config}")
    assert run.status()["state"] == "completed"
    assert (run.path / "merged" / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["REQUEUE", "CANCEL"])
def test_two_nodes_in_an_image_outlive_preemption(
    tmp_path, small, llama, new_cluster, apptainer, undisturbed, mode
):
    cluster = new_cluster(version="24.11", preempt_mode=mode)
    python = [*apptainer.prefix, "env", f"PYTHONPATH={ROOT}", sys.executable]
    site = {"nodes": 2, "partition": "batch", "cpus_per_task": 1, "python": python}
    run = LoginRun(small, tmp_path, llama, cluster, slurm=site, merge=True)
    assert run.start(small, "-c", "import torch").wait() == 1

    refusal = run.cli("check", run.config, "data.eval=/usr/share/doc", code=2)
    assert "data.eval: slurm.python does not see /usr/share/doc" in refusal

    run.submit()
    run.wait_for_training(1, steps=5)
    for rank in (0, 1):
        variables = psutil.Process(run.pid(rank)).environ()
        assert variables["APPTAINER_CONTAINER"] == str(apptainer.image)
    run.preempt()
    run.wait(lambda: run.state() == "pending", "the requeue")
    reached = run.step()

    run.wait_for_end("merge")
    run.assert_ends_like(undisturbed)
    print(f"{mode}: preempted at step {reached}, {run.distance_from(undisturbed):.1e} off")
    first, second = run.attempts()
    assert first["fault"]["message"] == "preempted"
    assert first["nodes"] == second["nodes"] == ["node1", "node2"]
    assert 0 < second["from_step"] == reached < run.steps
    wait_until(lambda: not cluster.run("squeue", "--noheader"), "the jobs to end")
    assert run.status()["state"] == "completed"
    assert (run.path / "merged" / "model.safetensors").exists()
