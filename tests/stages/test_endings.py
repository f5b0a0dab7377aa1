"""Why a job died that left no record, also after the controller has forgotten it."""

import pytest

from launcher.stages.status import status
from tests.stages.queued import job_of

pytestmark = pytest.mark.slurm

FORGETFUL = {"MinJobAge": "2"}
OOM = (
    "slurmstepd: error: Detected 1 {} in StepId={}.0. Some of the step tasks have been OOM Killed."
)


def test_the_log_tells_what_the_controller_has_forgotten(login, new_cluster):
    login.to(cluster := new_cluster(settings=FORGETFUL))
    runs = {
        "cancelled": login.queued("cancelled", script="sleep 600"),
        # The test cluster has no cgroups, so these two say what slurmstepd would.
        "memory": login.queued(
            "memory", script="echo " + OOM.format("oom_kill event", "$SLURM_JOB_ID")
        ),
        "another's": login.queued("other", script="echo " + OOM.format("oom-kill event", "77")),
    }
    login.await_state(job_of(runs["cancelled"]), "RUNNING")
    cluster.run("scancel", job_of(runs["cancelled"]))
    for run in runs.values():
        login.await_forgetting(job_of(run))
    login.calls()
    assert status(runs["cancelled"]).reason == "cancelled"
    assert login.calls() == ["squeue", "scontrol", "sacct"]
    assert status(runs["cancelled"]).state == "stopped"
    assert not login.calls()
    assert status(runs["memory"]).advice.startswith("Raise memory under slurm")
    assert status(runs["another's"]).error == "the train stage ended without a word"


@pytest.mark.slow
@pytest.mark.parametrize("accounting", [True, False], ids=["sacct", "log"])
def test_each_cause_is_named_with_its_advice(login, new_cluster, accounting):
    login.to(cluster := new_cluster(settings=FORGETFUL, accounting=accounting))
    places = {"time": "node1", "cancelled": "node1", "node": "node2"}
    runs = {
        name: login.queued(name, ["merge"], "sleep 600", ["--no-requeue", f"--nodelist={node}"])
        for name, node in places.items()
    }
    jobs = {name: job_of(run, "merge") for name, run in runs.items()}
    for job in jobs.values():
        login.await_state(job, "RUNNING")
    cluster.run("scontrol", "update", f"JobId={jobs['time']}", "EndTime=now+2")
    cluster.run("scancel", jobs["cancelled"])
    cluster.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    for name, run in runs.items():
        login.await_forgetting(jobs[name])
        if accounting:
            run.stage_log("merge").unlink()
    for _ in ("asked", "remembered"):
        login.calls()
        now = {name: status(run) for name, run in runs.items()}
        assert now["time"].error.endswith("(TIMEOUT)") and "Raise time" in now["time"].advice
        assert now["node"].error.endswith("(NODE_FAIL)") and "exclude" in now["node"].advice
        assert now["cancelled"].reason == "cancelled" + " by root" * accounting
    assert not login.calls()
