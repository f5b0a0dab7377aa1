"""The two ways to start one process per rank: on this machine, or through srun."""

import ctypes
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from launcher.cluster import environment, prefix, slurm
from launcher.cluster.scripts import srun_options
from launcher.cluster.shares import WHOLE, Share
from launcher.config.slurm import Resources
from launcher.runs.plan import Topology

LogPath = Callable[[int | str], Path]

DUMP_STACKS = signal.SIGURG
"""No site uses it as a warning, and whatever else runs in the job ignores it."""
STOP = b"stop\n"
"""On a rank's standard input, this means what SIGUSR2 does."""
HEARD = "the supervisor asks to stop"
_TO_BE_HEARD = 15
"""Seconds after which a runtime is taken not to pass its input on, and the signal is sent."""


@dataclass(frozen=True)
class Death:
    rank: int | None
    """None where srun itself failed."""
    how: str
    by_signal: bool


class Ranks(Protocol):
    def running(self) -> bool: ...

    def first_death(self) -> Death | None:
        """The first process that was seen to end badly."""

    def ask_to_stop(self) -> None: ...

    def dump_stacks(self) -> None:
        """Have every rank print its stacks, also one that is frozen."""

    def kill(self) -> None: ...


def start_local(
    arguments: Sequence[str], topology: Topology, rank: int, log: Path | None
) -> subprocess.Popen[bytes]:
    """Without a `log`, its input and its output are pipes."""
    variables = environment.for_ranks(on_cpus=not topology.gpus) | {"RANK": str(rank)}
    stdin = subprocess.DEVNULL if log else subprocess.PIPE
    return start([sys.executable, *arguments], log, variables, signal.SIGKILL, stdin)


class LocalRanks:
    def __init__(
        self,
        arguments: Sequence[str],
        topology: Topology,
        log: LogPath,
        started: Sequence[subprocess.Popen[bytes]] = (),
    ) -> None:
        self._death: Death | None = None
        self._processes = started or [
            start_local(arguments, topology, rank, log(rank)) for rank in range(topology.ranks)
        ]

    def running(self) -> bool:
        return None in [process.poll() for process in self._processes]

    def first_death(self) -> Death | None:
        codes = [(code, rank) for rank, p in enumerate(self._processes) if (code := p.poll())]
        if codes and not self._death:
            code, rank = min(codes)
            how = signal.strsignal(-code) if code < 0 else f"Exited with exit code {code}"
            self._death = Death(rank, str(how), by_signal=code < 0)
        return self._death

    def ask_to_stop(self) -> None:
        self._send(signal.SIGUSR2)

    def dump_stacks(self) -> None:
        self._send(DUMP_STACKS)
        self._send(signal.SIGCONT)

    def kill(self) -> None:
        self._send(signal.SIGKILL)
        for process in self._processes:
            process.wait()

    def _send(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)


def srun_command(
    arguments: Sequence[str],
    topology: Topology,
    resources: Resources,
    output: Path,
    share: Share = WHOLE,
) -> list[str]:
    """Starts the config's Python with these arguments, once for each rank of this job."""
    cpus = share.cpus // topology.ranks_per_node
    return [
        "srun",
        f"--nodes={topology.nodes}",
        f"--ntasks={topology.ranks}",
        f"--ntasks-per-node={topology.ranks_per_node}",
        f"--cpus-per-task={cpus}" if cpus else "--overcommit",
        "--distribution=block",
        "--export=ALL",
        "--kill-on-bad-exit=1",
        # An interactive shell is itself a step, which holds the job's CPUs.
        *(["--overlap"] if "SLURM_STEP_ID" in os.environ else []),
        f"--output={output}",
        *share.srun_options(resources),
        *srun_options(resources),
        *prefix.python(resources),
        *arguments,
    ]


class SrunRanks:
    def __init__(
        self,
        arguments: Sequence[str],
        topology: Topology,
        log: LogPath,
        resources: Resources,
        share: Share = WHOLE,
    ) -> None:
        self._log, self._first_rank_log = log("all"), log(0)
        self._wrapped, self._signal_at = not prefix.is_own(resources), math.inf
        self._srun = start(
            srun_command(arguments, topology, resources, log("%t"), share),
            self._log,
            environment.for_ranks(on_cpus=not topology.gpus) | share.variables(resources),
            signal.SIGTERM,
            stdin=subprocess.PIPE if self._wrapped else subprocess.DEVNULL,
        )

    def running(self) -> bool:
        if time.monotonic() > self._signal_at:
            self._signal_at = math.inf
            log = self._first_rank_log
            if not (log.exists() and HEARD.encode() in log.read_bytes()):
                self._srun.send_signal(signal.SIGUSR2)
        return self._srun.poll() is None

    def first_death(self) -> Death | None:
        code = self._srun.poll()
        said = self._log.read_text(errors="replace")
        if task := re.search(r"^srun: error: \S+: tasks? (\d+)[\d,-]*: (.+)\n", said, re.MULTILINE):
            how = _signal_behind(task[2]) if self._wrapped else task[2]
            return Death(int(task[1]), how, by_signal=not how.startswith("Exited"))
        if code or "Node failure" in said:
            return Death(None, " ".join(said.splitlines()[:3]), by_signal=False)
        return None

    def ask_to_stop(self) -> None:
        if not self._srun.stdin:
            self._srun.send_signal(signal.SIGUSR2)
            return
        # Slurm would give a signal to the runtime's helpers too, and one of them may be serving the
        # image's files. srun copies its input to every rank.
        with suppress(OSError):
            os.write(self._srun.stdin.fileno(), STOP)
        self._signal_at = time.monotonic() + _TO_BE_HEARD

    def dump_stacks(self) -> None:
        # srun passes neither signal on.
        with suppress(slurm.SlurmError):
            for number in (DUMP_STACKS, signal.SIGCONT):
                slurm.command("scancel", f"--signal={number:d}", slurm.own_id())

    def kill(self) -> None:
        self._srun.terminate()  # srun then sends SIGKILL to its tasks
        try:
            self._srun.wait(20)
        except subprocess.TimeoutExpired:
            self._srun.kill()
            self._srun.wait()
        if self._srun.stdin:
            self._srun.stdin.close()


def _signal_behind(how: str) -> str:
    """A shell or a runtime exits with 128 + N when the signal N has killed its child."""
    code = re.fullmatch(r"Exited with exit code (\d+)", how)
    number = int(code[1]) - 128 if code else 0
    return str(signal.strsignal(number)) if 0 < number < signal.SIGRTMIN - 2 else how


def start(
    command: Sequence[str],
    log: Path | None,
    variables: Mapping[str, str],
    when_orphaned: int,
    stdin: int = subprocess.DEVNULL,
) -> subprocess.Popen[bytes]:
    """Start a child that Ctrl-C does not reach, and that does not outlive this process."""
    prctl, set_parent_death_signal = ctypes.CDLL(None).prctl, 1
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") if log else nullcontext(subprocess.PIPE) as output:
        return subprocess.Popen(
            command,
            stdin=stdin,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=variables,
            start_new_session=True,
            preexec_fn=lambda: prctl(set_parent_death_signal, int(when_orphaned)),
        )
