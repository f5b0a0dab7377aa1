"""Runs on the real test cluster. A requeue takes a while, so each run meets several faults."""

import json
import shutil
import signal
import sys
import time

import psutil
import pytest

from tests.driver import ROOT, Run
from tests.testbed import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.ranks]

TWO_NODES = {"nodes": 2, "partition": "batch", "cpus_per_task": 1}
OF_ANOTHER_JOB = {
    "SLURM_CPU_BIND": "mask_cpu:0xFF00",
    "SLURM_CPUS_PER_TASK": "64",
    "SLURM_MEM_PER_CPU": "99999",
    "SBATCH_PARTITION": "nowhere",
    "RANK": "7",
    "MASTER_PORT": "1",
}


def ends(run):
    return [attempt["fault"] and attempt["fault"]["kind"] for attempt in run.attempts()]


def queue(cluster):
    return cluster.run("squeue", "--noheader", "--format=%i").split()


def after_one_preemption(cluster):
    """Slurm 24.11 queues the finished job once more. It ends at once, or is withdrawn."""
    if cluster.version == "24.11":
        return {("COMPLETED", "2"), ("CANCELLED", "2")}
    return {("COMPLETED", "1")}


def test_run_outlives_what_a_cluster_does_to_it(tmp_path, llama, cluster, undisturbed):
    run = Run(
        tmp_path / """it's a "folder" $HOME""",
        llama,
        cluster,
        train={"checkpoint_steps": 4, "hang_timeout": "12s"},
        engine={"type": "zero3"},
        slurm=TWO_NODES | {"env": {"NOTE": "$(exit) `a` 'b'", "HF_TOKEN": "s3cr3t-value"}},
        merge=True,
    )
    racing = [run.launch("submit", run.config, "--json", env=OF_ANOTHER_JOB) for _ in range(2)]
    answers = [json.loads(run.finish(process)) for process in racing]
    jobs = run.jobs()
    assert [[s["job"] for s in answer["stages"]] for answer in answers] == [[*jobs.values()]] * 2
    assert sorted(queue(cluster)) == sorted(jobs.values())
    run.config.write_text(run.config.read_text().replace("batch_size: 6", "batch_size: 2"))
    run.config.with_name("train.jsonl").write_text("")

    run.wait_for_training(1, steps=5)
    rank = psutil.Process(run.pid(1)).environ()
    assert (rank["NOTE"], rank["HF_TOKEN"]) == ("$(exit) `a` 'b'", "s3cr3t-value")
    assert rank["SLURM_CPUS_PER_TASK"] == "1"
    assert "SLURM_MEM_PER_CPU" not in rank
    run.signal(1, signal.SIGKILL)

    run.wait_for_training(2, steps=5)
    run.signal(1, signal.SIGSTOP)

    run.wait_for_training(3, steps=5)
    assert run.kill_while_saving()

    run.wait_for_training(4)
    run.preempt()
    run.wait(lambda: run.state() == "pending", "the requeue")
    reached = run.step()
    assert run.status()["state"] == "pending"

    run.wait_for_end("merge")
    run.assert_ends_like(undisturbed)
    assert ends(run) == ["killed", "hang", "killed", "stop", None]
    killed, frozen, _, preempted, last = run.attempts()
    assert [(a["fault"]["rank"], a["fault"]["node"]) for a in (killed, frozen)] == [
        (1, "node2")
    ] * 2
    for rank in (0, 1):
        log = run.path / "logs" / f"train.attempt-2.rank-{rank}.log"
        assert "most recent call first" in log.read_text()
    assert preempted["fault"]["message"] == "preempted"
    assert last["from_step"] == reached
    assert not list(run.path.glob("checkpoints/.*"))

    wait_until(lambda: not queue(cluster), "the jobs to end")
    train, merge = (cluster.job(jobs[stage]) for stage in ("train", "merge"))
    assert (train["JobState"], train["Restarts"]) in after_one_preemption(cluster)
    assert {tuple(attempt["nodes"]) for attempt in run.attempts()} == {("node1", "node2")}
    assert (merge["JobState"], merge["NumNodes"]) == ("COMPLETED", "1")
    assert run.status()["state"] == "completed"
    assert "train.jsonl: has changed" in run.status()["warnings"][-1]
    stored = (path for path in run.path.rglob("*") if path.is_file())
    assert not [path for path in stored if b"s3cr3t" in path.read_bytes()]


