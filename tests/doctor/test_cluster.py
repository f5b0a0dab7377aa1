"""`doctor` passes on a sound cluster, and names what is wrong with others."""

import re
import signal
import sys
from pathlib import Path

import peft
import pytest
import torch

from launcher.doctor.report import NEEDS
from tests.testbed import wait_until

pytestmark = pytest.mark.slurm

AFTER_THE_SURVEY = list(NEEDS)[list(NEEDS).index("devices") :]


def jobs(cluster):
    return cluster.run("squeue", "--noheader", "--name=launcher-doctor", "--format=%i")


def test_a_sound_cluster_passes_and_nothing_is_left(doctor, cluster):
    slurm = {"nodes": 2, "time": "1-0", "interface": "ib0", "setup": ["export SITE=test"]}
    config = doctor.config(slurm=slurm, merge=True, evaluate=True)
    before = cluster.sent("node2", "ib0")
    python = (sys.executable, "-X", "importtime")
    checks = doctor(config, code=0, cluster=cluster, python=python)

    assert doctor.having("ok") == list(NEEDS)
    assert [node["name"] for node in doctor.report["nodes"]] == ["node1", "node2"]
    assert checks["rendezvous"]["figures"]["address"] == cluster.address("node1", "ib0")
    assert checks["all-reduce"]["figures"]["bytes_per_second"] > 0
    assert cluster.sent("node2", "ib0") - before > 5 * 2**24
    assert len(checks["kernels"]["figures"]["admitted"]) == 5
    job = cluster.job(doctor.report["job"])
    assert (job["JobState"], job["TimeLimit"], job["NumNodes"]) == ("COMPLETED", "00:10:00", "2")
    assert sorted(doctor.folder.rglob("*")) == [config, doctor.shared]
    imported = set(re.findall(r"\| +(\S+)$", doctor.said, re.MULTILINE))
    assert "launcher.doctor.queued" in imported
    assert not imported & {"torch", "transformers", "safetensors", "datasets", "pyarrow"}


@pytest.mark.parametrize(
    ("slurm", "setting"),
    [
        ({"interface": "hsn0"}, 'slurm.interface is "hsn0"'),
        pytest.param({"env": {"GLOO_SOCKET_IFNAME": "lo"}}, "GLOO_", marks=pytest.mark.slow),
    ],
)
def test_an_interface_that_the_nodes_lack_is_named(doctor, cluster, slurm, setting):
    checks = doctor(doctor.config(slurm={"nodes": 2} | slurm), code=1, cluster=cluster)
    assert doctor.having("failed") == ["interface"]
    assert doctor.having("not_run") == AFTER_THE_SURVEY
    assert setting in checks["interface"]["message"]
    fix = checks["interface"]["fix"]
    assert all(word in fix for word in ("slurm.interface", "eth0", "ib0"))
    assert "docker0" not in fix


@pytest.mark.slow
def test_an_interface_that_leads_nowhere_is_named(doctor, cluster):
    config = doctor.config(slurm={"nodes": 2, "interface": "docker0"})
    checks = doctor(config, code=1, cluster=cluster)
    [name] = doctor.having("failed")
    assert "docker0" in checks[name]["message"]
    assert "ib0" in checks[name]["fix"]
    assert checks["ddp"]["message"] == f"because {name} failed"


@pytest.mark.parametrize("node", ["node2", pytest.param("node1", marks=pytest.mark.slow)])
def test_a_folder_that_one_node_cannot_see_is_named(doctor, cluster, node):
    with cluster.replaced(node, doctor.shared):
        checks = doctor(doctor.config(slurm={"nodes": 2}), code=1, cluster=cluster)
    assert doctor.having("failed") == ["folder"]
    assert checks["folder"]["message"].startswith(f"{node} cannot see {doctor.shared}")
    assert "`output` on a file system that all nodes mount" in checks["folder"]["fix"]
    assert checks["merge"]["message"] == "because folder failed"


def test_different_versions_on_two_nodes_are_named(doctor, cluster):
    [installed] = Path(peft.__file__).parents[1].glob("peft-*.dist-info/METADATA")
    other = doctor.folder / "METADATA"
    other.write_text("Metadata-Version: 2.1\nName: peft\nVersion: 0.9.0\n")
    with cluster.replaced("node2", installed, by=other):
        checks = doctor(doctor.config(slurm={"nodes": 2}), code=1, cluster=cluster)
    assert doctor.having("failed") == ["versions"]
    assert (
        checks["versions"]["message"] == f"peft is {peft.__version__} on node1 and 0.9.0 on node2."
    )
    assert "slurm.python" in checks["versions"]["fix"]


