"""Slurm's commands. Only the controller is ever asked, since many clusters have no `sacct`."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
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


def command(*arguments: str, stdin: str = "") -> str:
    # Users' defaults for squeue and scancel would filter or prompt.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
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
    deadline = time.monotonic() + seconds
    while True:
        try:
            return request()
        except SlurmError as error:
            if not is_away(error) or time.monotonic() > deadline:
                raise
            time.sleep(5)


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
        return self.state not in _ENDED and self.reason != "DependencyNeverSatisfied"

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


def _seconds(clock: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", clock)
    if not match:
        return None
    return sum(int(n or 0) * u for n, u in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def job(job_id: str) -> SlurmJob | None:
    """The job, or None once Slurm has forgotten it."""
    try:
        text = command("scontrol", "--oneliner", "show", "job", job_id)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    # An array's id lists all its elements. A key's first value counts, because paths and
    # comments, which come late, may look like keys.
    lines = text.splitlines()
    line = next((line for line in lines if line.startswith(f"JobId={job_id} ")), lines[0])
    return SlurmJob(dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line))))


def cancel(job_ids: Iterable[str]) -> None:
    if ids := list(job_ids):
        command("scancel", "--quiet", *ids)


def requeue(job_id: str) -> None:
    command("scontrol", "requeue", job_id)


def node_names() -> list[str]:
    """The nodes of the allocation that this process is in."""
    return command("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
