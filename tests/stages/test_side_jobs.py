"""The stages around training, under a site's rules and with what Slurm does to their jobs."""

import json
import signal
import sys

import psutil
import pytest

from tests.driver import ROOT, Run
from tests.testbed import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.ranks]

STAGES = ("train", "merge", "evaluate")
ALL = {"steps": 2, "merge": True, "evaluate": {"generate": 0}}

# Notes what it starts. While the file `slow` is there, a step only sleeps.
WRAPPER = """
here=$(dirname "$0")
echo "$SLURM_JOB_ID $*" >> "$here/calls"
case "$*" in *stages.step*) [ -e "$here/slow" ] && exec "$1" -c '
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_DFL)
with open(sys.argv[1], "a") as file:
    print(os.getpid(), file=file)
time.sleep(600)' "$here/slow";; esac
exec "$@"
"""


def wrapped(folder):
    (folder / "wrapper").write_text(WRAPPER)
    return ["sh", str(folder / "wrapper"), sys.executable]


def sleepers(run, count):
    """The pids of the steps that have slept so far, once they are that many."""
    file = run.config.with_name("slow")
    run.wait(lambda: len(file.read_text().split()) >= count, f"step number {count}")
    return [int(pid) for pid in file.read_text().split()]


def drained(cluster):
    wait_until(lambda: not cluster.run("squeue", "--noheader"), "the jobs to leave")


def assert_all_done(run):
    now = run.status()
    assert [(one["name"], one["state"]) for one in now["stages"]] == [
        (name, "completed") for name in STAGES
    ]
    assert (run.path / "merged" / "config.json").exists()
    assert "candidate: loss" in (run.path / "logs" / "evaluate.log").read_text()


@pytest.mark.slow
def test_inline_stages_share_the_train_job_and_its_python(tmp_path, llama, cluster):
    slurm = {"side_jobs": "inline", "python": wrapped(tmp_path), "nodes": 1}
    slurm["srun"] = [f"--error={tmp_path}/elsewhere"]  # The step still says that it is done.
    run = Run(tmp_path, llama, cluster, steps=2, slurm=slurm, merge=True)
    assert run.submit("--wait")["state"] == "completed"
    job = run.jobs()["train"]
    assert run.jobs() == {"train": job, "merge": job}
    calls = (tmp_path / "calls").read_text().splitlines()
    assert f"{job} {sys.executable} -u -m launcher.stages.step {run.path} merge" in calls
    assert "Merged into" in (run.path / "logs" / "merge.log").read_text()

    drained(cluster)
    logs = {name: (run.path / "state" / f"{name}.json").read_text() for name in run.jobs()}
    cluster.run("scontrol", "requeue", job)
    drained(cluster)
    assert (cluster.job(job)["JobState"], cluster.job(job)["Restarts"]) == ("COMPLETED", "1")
    assert (tmp_path / "calls").read_text().splitlines() == calls
    assert logs == {name: (run.path / "state" / f"{name}.json").read_text() for name in logs}


@pytest.mark.slow
def test_all_stages_complete_under_a_qos_of_one_job(tmp_path, llama, new_cluster):
    cluster = new_cluster(qos={"normal": "MaxSubmitJobsPerUser=1"})
    run = Run(tmp_path, llama, cluster, slurm={}, **ALL)
    said = run.submit("--wait")
    assert_all_done(run)
    assert len(set(run.jobs().values())) == 1
    assert [one for one in said["warnings"] if "slurm.side_jobs=inline" in one]


@pytest.mark.slow
def test_all_stages_complete_under_a_qos_that_demands_gpus(tmp_path, llama, new_cluster):
    cluster = new_cluster(qos={"normal": "MinTRESPerJob=gres/gpu=1 Flags=DenyOnLimit"})
    # The cluster's GPUs are not real, so training holds one without computing on it.
    slurm = {"sbatch": {"tres-per-task": "gres/gpu=1"}}
    run = Run(tmp_path, llama, cluster, slurm=slurm, **ALL)
    refusal = run.cli("check", run.config, code=2)
    assert "slurm.side_jobs.gpus_per_node: the cluster refuses the merge job" in refusal

    run.submit("--wait", "slurm.side_jobs.gpus_per_node=1")
    assert_all_done(run)
    assert len(set(run.jobs().values())) == 3
    assert all("gres/gpu=1" in cluster.job(job)["ReqTRES"] for job in run.jobs().values())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["CANCEL", "REQUEUE"])