@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs a CPU build")
def test_a_cpu_build_on_a_gpu_job_is_named(doctor, cluster):
    site = doctor.folder / "site.yaml"
    site.write_text("slurm: {gpus_per_node: 2}")
    checks = doctor(site, code=1, cluster=cluster)
    assert doctor.having("failed") == ["devices"]
    assert f"torch {torch.__version__} on node" in checks["devices"]["message"]
    assert "CPU build" in checks["devices"]["message"]
    assert "Install a CUDA or ROCm build" in checks["devices"]["fix"]


def test_a_failing_setup_line_is_named_and_no_secret_is_shown_or_kept(doctor, cluster):
    planted = ["in-the-config", "in-a-setup-line", "in-the-environment", "never-named"]
    setup = [
        f"export PHRASE={planted[1]}",
        'env; echo "$DOOR $PHRASE $ELSE"; no-such-module load cuda',
    ]
    config = doctor.config(slurm={"setup": setup, "env": {"DOOR": planted[0]}})
    env = {"ELSE": planted[2], "OTHER": planted[3]}
    checks = doctor(config, code=1, cluster=cluster, env=env)
    assert doctor.having("failed") == ["setup"]
    assert doctor.having("not_run") == list(NEEDS)[3:]
    line = config.read_text().splitlines().index(f"  - {setup[1]}") + 1
    assert f"Entry 2 of slurm.setup ({config}:{line}) failed" in checks["setup"]["message"]
    assert re.search("no-such-module: (command )?not found", checks["setup"]["message"])
    [log] = Path(doctor.report["logs"]).iterdir()
    assert "OTHER=" in log.read_text()
    assert not [word for word in planted if word in doctor.out + doctor.said + log.read_text()]


def test_ctrl_c_cancels_a_job_that_waits(doctor, cluster):
    config = doctor.config(slurm={"sbatch": {"hold": True}})
    process = doctor.start(config, cluster=cluster)
    assert "is queued" in process.stderr.readline()
    assert "waiting in the queue (JobHeldUser)" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert not jobs(cluster)
    assert not list(doctor.shared.iterdir())


@pytest.mark.slow
def test_a_signal_cancels_a_job_that_runs(doctor, cluster):
    process = doctor.start(doctor.config(slurm={"nodes": 2}), cluster=cluster)
    wait_until(lambda: list(doctor.shared.glob("*/state/attempts/1/heartbeat-1.json")), "a rank")
    process.terminate()
    process.communicate(timeout=90)
    assert not jobs(cluster)
    assert not list(doctor.shared.iterdir())


@pytest.mark.slow
def test_it_does_not_wait_in_the_queue_for_ever(doctor, cluster):
    config = doctor.config(slurm={"sbatch": {"hold": True}})
    checks = doctor(config, "--queue-timeout=3s", code=1, cluster=cluster)
    assert "did not start within 0:00:03 (JobHeldUser)" in checks["setup"]["message"]
    assert not jobs(cluster)


@pytest.mark.slow
def test_a_side_job_that_slurm_refuses_is_named_and_so_is_a_wrong_interpreter(doctor, cluster):
    slurm = {"side_jobs": {"partition": "nowhere"}, "python": "/no/such/python"}
    checks = doctor(doctor.config(slurm=slurm, merge=True), code=1, cluster=cluster)
    assert doctor.having("failed") == ["request", "python"]
    assert "side_jobs" in checks["request"]["message"]
    assert "/no/such/python" in checks["python"]["message"]


@pytest.mark.slow
def test_a_job_that_slurm_refuses_runs_nothing(doctor, cluster):
    checks = doctor(doctor.config(slurm={"partition": "nowhere"}), code=1, cluster=cluster)
    assert "slurm.partition" in checks["request"]["message"]
    assert doctor.having("not_run") == list(NEEDS)[2:]
    assert not list(doctor.shared.iterdir())


@pytest.mark.slow
def test_a_disk_without_flock_is_no_failure(doctor, cluster, failing_flock):
    slurm = {"nodes": 2, "env": failing_flock(524), "interface": "hsn0"}  # which ends it early
    checks = doctor(doctor.config(slurm=slurm), code=1, cluster=cluster)
    assert checks["locks"]["status"] == "ok"
    assert "Lease files stand in for flock on node1 and node2" in checks["locks"]["message"]


@pytest.mark.slow
def test_its_job_is_followed_to_the_cluster_that_a_variable_names(doctor, new_cluster):
    cluster = new_cluster(sister="other")
    held = ("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    others = {cluster.run(*held).strip().partition(";")[0] for _ in range(10)}
    config = doctor.config(slurm={"sbatch": {"hold": True}})
    doctor(config, "--queue-timeout=1s", code=1, cluster=cluster, env={"SLURM_CLUSTERS": "other"})
    assert doctor.report["job"] in others
    assert set(cluster.run("squeue", "--noheader", "--format=%i").split()) == others
    assert not jobs(cluster.sister)
