"""A stored id is acted on only if the job is the run's. The cluster is real in every test."""

import json
import os
import shutil
import sys
import time

import pytest

from launcher.runs.attempts import Mailbox
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Topology
from launcher.runs.records import Attempt, StageRecord
from launcher.stages import cancelling
from launcher.stages.status import status
from launcher.stages.stored_jobs import CannotTell, StoredJobs
from tests.driver import Run
from tests.release import unpacked
from tests.runs.recorded import command
from tests.stages.queued import job_of, with_only_ids
from tests.testbed import wait_until

pytestmark = pytest.mark.slurm

HELD = {"sbatch": {"hold": True}}
either_release = pytest.mark.parametrize(
    "age", [lambda run: run, with_only_ids], ids=["now", "ids"]
)


def copy_of(run):
    return RunFolder(shutil.copytree(run.path, run.path.with_name("copy")))


def waiting(cluster):
    return sorted(cluster.run("squeue", "--noheader", "--format=%i").split())


def training(run, silent_for):
    layout = Topology(nodes=1, ranks_per_node=1, gpus=False)
    attempt = Attempt(number=1, job=job_of(run), layout=layout, nodes=["node1"], from_step=0)
    run.write("train", StageRecord(state="running", attempts=[attempt]))
    (mailbox := Mailbox.of(run, 1)).open(attempt)
    os.utime(mailbox.path, (time.time() - silent_for,) * 2)


def assert_cannot_tell(run, why):
    now = status(run)
    assert now.active and "cannot tell" in now.reason
    assert why in now.warnings[-1] and "cancel --force" in now.warnings[-1]
    with pytest.raises(CannotTell, match=why):
        cancelling.cancel(run)
    assert not run.is_cancelled()


def test_commands_on_a_copy_or_after_a_rebuild_touch_no_other_job(tmp_path, llama, new_cluster):
    cluster = new_cluster()
    run = Run(tmp_path, llama, cluster, slurm=HELD, merge=True)
    run.submit()
    ids, copy = sorted(run.jobs().values()), copy_of(run)
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}

    said = json.loads(run.cli("cancel", copy.path, "--json"))
    assert (said["state"], waiting(cluster)) == ("stopped", ids)
    assert f"copy of {run.path}" in said["reason"] and str(copy.config_file) in said["advice"]
    assert json.loads(run.cli("submit", copy.config_file, "--json"))["run"] == str(copy.path)
    assert waiting(cluster) == sorted([*ids, *copy.submission().jobs.values()])
    assert before == {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}

    cluster.rebuild()
    # The check's trial submissions use up ids too.
    names = {int(job): f"run-{stage}" for stage, job in run.jobs().items()}
    for number in range(1, max(names) + 1):
        run.sbatch("--hold", f"--job-name={names.get(number, 'other')}", "--wrap=true")
    assert set(ids) <= set(others := waiting(cluster))
    assert json.loads(run.cli("cancel", run.path, "--json"))["state"] == "stopped"
    assert run.submit()["state"] == "pending"
    run.cli("cancel", run.path)
    assert waiting(cluster) == others


@pytest.mark.slow
@pytest.mark.ranks
def test_training_goes_on_when_its_copy_is_cancelled(tmp_path, llama, cluster):
    run = Run(tmp_path, llama, cluster, slurm={"cpus_per_task": 1}, merge=True)
    run.submit()
    run.wait_for_training(1)
    run.start("cp", "-a", run.path, "copy").communicate()
    assert run.state() == "running"
    assert json.loads(run.cli("cancel", "copy", "--json"))["state"] == "stopped"
    run.wait_for_end("merge")
    assert len(run.attempts()) == 1


@pytest.mark.slow
def test_jobs_of_the_last_release_are_known_by_their_logs(tmp_path, llama, cluster):
    run = Run(tmp_path, llama, cluster, slurm=HELD, merge=True)
    run.submit(env={"PYTHONPATH": str(unpacked(tmp_path))})
    assert RunFolder(run.path).submission().origin is None
    run.cli("cancel", copy_of(run).path)
    assert waiting(cluster) == sorted(run.jobs().values())
    assert run.status()["reason"].startswith("JobHeld")
    run.cli("cancel", run.path)
    assert not waiting(cluster)


@either_release
def test_only_the_original_cancels_its_jobs(login, cluster, age):
    run = age(login.to(cluster).queued(stages=("train", "merge")))
    assert cancelling.cancel(copy_of(run)).state == "stopped"
    assert len(waiting(cluster)) == 2
    (link := run.path.with_name("link")).symlink_to(run.path)
    assert cancelling.cancel(RunFolder(link)).reason == "cancelled"
    assert not waiting(cluster)


def test_a_renamed_run_keeps_its_jobs_and_its_copy_cannot_tell(login, cluster):
    run = login.to(cluster).queued()
    copy, moved = copy_of(run), RunFolder(run.path.rename(run.path.with_name("moved")))
    assert_cannot_tell(copy, f"it was queued for {run.path}")
    assert cancelling.cancel(copy, force=True).state == "stopped"
    assert login.state(job_of(moved)) == "PENDING"
    cancelling.cancel(moved)
    assert login.state(job_of(moved)) == "CANCELLED"


@pytest.mark.parametrize(("change", "why"), [("JobName=x", "now called x"), ("StdOut=/x", "to /x")])
def test_a_job_that_was_changed_is_neither_cancelled_nor_gone(login, cluster, change, why):
    run = login.to(cluster).queued()
    cluster.run("scontrol", "update", f"JobId={job_of(run)}", change)
    assert_cannot_tell(run, why)
    cancelling.withdraw_waiting_jobs(run)
    assert login.state(job_of(run)) == "PENDING"
    cluster.run("scancel", job_of(run))
    assert status(run, strict=True).state == "stopped"


