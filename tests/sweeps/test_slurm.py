"""Sweeps on the real test cluster."""

import json
import re
import subprocess
import sys
import time

import pytest

from launcher.runs.sweep import SweepFolder
from launcher.sweeps.slurm.chain import Chain
from tests.driver import Run
from tests.testbed import ONE_JOB, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.ranks]

RATE = "train.learning_rate"
WHOLE_NODES = {
    "batch": "Nodes=ALL Default=YES GraceTime=60 OverSubscribe=EXCLUSIVE",
    "urgent": "Nodes=ALL PriorityTier=2 PreemptMode=OFF",
}
GATE = """
import os, pathlib, time

def hold(event):
    gate = pathlib.Path({gate!r})
    if event.kind == "step" and gate.exists() and event.step == int(gate.read_text()):
        gate.with_name(f"held-{{os.getpid()}}").write_text(os.environ["SLURM_JOB_ID"])
        while gate.exists():
            time.sleep(0.1)
"""


class Sweep(Run):
    """Its trials can be held at a step, so that a fault meets them while they train."""

    def __init__(self, folder, model, cluster, **sections):
        folder.mkdir(exist_ok=True)
        self.gate = folder / "gate"
        (folder / "gate.py").write_text(GATE.format(gate=str(self.gate)))
        super().__init__(folder, model, cluster, callbacks=["gate.py:hold"], **sections)
        self.folder = SweepFolder(self.path)

    def hold_at(self, step):
        for note in self.gate.parent.glob("held-*"):
            note.unlink()
        self.gate.write_text(str(step))

    def held(self, count):
        """The jobs of so many trials, once they are held."""

        def jobs():
            found = [note.read_text() for note in self.gate.parent.glob("held-*")]
            return len(found) >= count and all(found) and found

        return self.until(jobs, "trials to train")

    def preempt_job(self, job):
        node = self.cluster.job(job)["NodeList"]
        self.sbatch("--partition=urgent", f"--nodelist={node}", "--exclusive", "--wrap=true")
        self.until(lambda: self.cluster.job(job)["PreemptTime"] != "None", "the preemption")
        time.sleep(2)  # Its signal follows, and a tiny model might reach the rung before that.

    def until(self, condition, what, seconds=600):
        try:
            return wait_until(condition, what, seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.logs()[-6000:]}") from None

    def queue(self):
        return self.cluster.run("squeue", "--noheader", "--array", "--format=%i").split()

    def wait_for_jobs(self):
        self.until(lambda: not self.queue(), "the jobs to end", 900)

    def attempts_by_trial(self):
        return {run.path.name: run.record("train").attempts for run in self.folder.runs()}

    def states(self):
        return [run.record("train").state for run in self.folder.runs()]

    def steps_trained(self):
        """From the ranks' logs, which also hold a step that was done twice."""
        logs = self.path.glob("trials/*/logs/train.attempt-*.rank-0.log")
        return sum(len(re.findall(r"\bstep \d+/\d+", log.read_text())) for log in logs)

    def scripts(self, *overrides):
        return self.submit("--dry-run", *overrides)["scripts"]


def weights(run):
    return (run.adapter / "adapter_model.safetensors").read_bytes()


def option(script, name):
    found = re.search(rf"^#SBATCH --{name}=(.*)$", script, re.MULTILINE)
    return found and found[1]


def test_each_rung_is_an_array_and_only_the_winner_is_merged(tmp_path, llama, cluster):
    grid = {"grid": {RATE: [1e-4, 1e-2]}, "halving": {"rungs": [0.5]}, "max_parallel": 1}
    sweep = Sweep(tmp_path, llama, cluster, steps=4, sweep=grid, slurm={}, merge=True)
    sweep.hold_at(1)
    sweep.submit()
    sweep.held(1)
    chain = Chain.of(sweep.folder)
    assert [len(array.tasks) for array in chain.arrays] == [2, 1]
    assert sorted(sweep.queue()) == sorted(chain.ids)
    shown = [json.loads(sweep.cli("status", run.path, "--json")) for run in sweep.folder.runs()]
    assert [(one["state"], one["stages"][0]["job"]) for one in shown] == list(
        zip(["running", "pending"], chain.arrays[0].tasks, strict=True)
    )
    assert "already under way" in sweep.cli("submit", sweep.config)
    sweep.gate.unlink()

    said = sweep.cli("logs", sweep.path, "--follow")
    slow, fast = sweep.folder.runs()
    assert sweep.folder.winner() == fast
    assert f"{fast.path.name} has won" in said
    assert (slow.saved_step(), fast.saved_step()) == (2, 4)
    assert (slow.merged.exists(), fast.merged.exists()) == (False, True)
    sweep.wait_for_jobs()
    assert {cluster.job(job)["JobState"] for job in chain.ids} == {"COMPLETED"}