@pytest.mark.slow
def test_run_resumes_under_other_engines_and_sizes(tmp_path, llama, cluster, undisturbed):
    run = Run(tmp_path, llama, cluster, engine={"type": "zero3"}, slurm=TWO_NODES, merge=True)
    run.submit()
    run.wait_for_training(1)
    first = run.jobs()
    cluster.run("scancel", first["train"])
    wait_until(lambda: not queue(cluster), "scancel to take both jobs")
    assert cluster.job(first["train"])["JobState"] == "CANCELLED"
    assert run.status()["state"] == "stopped"

    refusal = run.cli("submit", run.config, "train.seed=1", "adapter.r=8", code=2)
    assert "train.seed: was 0 and is now 1" in refusal
    assert "adapter.r: was 4 and is now 8" in refusal

    # A signal to one rank counts, but this site does not requeue.
    elsewhere = ("engine.type=fsdp", "slurm.nodes=1", "engine.ranks_per_node=3")
    waiting = run.launch("submit", run.config, *elsewhere, "slurm.requeue=false", "--wait")
    run.wait_for_training(2)
    run.signal(2, signal.SIGUSR1)
    assert "would not requeue" in run.finish(waiting, code=1)
    wait_until(lambda: not queue(cluster), "the merge job to leave")

    assert run.submit("slurm=null", "engine.type=ddp")["state"] == "completed"
    run.assert_ends_like(undisturbed)
    starts = [attempt["from_step"] for attempt in run.attempts()]
    assert starts[0] == 0 < starts[1] < starts[2]
    assert (run.path / "merged" / "config.json").exists()


def test_failing_job_is_failed_and_its_merge_leaves_the_queue(tmp_path, llama, cluster):
    slurm = TWO_NODES | {"sbatch": {"kill-on-invalid-dep": "no"}}
    run = Run(tmp_path, llama, cluster, train={"learning_rate": 1e30}, slurm=slurm, merge=True)
    said = run.cli("submit", run.config, "--wait", code=1)
    assert "finite" in said
    assert "train.jsonl:" in said
    wait_until(lambda: not queue(cluster), "both jobs to leave")
    assert cluster.job(run.jobs()["train"])["JobState"] == "FAILED"
    assert cluster.job(run.jobs()["merge"])["JobState"] == "CANCELLED"
    assert not (run.path / "logs" / "merge.log").exists()
    assert ends(run) == ["error"]
    assert "finite" in run.cli("logs", run.path)


def test_job_that_asked_for_gpus_never_trains_without_them(tmp_path, llama, cluster):
    gpus = {"gpus_per_node": 1, "gpu_type": "absent", "sbatch": {"nodelist": "node2"}}
    run = Run(tmp_path, llama, cluster, slurm=gpus | {"setup": ["test -e ready"]})
    said = run.submit("--wait", code=1)
    assert "entry 1 of slurm.setup failed" in said["error"]

    (tmp_path / "ready").touch()
    said = run.submit("--wait", code=1)
    assert said["error"].startswith("rank 0 on node2: this job is to train on GPUs")
    assert not run.lines()


@pytest.mark.slow
def test_status_and_cancel_of_a_waiting_run(tmp_path, llama, cluster):
    run = Run(tmp_path, llama, cluster, slurm={"sbatch": {"hold": True}}, merge=True)
    said = run.submit()
    assert said["state"] == "pending"
    assert said["reason"].startswith("JobHeld")

    cluster.stop_controller()
    try:
        away = run.status()
    finally:
        cluster.start_controller()
        # Until the nodes have reported again, the next test's job would be refused.
        trial = ("sbatch", "--test-only", "--nodes=2", "--wrap=true")
        wait_until(lambda: run.start(*trial).wait() == 0, "the nodes to return")
    assert away["state"] == "pending"
    assert "Slurm does not answer" in away["warnings"][-1]

    assert json.loads(run.cli("cancel", run.path, "--json"))["state"] == "stopped"
    assert not queue(cluster)

    # As after MinJobAge, for a job that was killed in its work.
    state = run.path / "state"
    (state / "cancelled").unlink()
    (state / "train.json").write_text('{"state": "running"}')
    (state / "submission.json").write_text('{"stages": ["train"], "jobs": {"train": "999999"}}')
    forgotten = run.status()
    assert (forgotten["state"], forgotten["error"]) == (
        "failed",
        "the train stage ended without a word",
    )


