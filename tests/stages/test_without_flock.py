"""Whole runs on a file system whose `flock` fails."""

import errno
import json

import pytest

from launcher import leases
from tests.driver import ROOT, Run
from tests.series.team import SLURM, Team

pytestmark = [pytest.mark.slurm, pytest.mark.ranks]
slow = pytest.mark.slow


def assert_completed_with_a_warning(run, number):
    now = run.status()
    assert {stage["name"]: stage["state"] for stage in now["stages"]}.items() >= {
        ("train", "completed"),
        ("merge", "completed"),
        ("evaluate", "completed"),
    }
    (warning,) = (text for text in now["warnings"] if "locks" in text)
    assert f"flock fails with error {number}" in warning
    assert not list(run.config.parent.rglob(f"*{leases.SUFFIX}"))


@pytest.mark.slow
def test_train_merge_and_evaluate_complete_where_only_the_login_node_has_flock(
    tmp_path, llama, cluster, failing_flock
):
    slurm = {"cpus_per_task": 1, "env": failing_flock(524)}
    run = Run(tmp_path, llama, cluster, steps=2, slurm=slurm, merge=True, evaluate={})
    run.submit("--wait")
    assert_completed_with_a_warning(run, 524)


@slow
def test_run_tokenizes_and_completes_in_the_users_allocation(
    tmp_path, llama, cluster, failing_flock
):
    run = Run(tmp_path, llama, cluster, steps=2, merge=True, evaluate={})
    run.environment |= failing_flock(errno.ENOLCK)
    script = ROOT / "slurm" / "train_accelerate.sbatch"
    run.sbatch("--wait", "--nodes=1", "--ntasks-per-node=1", script, run.config, "engine.type=ddp")
    assert_completed_with_a_warning(run, errno.ENOLCK)


@slow
def test_two_hosts_that_prepare_and_submit_at_once_start_one_run(
    tmp_path, llama, cluster, failing_flock
):
    run = Run(tmp_path, llama, cluster, slurm={"sbatch": {"begin": "now+1hour"}}, merge=True)
    run.environment |= failing_flock(errno.ENOSYS)
    for command in ("prepare", "submit"):
        for racing in [run.launch(command, run.config, host=host) for host in ("login", "node1")]:
            run.finish(racing)
        assert len([path for path in (tmp_path / "cache").iterdir() if path.is_dir()]) == 1
    queued = cluster.run("squeue", "--noheader", "--format=%i").split()
    assert sorted(queued) == sorted(run.jobs().values())


@slow
def test_cron_ticks_on_two_hosts_start_one_run(tmp_path, llama, cluster, failing_flock):
    team = Team(tmp_path, llama, cluster, slurm=SLURM | {"sbatch": {"begin": "now+1hour"}})
    team.environment = team.environment | failing_flock(524)
    hosts = ("login", "login", "node1")
    ticks = [team.launch("retrain", team.config, "--json", host=host) for host in hosts]
    actions = [json.loads(team.finish(tick))["action"] for tick in ticks]
    assert sorted(actions) == ["started", "under way", "under way"]
    assert len(team.history()) == 1
