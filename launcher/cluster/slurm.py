"""Slurm's commands. Nothing depends on `sacct` or `-M`, which need a database that many lack.

An id that a run has stored may be another job's by now: use `stages.stored_jobs` for those.
"""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from launcher.errors import RunError

Answer = TypeVar("Answer")

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


class SlurmError(RunError):
    """Slurm refused, or did not answer."""


class OtherCluster(SlurmError):
    """The cluster cannot be reached from this host."""


def command(*arguments: str, stdin: str = "") -> str:
    # Users' defaults would filter, prompt, or send the command to another cluster.
    defaults = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SACCT_", "SLURM_CLUSTERS")
    env = {k: v for k, v in os.environ.items() if not k.startswith(defaults)}
    if arguments[0] == "squeue":
        env["SLURM_TIME_FORMAT"] = "%s"  # The same in every time zone.
    try:
        done = subprocess.run(
            arguments, input=stdin, capture_output=True, text=True, timeout=120, env=env
        )
    except FileNotFoundError:
        raise SlurmError(f"{arguments[0]} is not on the PATH") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{arguments[0]} timed out") from None
    if done.returncode:
        raise SlurmError(" ".join((done.stderr or done.stdout).split()))
    return done.stdout


def is_away(error: SlurmError) -> bool:
    """Whether the same request may work in a moment."""
    wording = "unable to contact|timed out|try again|temporarily|zero bytes|standby|communication"
    return bool(re.search(wording, str(error), re.IGNORECASE))


def patiently(request: Callable[[], Answer], seconds: float = 600) -> Answer:
    """Outlast a controller that is briefly away."""
    deadline, waits = time.monotonic() + seconds, pauses(30)
    while True:
        try:
            return request()
        except SlurmError as error:
            if not is_away(error) or time.monotonic() > deadline:
                raise
            time.sleep(next(waits))


def pauses(longest: float = 300) -> Iterator[float]:
    """Seconds between repeated questions to the controller, which a whole site shares."""
    pause = 2.0
    while True:
        yield pause
        pause = min(pause * 2, longest)


@dataclass(frozen=True)
class ClusterSettings:
    """Of a cluster."""

    name: str
    controller: str
    private: bool
    """Whether users see only their own jobs."""
    largest_array: int = 1001
    """How many tasks an array may have. 0 where arrays are turned off."""


_settings: dict[tuple[str | None, str | None], ClusterSettings] = {}


def settings(cluster: str | None = None) -> ClusterSettings:
    """Of that cluster, or of this host's own. A process asks only once."""
    if cluster and settings().name == cluster:
        cluster = None
    if (key := (os.environ.get("SLURM_CONF"), cluster)) not in _settings:
        text = _on(cluster, "scontrol", "show", "config")
        found = dict(re.findall(r"^(\S+) += (.*)$", text, re.MULTILINE))
        _settings[key] = ClusterSettings(
            found.get("ClusterName", ""),
            found.get("SlurmctldHost[0]", ""),
            "jobs" in found.get("PrivateData", ""),
            _largest_array(found),
        )
    return _settings[key]


def _largest_array(found: dict[str, str]) -> int:
    limits = re.findall(r"max_array_tasks=(\d+)", found.get("SchedulerParameters", ""))
    return min(map(int, [found.get("MaxArraySize", "1001"), *limits]))


def own_id() -> str:
    """What names this process's job alone. In an array, that is ARRAY_TASK."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]


def is_own(job_id: str) -> bool:
    return "SLURM_JOB_ID" in os.environ and job_id in (os.environ["SLURM_JOB_ID"], own_id())


def own_cluster() -> str | None:
    """That of the job that this process is in, unless it is this host's own."""
    # The shell of `salloc --clusters` stays on the login node.
    inside = "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" not in os.environ
    name = os.environ.get("SLURM_CLUSTER_NAME") if inside else None
    return name if name and name != settings().name else None


def _on(cluster: str | None, program: str, *arguments: str) -> str:
    if not cluster or cluster == (here := settings().name):
        return command(program, *arguments)
    try:
        return command(program, f"--clusters={cluster}", *arguments)
    except SlurmError as error:
        if re.search("--clusters?|no cluster|database|slurmdbd", str(error), re.IGNORECASE):
            raise OtherCluster(
                f"it is on the cluster {cluster}, which cannot be reached from {here}"
            ) from None
        raise


@dataclass(frozen=True)
class SlurmJob:
    """A job as the controller knows it."""

    fields: dict[str, str]

    @property
    def state(self) -> str:
        return self.fields["JobState"]

    @property
    def reason(self) -> str:
        return self.fields["Reason"]

    @property
    def alive(self) -> bool:
        return _is_alive(self.state, self.reason)

    @property
    def preempted(self) -> bool:
        return self.fields.get("PreemptTime", "None") != "None"

    @property
    def limit(self) -> int | None:
        return _seconds(self.fields["TimeLimit"])

    @property
    def seconds_left(self) -> int | None:
        return self.limit and self.limit - (_seconds(self.fields["RunTime"]) or 0)

    @property
    def gpus_per_node(self) -> int:
        asked = self.fields.get("TresPerNode", "")  # gres:gpu, gres:gpu:2, gres/gpu:a100=2, ...
        match = re.search(r"gpu[^,]*?(?:[:=](\d+))?(?:,|$)", asked)
        return int(match[1] or 1) if match else 0


def _is_alive(state: str, reason: str) -> bool:
    return state not in _ENDED and reason != "DependencyNeverSatisfied"