def test_chain_wrapper_outlives_its_time_limit(tmp_path, llama, cluster, undisturbed):
    run = Run(tmp_path, llama, cluster, slurm={"stop_margin": "80s"})
    wrapper = ROOT / "slurm" / "train_then_merge.sbatch"
    job = run.sbatch("--nodes=2", "--time=2", wrapper, run.config)
    run.wait_for_training(1)
    run.config.unlink()
    # However fast this machine is, the run is not to fit into the limit.
    rank = psutil.Process(run.pid(0))
    while rank.is_running() and run.attempts()[0]["fault"] is None:
        try:
            rank.suspend()
            time.sleep(1)
            rank.resume()
        except psutil.NoSuchProcess:
            break
        time.sleep(0.01)

    run.wait_for_end("merge")
    run.assert_ends_like(undisturbed)
    assert "time limit" in run.attempts()[0]["fault"]["message"]
    assert int(cluster.job(job)["Restarts"]) >= 1
    assert run.jobs()["train"] == job != run.jobs()["merge"]


@pytest.mark.slow
def test_wrappers_share_a_node_and_merge(tmp_path, llama, cluster, undisturbed):
    runs = {name: Run(tmp_path / name, llama, cluster) for name in ("zero3", "accelerate")}
    place = ("--nodelist=node1", "--ntasks-per-node=2")
    jobs = {
        name: run.sbatch(*place, ROOT / "slurm" / f"train_{name}.sbatch", run.config)
        for name, run in runs.items()
    }
    merged = runs["zero3"]
    after = f"--dependency=afterok:{jobs['zero3']}"
    jobs["merge"] = merged.sbatch(after, ROOT / "slurm" / "merge.sbatch", merged.path)
    for run in runs.values():
        run.wait_for_end()
        run.assert_ends_like(undisturbed)
    first, second = (run.attempts()[0] for run in runs.values())
    assert max(first["started"], second["started"]) < min(first["ended"], second["ended"])
    wait_until(lambda: not queue(cluster), "the merge")
    assert {cluster.job(job)["JobState"] for job in jobs.values()} == {"COMPLETED"}
    assert (merged.path / "merged" / "config.json").exists()


SLOW_DISK = """
import os, pathlib, sys, time
flag = pathlib.Path(__file__).with_name("slow-disk")
def fsync(descriptor, real=os.fsync):
    if "launcher.stages.rank" in sys.orig_argv and flag.exists():
        flag.unlink()
        time.sleep(40)
    real(descriptor)
os.fsync = fsync
"""


@pytest.mark.slow
def test_slow_save_may_use_most_of_the_grace_time(tmp_path, llama, cluster, undisturbed):
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    slurm = TWO_NODES | {"env": {"PYTHONPATH": str(tmp_path)}}
    run = Run(tmp_path, llama, cluster, engine={"type": "fsdp"}, slurm=slurm, merge=True)
    run.submit()
    run.wait_for_training(1)
    (tmp_path / "slow-disk").touch()
    run.preempt()
    run.wait(lambda: run.state() == "pending", "the requeue")
    reached = run.step()
    assert not (tmp_path / "slow-disk").exists()
    run.wait_for_end("merge")
    run.assert_ends_like(undisturbed)
    assert [attempt["from_step"] for attempt in run.attempts()] == [0, reached]
    wait_until(lambda: not queue(cluster), "the jobs to end")
    train = cluster.job(run.jobs()["train"])
    assert (train["JobState"], train["Restarts"]) in after_one_preemption(cluster)


def test_queued_jobs_check_the_run_folder_for_themselves(tmp_path, llama, cluster):
    run = Run(tmp_path, llama, cluster, slurm={"sbatch": {"hold": True}}, merge=True)
    run.submit()
    jobs = run.jobs()
    cluster.run("scontrol", "update", f"JobId={jobs['merge']}", "Dependency=")
    cluster.run("scontrol", "release", jobs["merge"])
    wait_until(lambda: run.state("merge") == "failed", "the early merge to fail")
    assert "train has not finished" in run.logs()

    plan = run.path / "state" / "plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"launcher_version": "0.0.1"}))
    cluster.run("scontrol", "release", jobs["train"])
    wait_until(lambda: run.state() == "failed", "the train job to fail")
    assert "submitted with launcher 0.0.1" in run.status()["error"]


