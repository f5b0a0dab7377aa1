"""Runs whose jobs are plain shell jobs on a real cluster, looked at from the test's own process."""

import os
import shlex

from launcher.cluster import slurm
from launcher.runs.records import StageRecord, Submission
from launcher.stages import stored_jobs
from tests.runs.recorded import recorded
from tests.testbed import wait_until

COMMANDS = ("squeue", "scontrol", "scancel", "sacct")


class Login:
    """Sends this process's Slurm commands to a cluster's login node, and counts them."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.path, self.monkeypatch = folder, os.environ["PATH"], monkeypatch
        (folder / "bin").mkdir()
        monkeypatch.setenv("PATH", f"{folder / 'bin'}:{self.path}")

    def to(self, cluster):
        self.cluster = cluster
        self.monkeypatch.setattr(slurm, "_settings", {})
        prefix = shlex.join(["env", f"PATH={self.path}", *map(str, cluster.on("login"))])
        for name in COMMANDS:
            script = self.folder / "bin" / name
            note = f"echo {name} >> {shlex.quote(str(self.folder / 'calls'))}"
            script.write_text(f'#!/bin/sh\n{note}\nexec {prefix} {name} "$@"\n')
            script.chmod(0o755)
        return self

    def calls(self):
        """Since this was last asked. What follows starts like a new process."""
        slurm._settings.clear()
        (path := self.folder / "calls").touch()
        made = path.read_text().split()
        path.unlink()
        return made

    def sbatch(self, *options, script="sleep 600"):
        words = ("sbatch", "--parsable", f"--chdir={self.folder}", *options, f"--wrap={script}")
        return self.cluster.run(*words).partition(";")[0]

    def state(self, job):
        return self.cluster.job(job)["JobState"]

    def queued(self, name="run", stages=("train",), script=None, options=(), cluster=None):
        """Its jobs are held, unless there is a script for them to run."""
        run = recorded(self.folder / name)
        run.logs.mkdir()
        submission = Submission(stages=list(stages))
        for stage in stages:
            own = [f"--job-name={name}-{stage}", f"--output={run.stage_log(stage)}", *options]
            own += ["--hold"] * (not script) + [f"--clusters={cluster}"] * bool(cluster)
            submission.jobs[stage] = self.sbatch(*own, script=script or "true")
            run.write(stage, StageRecord(state="running" if script else "pending"))
        stored_jobs.note_origin(run, submission, cluster)
        run.write("submission", submission)
        return run

    def borrowing(self, job):
        run = recorded(self.folder / "run")
        submission = Submission(stages=["train"], jobs={"train": job}, borrowed=job)
        stored_jobs.note_origin(run, submission)
        run.write("train", StageRecord())
        run.write("submission", submission)
        return run

    def await_state(self, job, state):
        wait_until(lambda: self.state(job) == state, f"job {job} to be {state}")

    def await_forgetting(self, job):
        known = ("squeue", "--noheader", "--states=all", "--format=%i")
        wait_until(lambda: job not in self.cluster.run(*known).split(), "Slurm to forget the job")


def job_of(run, stage="train"):
    return run.submission().jobs[stage]


def with_only_ids(run):
    """As 29ffab0 wrote its submission."""
    run.write("submission", run.submission().model_copy(update={"origin": None}))
    return run