def _seconds(clock: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", clock)
    if not match:
        return None
    return sum(int(n or 0) * u for n, u in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def own_job(job_id: str) -> SlurmJob | None:
    """The job that this process is in."""
    return job(job_id, own_cluster())


def job(job_id: str, cluster: str | None = None) -> SlurmJob | None:
    """One that this process has just queued. None once Slurm has forgotten it."""
    try:
        text = _on(cluster, "scontrol", "--oneliner", "show", "job", job_id)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    # An array's id lists all its elements. A key's first value counts, because paths and
    # comments, which come late, may look like keys.
    lines = text.splitlines()
    line = next((line for line in lines if line.startswith(f"JobId={job_id} ")), lines[0])
    return SlurmJob(dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line))))


@dataclass(frozen=True)
class ListedJob:
    """A job as squeue shows it."""

    id: str
    handle: str
    """What names this job alone. The id of an array's last element stands for the whole array."""
    cluster: str
    state: str
    reason: str
    name: str
    log: str
    directory: str
    uid: int
    submitted: int
    restarts: int

    @property
    def alive(self) -> bool:
        return _is_alive(self.state, self.reason)


_COLUMNS = "JobID JobArrayID Cluster State Reason Name StdOut WorkDir UserID SubmitTime RestartCnt"
_FIELD, _ROW = "\x1f", "\x1e"
"""Separators that no name or path holds."""


def listed(
    job_ids: Iterable[str], cluster: str | None = None, mine: bool = False
) -> dict[str, ListedJob]:
    """Those of the jobs that the controller shows. With `mine`, it sends only this user's.

    An id may be ARRAY_TASK. A task has no number of its own until it is about to start.
    """
    ids = sorted(job_ids)
    # A job says which cluster it is on, so this host's own need not be asked for its name first.
    if cluster and (os.environ.get("SLURM_CONF"), None) not in _settings:
        found = _squeue(ids, None, mine)
        if any(one.cluster == cluster for one in found.values()) or settings().name == cluster:
            return found
    return _squeue(ids, cluster, mine)


def _squeue(ids: list[str], cluster: str | None, mine: bool) -> dict[str, ListedJob]:
    columns = ",".join(f"{name}:0{_FIELD}" for name in _COLUMNS.split()) + _ROW
    whole = ",".join(dict.fromkeys(job_id.partition("_")[0] for job_id in ids))
    options = ["--noheader", "--states=all", f"--jobs={whole}", f"--Format={columns}"]
    # Without it, the tasks that wait share one line.
    options += ["--array"] * any("_" in job_id for job_id in ids)
    try:
        text = _on(cluster, "squeue", *options, *["--me"] * mine)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    jobs = {}
    for row in text.split(f"{_FIELD}{_ROW}\n")[:-1]:
        try:
            job_id, handle, where, state, reason, name, log, directory, *counts = row.split(_FIELD)
            uid, submitted, restarts = map(int, counts)
        except ValueError:
            raise SlurmError(f"squeue's answer cannot be read: {row!r}") from None
        for key in (job_id, handle):
            jobs[key] = ListedJob(
                key, handle, where, state, reason, name, log, directory, uid, submitted, restarts
            )
    if text.strip() and not jobs:  # Some sites put a script of their own in its place.
        raise SlurmError(f"squeue's answer cannot be read: {text[:200]!r}")
    return {job_id: jobs[job_id] for job_id in ids if job_id in jobs}


@dataclass(frozen=True)
class Account:
    """An ended job, as the accounting database has it."""

    name: str
    uid: int
    state: str
    cancelled_by: int | None


def accounted(job_ids: Iterable[str], cluster: str | None = None) -> dict[str, Account]:
    """The last job that had each id, if it has ended and the cluster keeps accounts."""
    ids = sorted(job_ids)
    options = ["--noheader", "--parsable2", "--format=JobIDRaw,JobID,State,UID,JobName"]
    try:
        text = _on(cluster, "sacct", f"--jobs={','.join(ids)}", *options)
    except SlurmError as error:
        if re.search("is disabled|not on the PATH", str(error)):
            return {}
        raise
    found: dict[str, Account] = {}
    last_step: dict[str, str] = {}
    for line in (line for line in text.splitlines() if line.count("|") >= 4):
        raw, shown, words, uid, name = line.split("|", 4)
        state, _, by = words.partition(" by ")
        for job_id, is_step, _ in (raw.partition("."), shown.partition(".")):
            if is_step:
                last_step[job_id] = state
            elif state in _ENDED:
                with suppress(ValueError):
                    found[job_id] = Account(name, int(uid), state, int(by) if by else None)
    for job_id, account in found.items():
        if (account.state, last_step.get(job_id)) == ("FAILED", "OUT_OF_MEMORY"):
            found[job_id] = replace(account, state="OUT_OF_MEMORY")
    return {job_id: found[job_id] for job_id in ids if job_id in found}


def cancel(job_ids: Iterable[str], cluster: str | None = None) -> None:
    if ids := list(map(_handle, job_ids)):
        _on(cluster, "scancel", "--quiet", *ids)


def requeue(job_id: str) -> None:
    """For the job that this process is in."""
    _on(own_cluster(), "scontrol", "requeue", _handle(job_id))


def _handle(job_id: str) -> str:
    """One task of an array has the array's own id, which would name all of them."""
    return own_id() if is_own(job_id) else job_id


def node_names() -> list[str]:
    """The nodes of the allocation that this process is in."""
    return command("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