COUNTING_HUB = """
import http.server, sys
class Hub(http.server.BaseHTTPRequestHandler):
    def log_request(self, *_):
        print(self.requestline, flush=True)
print("listening", flush=True)
http.server.HTTPServer(("127.0.0.1", 8123), Hub).serve_forever()
"""


@pytest.mark.slow
def test_no_stage_asks_the_hub(tmp_path, llama, cluster):
    repository = tmp_path / "hub" / "models--owner--tiny"
    shutil.copytree(llama, repository / "snapshots" / ("1" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("1" * 40)
    env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": "http://127.0.0.1:8123"}
    adapter = {"modules_to_save": ["lm_head"]}  # which makes PEFT wonder about the base
    slurm = {"sbatch": {"nodelist": "node1"}}
    sections = {"adapter": adapter, "slurm": slurm, "merge": {"slurm": slurm}}
    run = Run(tmp_path, "owner/tiny", cluster, steps=2, **sections)
    hub = run.start(sys.executable, "-c", COUNTING_HUB, host="node1")
    try:
        assert hub.stdout.readline() == "listening\n"
        assert run.submit("--wait", env=env)["state"] == "completed"
        ask = (
            "import http.client as h; h.HTTPConnection('127.0.0.1', 8123).request('GET', '/proof')"
        )
        run.finish(run.start(sys.executable, "-c", ask, host="node1"))
        assert hub.stdout.readline() == "GET /proof HTTP/1.1\n"  # the first that it hears
    finally:
        hub.kill()
        hub.communicate()


@pytest.mark.slow
def test_cancel_saves_and_stays_cancelled(tmp_path, llama, cluster):
    run = Run(tmp_path, llama, cluster, steps=5000, slurm=TWO_NODES, merge=True)
    run.submit()
    run.wait_for_training(1)
    assert json.loads(run.cli("cancel", run.path, "--json"))["reason"] == "cancelled"
    assert (run.path / "checkpoints" / f"step-{run.step()}").exists()
    wait_until(lambda: not queue(cluster), "the jobs to leave")
    assert {cluster.job(job)["JobState"] for job in run.jobs().values()} == {"CANCELLED"}


@pytest.mark.slow
def test_run_outlives_a_node_failure(tmp_path, llama, cluster, undisturbed):
    train = {"checkpoint_steps": 4}
    run = Run(tmp_path, llama, cluster, train=train, slurm=TWO_NODES, merge=True)
    run.submit()
    run.wait_for_training(1, steps=6)
    cluster.power_off("node2")
    try:
        run.wait(lambda: cluster.job(run.jobs()["train"])["Restarts"] != "0", "the requeue")
    finally:
        cluster.start_node("node2")
    run.wait_for_end("merge")
    run.assert_ends_like(undisturbed)


@pytest.mark.slow
def test_submitted_run_outlives_real_time_limits(tmp_path, llama, cluster):
    plain = Run(tmp_path / "plain", llama, steps=900, train={"learning_rate": 1e-4})
    plain.submit()
    slurm = TWO_NODES | {"time": "1:00"}
    sections = {"train": {"learning_rate": 1e-4}, "engine": {"type": "zero3"}, "slurm": slurm}
    run = Run(tmp_path / "limited", llama, cluster, steps=900, merge=True, **sections)
    assert run.submit("--wait")["state"] == "completed"
    run.assert_ends_like(plain)
    assert "time limit" in run.attempts()[0]["fault"]["message"]


@pytest.mark.slow
def test_job_that_never_gets_a_step_done_gives_up(tmp_path, llama, cluster):
    slurm = {"time": "1:00", "stop_margin": "59s"}
    run = Run(tmp_path, llama, cluster, train={"retries": 1}, slurm=slurm)
    error = run.submit("--wait", code=1)["error"]
    assert "time limit" in error
    assert "no new step" in error
    assert ends(run) == ["stop", "stop"]


@pytest.mark.slow
def test_run_works_under_salloc_and_cancel_leaves_the_allocation(tmp_path, llama, cluster):
    run = Run(tmp_path, llama, cluster, steps=5000)
    script = '"$0" -m launcher run run.yaml; echo "exit $? and still here"'
    shell = run.start("salloc", "--nodes=2", "sh", "-c", script, sys.executable)
    run.wait_for_training(1)
    assert json.loads(run.cli("cancel", run.path, "--json"))["state"] == "stopped"
    assert "exit 1 and still here" in run.finish(shell)
    assert (run.path / "checkpoints" / f"step-{run.step()}").exists()
