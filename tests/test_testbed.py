"""The launcher on each version of Slurm, and the test cluster's own rules."""

import errno
import os
import subprocess
import sys

import pytest

from tests import testbed
from tests.driver import Run

pytestmark = pytest.mark.slurm


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("version", testbed.VERSIONS)
def test_two_nodes_train_and_merge_on_each_version(tmp_path, llama, new_cluster, version):
    cluster = new_cluster(version=version)
    found = cluster.run("sbatch", "--version").split()[-1]
    assert found > "25" if version == "newest" else found.startswith(version)
    plain = Run(tmp_path / "plain", llama, steps=5)
    plain.submit()
    run = Run(tmp_path / "queued", llama, cluster, 5, slurm={"nodes": 2}, merge=True)
    assert run.submit("--wait")["state"] == "completed"
    run.assert_ends_like(plain)
    assert run.attempts()[0]["nodes"] == ["node1", "node2"]
    assert (run.path / "merged" / "model.safetensors").exists()


def test_jobs_find_the_clusters_slurm_behind_what_a_test_puts_in_front(cluster, monkeypatch):
    monkeypatch.setenv("PATH", "/in/front:/usr/sbin:/usr/bin")
    path = cluster.run("srun", "printenv", "PATH")
    assert path == f"/in/front:{cluster.folder}/commands:/usr/sbin:/usr/bin"


def test_one_node_sees_another_folder_for_a_while(tmp_path, cluster):
    (tmp_path / "file").touch()
    look = ("srun", "--nodes=2", "sh", "-c", f"test -e {tmp_path}/file || hostname")
    with cluster.replaced("node2", tmp_path):
        assert cluster.run(*look) == "node2"
    assert cluster.run(*look) == ""


def test_flock_fails_as_asked(failing_flock):
    done = subprocess.run(
        [sys.executable, "-c", "import fcntl; fcntl.flock(1, fcntl.LOCK_EX)"],
        env=os.environ | failing_flock(errno.ENOLCK),
        capture_output=True,
        text=True,
    )
    assert f"[Errno {errno.ENOLCK}]" in done.stderr


@pytest.mark.slow
def test_limits_hold_from_the_start(new_cluster):
    cluster = new_cluster(qos={"normal": testbed.ONE_JOB, "gpu": testbed.GPU_ONLY})
    held = ("sbatch", "--hold", "--output=/dev/null", "--wrap=true")
    cluster.run(*held)
    with pytest.raises(AssertionError, match="QOSMaxSubmitJobPerUserLimit"):
        cluster.run(*held)
    with pytest.raises(AssertionError, match="QOSMinGRES"):
        cluster.run(*held, "--qos=gpu")
    cluster.run(*held, "--qos=gpu", "--gres=gpu:1")