def test_preempted_stages_come_back_and_none_waits_for_a_finished_job(
    tmp_path, llama, new_cluster, mode
):
    cluster = new_cluster(preempt_mode=mode)
    (tmp_path / "slow").touch()
    slurm = {"python": wrapped(tmp_path), "sbatch": {"nodelist": "node1"}}
    run = Run(tmp_path, llama, cluster, steps=40, slurm=slurm, merge=True)
    run.submit()
    jobs = run.jobs()
    run.wait_for_training(1)
    run.preempt()
    run.wait(lambda: len(run.attempts()) == 2, "the second attempt")
    # If Slurm queues the finished job once more, that cannot start.
    cluster.run("scontrol", "update", "NodeName=node1", "State=DRAIN", "Reason=test")
    sleepers(run, 1)
    cluster.run("scontrol", "update", "NodeName=node1", "State=RESUME")
    assert [a["fault"] and a["fault"]["message"] for a in run.attempts()] == ["preempted", None]

    run.preempt()
    pid = sleepers(run, 2)[-1]
    assert cluster.job(jobs["merge"])["Restarts"] == "1"

    (tmp_path / "slow").unlink()
    psutil.Process(pid).send_signal(signal.SIGKILL)
    run.wait_for_end("merge")
    drained(cluster)
    assert run.status()["state"] == "completed"
    assert "merge was interrupted" in run.logs()
    assert len(run.attempts()) == 2


@pytest.mark.slow
def test_preemption_without_a_grace_time_is_told_from_scancel(tmp_path, llama, new_cluster):
    partitions = {
        "batch": "Nodes=ALL Default=YES PriorityTier=1 GraceTime=0",
        "urgent": "Nodes=ALL PriorityTier=9",
    }
    cluster = new_cluster(preempt_mode="CANCEL", partitions=partitions)
    (tmp_path / "slow").touch()
    slurm = {"python": wrapped(tmp_path)}
    run = Run(tmp_path, llama, cluster, slurm=slurm, **ALL | {"steps": 40})
    run.submit()
    jobs = run.jobs()
    run.wait_for_training(1)
    run.preempt()
    sleepers(run, 1)
    run.preempt()
    sleepers(run, 2)
    assert [cluster.job(jobs[stage])["Restarts"] for stage in STAGES] == ["1", "1", "0"]

    cluster.run("scancel", jobs["merge"])
    drained(cluster)
    assert [cluster.job(jobs[stage])["JobState"] for stage in STAGES[1:]] == ["CANCELLED"] * 2
    now = run.status()
    assert (now["state"], now["stage"], now["reason"]) == ("stopped", "merge", "cancelled")


@pytest.mark.slow
def test_an_inline_stage_goes_on_after_the_time_limit(tmp_path, llama, cluster):
    (tmp_path / "slow").touch()
    late = 'test -z "$SLURM_JOB_ID" -o -n "$SLURM_RESTART_COUNT" || sleep 30'
    slurm = {"side_jobs": "inline", "python": wrapped(tmp_path), "time": "2m", "setup": [late]}
    run = Run(tmp_path, llama, cluster, steps=2, slurm=slurm, merge=True)
    run.submit()
    sleepers(run, 1)
    (tmp_path / "slow").unlink()
    run.wait_for_end("merge")
    assert cluster.job(run.jobs()["merge"])["Restarts"] == "1"
    assert len(run.attempts()) == 1


@pytest.mark.slow
def test_later_jobs_end_quietly_when_training_dies_without_a_word(tmp_path, llama, cluster):
    run = Run(tmp_path, llama, cluster, slurm={"setup": ["test -z $SLURM_JOB_NAME"]}, **ALL)
    run.submit("slurm.side_jobs.setup=[]")
    drained(cluster)
    jobs = run.jobs()
    assert [cluster.job(jobs[s])["JobState"] for s in STAGES] == ["FAILED", *["CANCELLED"] * 2]
    assert run.state() == "failed"  # The merge's job has written it down.
    now = run.status()
    assert "entry 1 of slurm.setup failed" in now["error"]
    assert [one["reason"] for one in now["stages"][1:]] == ["train did not finish"] * 2


INTERNAL_PARTITION = """
function slurm_job_submit(job, partitions, uid)
  if job.partition ~= nil or (job.comment == nil and %s) then
    slurm.log_user("that is not a queue of this site")
    return slurm.ERROR
  end
  job.partition = "batch"
  return slurm.SUCCESS
end
"""


@pytest.mark.slow
@pytest.mark.parametrize("takes_none", [False, True])
def test_chain_does_not_ask_for_what_a_filter_chose(tmp_path, llama, new_cluster, takes_none):
    cluster = new_cluster(job_submit=INTERNAL_PARTITION % json.dumps(takes_none))
    run = Run(tmp_path, llama, cluster, steps=2)
    job = run.sbatch(
        "--comment=mine", "--nodes=1", ROOT / "slurm" / "train_then_merge.sbatch", run.config
    )
    run.wait_for_end("merge")
    assert (run.jobs()["merge"] == job) == takes_none
    assert any("no merge job could" in one for one in run.status()["warnings"]) == takes_none


@pytest.mark.slow
def test_under_torchrun_the_merge_needs_no_srun(tmp_path, llama, cluster):
    run = Run(tmp_path, llama, cluster, steps=2, merge=True)
    as_in_an_image = "env PATH=/usr/bin:/bin GLOO_SOCKET_IFNAME=lo"
    torchrun = f"{sys.executable} -m torch.distributed.run --master-addr=127.0.0.1"
    run.sbatch(f"--wrap=srun {as_in_an_image} {torchrun} -m launcher run {run.config}")
    drained(cluster)
    now = run.status()
    assert (now["state"], now["stage"], now["error"]) == ("completed", "merge", None)