def test_a_rebuilt_cluster_has_none_of_the_runs_jobs(login, new_cluster):
    login.to(cluster := new_cluster())
    runs = [login.borrowing(login.sbatch("--hold")), with_only_ids(login.queued("old"))]
    time.sleep(1)  # Slurm counts a job's time of submission in seconds.
    cluster.rebuild()
    others = [login.sbatch("--hold"), login.sbatch("--hold", "--job-name=old-train")]
    assert others == list(map(job_of, runs))
    assert [cancelling.cancel(run).state for run in runs] == ["stopped"] * 2
    assert waiting(cluster) == others


def test_the_users_own_job_is_cancelled_only_while_it_waits(login, cluster):
    array = login.to(cluster).sbatch("--array=1-2")
    wait_until(lambda: cluster.run("squeue", "-h", "-o%T").split() == ["RUNNING"] * 2, "both")
    run = login.borrowing(array)  # The last element has the id of the whole array.
    cancelling.cancel(run, patience=0)
    assert login.state(f"{array}_2") == "RUNNING"
    time.sleep(1)
    cluster.run("scontrol", "requeuehold", f"{array}_2")
    login.await_state(f"{array}_2", "PENDING")
    assert cancelling.cancel(run).state == "stopped"
    assert waiting(cluster) == [f"{array}_1"]


def test_a_colleague_cannot_tell_where_jobs_are_private(llama, new_cluster):
    cluster = new_cluster(settings={"PrivateData": "jobs"})
    run = Run(cluster.folder / "shared", llama, cluster, slurm=HELD)
    run.submit()
    launcher = (sys.executable, "-m", "launcher")
    now = json.loads(cluster.run(*launcher, "status", run.path, "--json", user="nobody"))
    assert now["state"] == "pending" and "it belongs to root" in now["warnings"][-1]
    for words in (["cancel", run.path], ["submit", run.config, "--restart"]):
        with pytest.raises(AssertionError, match="Cannot tell whether job"):
            cluster.run(*launcher, *words, user="nobody")
    assert waiting(cluster) == list(run.jobs().values())
    assert not RunFolder(run.path).is_cancelled()


def test_a_run_of_another_cluster_ends_by_force_once_it_is_silent(login, new_cluster):
    run = login.to(new_cluster(settings={"ClusterName": "far"})).queued()
    far = login.cluster
    login.to(new_cluster())
    assert login.sbatch("--hold", "--job-name=run-train") == job_of(run)
    assert_cannot_tell(run, "on the cluster far, which cannot be reached from test")

    training(run, silent_for=5)
    assert cancelling.cancel(run, patience=0, force=True).state == "running"
    run.cancel_marker.unlink()
    training(run, silent_for=7200)
    assert_cannot_tell(run, "last heartbeat is 2:00:0")
    command("cancel", run.path, "--force")
    assert status(run, strict=True).state == "stopped"
    assert waiting(far) == waiting(login.cluster) == [job_of(run)]


def test_heartbeats_speak_for_a_job_whose_cluster_is_not_known(login, new_cluster):
    run = with_only_ids(login.to(new_cluster()).queued())
    login.to(new_cluster())
    training(run, silent_for=5)
    assert_cannot_tell(run, "its ranks were just at work")
    training(run, silent_for=600)
    assert status(run, strict=True).state == "failed"


def test_without_slurm_nothing_can_be_told(login, cluster, monkeypatch):
    run = login.to(cluster).queued()
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(run.path))
        assert_cannot_tell(run, "squeue is not on the PATH")


def test_a_job_knows_whether_it_is_the_runs(login, cluster, monkeypatch):
    job = login.to(cluster).sbatch("--hold", "--job-name=mine")
    run = login.borrowing(job)
    own = {"JOB_ID": job, "CLUSTER_NAME": "test", "JOB_NAME": "mine", "JOB_UID": str(os.getuid())}
    for name, value in own.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert StoredJobs.of(run).is_this_job(job)
    assert not StoredJobs.of(copy_of(run)).is_this_job(job)
    for name in own:
        with monkeypatch.context() as patch:
            patch.setenv(f"SLURM_{name}", "12345")
            assert not StoredJobs.of(run).is_this_job(job)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("by_variable", [False, True])
def test_a_run_on_a_sister_cluster_is_followed_there(tmp_path, llama, new_cluster, by_variable):
    cluster = new_cluster(sister="other")
    run = Run(tmp_path, llama, cluster, steps=2, slurm={"cpus_per_task": 1}, merge=True)
    chosen = [] if by_variable else ["slurm.cluster=other"]
    env = {"SLURM_CLUSTERS": "other" if by_variable else "test"}
    others = [run.sbatch("--hold", "--wrap=true") for _ in range(2)]
    run.submit(*chosen, "slurm.sbatch.hold=true", env=env)
    assert waiting(cluster.sister) == sorted(run.jobs().values())
    assert run.status()["reason"].startswith("JobHeld")
    run.cli("cancel", run.path)
    assert (waiting(cluster), waiting(cluster.sister)) == (others, [])
    if by_variable:
        assert run.submit("--wait", env=env)["state"] == "completed"
        assert cluster.sister.job(run.jobs()["merge"])["JobName"] == "run-merge"