SHARES = """
import os, pathlib, subprocess, sys
from launcher.cluster.ranks import srun_command
from launcher.cluster.shares import Share
from launcher.config.slurm import Resources
from launcher.runs.plan import Topology

resources = Resources(gpus_per_node=1, gpu_request=sys.argv[1])
ranks = Topology(nodes=1, ranks_per_node=1, gpus=True)
# Neither ends before the other has begun.
code = '''
import glob, os, time
from launcher.cluster.environment import settle_in
settle_in(1)
open(f"began-{os.getpid()}", "w").close()
while len(glob.glob("began-*")) < 2: time.sleep(0.1)
print(os.environ["CUDA_VISIBLE_DEVICES"], os.environ["SLURM_CPUS_PER_TASK"])
'''
steps = [
    subprocess.Popen(
        srun_command(["-c", code], ranks, resources, pathlib.Path(f"{n}.out"), Share(n, 2)),
        env=os.environ | Share(n, 2).variables(resources),
    )
    for n in range(2)
]
sys.exit(max(step.wait(30) for step in steps))
"""


@pytest.mark.parametrize(
    ("how", "asked"),
    [
        ("gres", "--gres=gpu:2"),
        pytest.param("gpus-per-node", "--gpus-per-node=2", marks=pytest.mark.slow),
        ("none", "--gres=none"),
    ],
)
def test_trials_in_one_job_have_their_own_gpu_and_cpus(tmp_path, cluster, how, asked):
    (tmp_path / "shares.py").write_text(SHARES)
    size = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=2", "--mem=2G", asked]
    wrapped = f"--wrap={sys.executable} shares.py {how}"
    job = cluster.run("sbatch", "--parsable", f"--chdir={tmp_path}", *size, wrapped)
    wait_until(lambda: cluster.job(job)["JobState"] in ("COMPLETED", "FAILED"), "the job")
    assert cluster.job(job)["JobState"] == "COMPLETED", (tmp_path / f"slurm-{job}.out").read_text()
    assert {(tmp_path / f"{n}.out").read_text() for n in range(2)} == {"0 2\n", "1 2\n"}


@pytest.mark.slow
def test_jobs_follow_the_sites_nodes_and_limits(tmp_path, llama, new_cluster):
    cluster = new_cluster(
        node="CPUs=8 RealMemory=64000 Gres=gpu:a100:4",
        partitions={"batch": "Nodes=ALL Default=YES", "whole": "Nodes=ALL OverSubscribe=EXCLUSIVE"},
        settings={"MaxArraySize": "8"},
        qos={"normal": "", "few": "MaxSubmitJobsPerUser=6", "one": ONE_JOB},
    )
    grid = {"grid": {RATE: [1e-4, 1e-3, 1e-2], "adapter.r": [2, 4, 8]}, "halving": True}
    slurm = {"gpus_per_node": 1, "gpu_type": "a100", "gpu_memory": "40G"}
    sweep = Sweep(tmp_path, llama, cluster, steps=10, sweep=grid, slurm=slurm, merge=True)

    def asked(*overrides):
        scripts = sweep.scripts(*overrides).items()
        return {name: (option(text, "array"), option(text, "gres")) for name, text in scripts}

    one, three, merge = "gpu:a100:1", "gpu:a100:3", {"merge": (None, None)}
    last = {"round-3": (None, one)} | merge
    apart = {"round-1": ("0-7%2", one), "round-2": ("0-2%2", one)} | last
    assert asked("sweep.max_parallel=2") == apart
    packed = {"round-1": ("0-2%3", three), "round-2": (None, three)} | last
    assert asked("slurm.partition=whole") == packed
    assert asked("slurm.qos=few") == packed
    assert asked("slurm.qos=one") == {"round-1": (None, "gpu:a100:4")}
    refusal = sweep.cli("submit", sweep.config, "--dry-run", "sweep.trials_per_job=5", code=2)
    assert "of 4 trials at most, and not of 5" in refusal
    assert not sweep.path.exists()


@pytest.mark.slow
def test_sweep_in_one_job_is_preempted_cancelled_and_continued(tmp_path, llama, new_cluster):
    qos = {"normal": "", "one": ONE_JOB}
    cluster = new_cluster(nodes=1, partitions=WHOLE_NODES, qos=qos)
    grid = {"grid": {RATE: [1e-4, 1e-2]}, "halving": {"rungs": [0.75]}}
    sweep = Sweep(tmp_path, llama, cluster, steps=8, sweep=grid, slurm={"qos": "one"}, merge=True)
    sweep.hold_at(1)
    sweep.submit()
    (job,) = set(sweep.held(2))
    sweep.preempt_job(job)
    sweep.gate.unlink()
    sweep.until(lambda: sweep.states() == ["pending"] * 2, "both to save")
    assert all(run.saved_step() for run in sweep.folder.runs())

    sweep.hold_at(4)
    assert set(sweep.held(2)) == {job}
    assert cluster.job(job)["Restarts"] == "1"
    cancelling = sweep.launch("cancel", sweep.path, "--json")
    told = "trials/*/state/cancelled"
    sweep.until(lambda: len(list(sweep.path.glob(told))) == 2, "the trials to be told")
    with pytest.raises(subprocess.TimeoutExpired):  # It leaves them the time to save.
        cancelling.wait(4)
    sweep.gate.unlink()
    assert json.loads(sweep.finish(cancelling))["state"] == "stopped"
    assert {run.saved_step() for run in sweep.folder.runs()} <= {4, 5}
    sweep.wait_for_jobs()

    assert sweep.submit("--wait")["state"] == "completed"
    assert sweep.steps_trained() == 6 + 8
    assert sweep.folder.winner().merged.exists()


@pytest.mark.slow
def test_sweep_stops_without_judging_a_trial_that_was_scancelled(tmp_path, llama, cluster):
    grid = {"grid": {RATE: [1e-4, 1e-2]}, "halving": {"rungs": [0.5]}, "max_parallel": 1}
    sweep = Sweep(tmp_path, llama, cluster, steps=4, sweep=grid, slurm={}, merge=True)
    sweep.hold_at(1)
    sweep.submit()
    sweep.held(1)
    cluster.run("scancel", Chain.of(sweep.folder).arrays[0].tasks[1])
    sweep.gate.unlink()
    sweep.wait_for_jobs()
    assert sweep.folder.winner() is None
    assert "so the sweep cannot judge it" in sweep.logs()
    assert sweep.steps_trained() == 2


@pytest.mark.slow
def test_lost_trial_gets_another_turn_and_a_cancelled_one_drops_out(tmp_path, llama, cluster):
    grid = {"grid": {RATE: [1e-4, 1e-2]}, "halving": {"rungs": [0.5]}, "max_parallel": 1}
    sweep = Sweep(tmp_path, llama, cluster, steps=4, sweep=grid, slurm={})
    sweep.hold_at(1)
    sweep.submit()
    (first,) = sweep.held(1)
    slow, fast = sweep.folder.runs()
    sweep.cli("cancel", fast.path)
    cluster.kill_processes_of(first)
    sweep.gate.unlink()
    sweep.wait_for_jobs()
    assert sweep.folder.winner() == slow
    assert (slow.saved_step(), fast.record("train").attempts) == (4, [])


@pytest.mark.slow
def test_disturbed_sweep_picks_the_winner_of_an_undisturbed_one(tmp_path, llama, new_cluster):
    # Only the largest rate with the largest decay makes the weights grow with each step.
    values = {RATE: [2e-5, 1e-4, 3e-2], "train.weight_decay": [0, 0.1, 1e4]}
    sections = {"steps": 30, "sweep": {"grid": values, "halving": True}}
    cluster = new_cluster()
    sweep = Sweep(tmp_path / "a", llama, cluster, slurm={"cpus_per_task": 4}, **sections)
    sweep.hold_at(12)
    sweep.submit()
    sweep.preempt_job(sweep.held(1)[0])
    sweep.gate.unlink()
    sweep.wait_for_jobs()

    faults = [a.fault.message for its in sweep.attempts_by_trial().values() for a in its if a.fault]
    assert faults.count("preempted") == 1
    assert len([message for message in faults if "not finite" in message]) == 1
    assert sweep.states().count("failed") == 1
    assert 9 * 8 + 9 * 3 + 12 <= sweep.steps_trained() <= 0.6 * 9 * 30

    undisturbed = Sweep(tmp_path / "b", llama, None, **sections)
    undisturbed.submit()
    winner = sweep.folder.winner()
    assert winner.path.name == undisturbed.folder.winner().path.name

    single = Run(tmp_path / "c", llama, steps=30)
    settings = sweep.folder.record().trial(winner.path.name).values
    single.submit(*(f"{key}={value}" for key, value in settings.items()))
    assert weights(winner) == (single.path / "adapter" / "adapter_model.safetensors").read_bytes()
    print(f"{winner.path.name} won, in {sweep.steps_trained()} of {9 * 30} steps")
