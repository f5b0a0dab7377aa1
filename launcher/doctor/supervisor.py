"""The job: it surveys the nodes, and then starts and watches ranks as a train job does."""

import os
import socket
import time
from functools import partial
from pathlib import Path

from launcher import locks
from launcher.cluster import slurm
from launcher.cluster.ranks import LocalRanks, LogPath, Ranks, SrunRanks
from launcher.cluster.topology import planned
from launcher.cluster.watch import TimeLimit
from launcher.config.slurm import SlurmConfig
from launcher.doctor import findings, survey
from launcher.doctor.folder import Scratch
from launcher.doctor.report import ENGINES, Diagnosis, failed, listed, ok, upcoming
from launcher.runs.attempts import Mailbox
from launcher.runs.records import Attempt, Fault
from launcher.stages.attempt import supervise
from launcher.stages.signals import Received, noting_stop_signals

_SURVEY_SECONDS = 300
"""It takes a second, but a node may first have to fetch a container image."""
_STOP_MARGIN = 20
_REPORT_IT = "If the log shows no fault of the installation, report it with `doctor --json`."
_FIXES = {
    "devices": "Load the driver's module in slurm.setup, and give a container the GPUs (--nv or "
    "--rocm). If it is always this node, avoid it with slurm.sbatch: {exclude: NODE}.",
    **dict.fromkeys(ENGINES, f"Until it is mended, choose another engine.type. {_REPORT_IT}"),
}


def job(folder: str) -> None:
    """What the queued job calls."""
    with noting_stop_signals() as received:
        Supervisor(Scratch(Path(folder)), os.environ["SLURM_JOB_ID"], received).examine()


class Supervisor:
    def __init__(self, scratch: Scratch, job: str | None, received: Received) -> None:
        self.scratch, self.job, self.received = scratch, job, received
        self.config = scratch.run.config()
        self.topology = planned(self.config)
        self.names = slurm.node_names() if job else [socket.gethostname()]
        self.limit = TimeLimit(job, _STOP_MARGIN) if job else None

    def examine(self) -> None:
        if self.config.slurm:
            lines = len(self.config.slurm.setup)
            after = f", and {lines} setup line{'s' * (lines > 1)} ran" if lines else ""
            self.scratch.post(ok("setup", f"The job started on {self.names[0]}{after}."))
        self._survey()
        number = 0
        # A check that fails ends the ranks, so they start again for those that do not need it.
        while self._next() and not self.received.signals:
            if not self._attempt(number := number + 1):
                break
        if not self.received.signals:
            self.scratch.finish()

    def _next(self) -> str | None:
        return upcoming(self.scratch.checks())

    def _start(self, arguments: list[str], log: LogPath) -> Ranks:
        if self.config.slurm:
            return SrunRanks(arguments, self.topology, log, self.config.slurm)
        return LocalRanks(arguments, self.topology, log)

    def _survey(self) -> None:
        scratch, order, per_node = self.scratch, self.scratch.order(), self.topology.ranks_per_node
        assert order
        # With one name for all ranks, srun writes the file, and the nodes need not see it.
        output, errors = scratch.run.logs / "survey.log", scratch.run.logs / "survey.srun.log"
        left = self.limit.seconds_left() - _STOP_MARGIN if self.limit else _SURVEY_SECONDS
        patience = min(left, _SURVEY_SECONDS)
        site = self.config.slurm or SlurmConfig()
        arguments = survey.Question(
            folder=scratch.path,
            order=order,
            topology=self.topology,
            interface=site.interface,
            variables=list(site.env),
        ).arguments
        with locks.held(scratch.lock, warn=None):
            ranks = self._start(arguments, lambda rank: errors if rank == "all" else output)
            deadline = time.monotonic() + patience
            try:
                while ranks.running() and time.monotonic() < deadline and not self.received.signals:
                    time.sleep(0.1)
                death = ranks.first_death()
            finally:
                ranks.kill()
        if self.received.signals:
            return
        said = output.read_text(errors="replace") if output.exists() else ""
        answers = survey.answers(said)
        nodes = [one.model_copy(update={"name": self.names[n]}) for n, one in answers.items()]
        scratch.post_nodes(nodes)
        if not (silent := [name for n, name in enumerate(self.names) if n not in answers]):
            scratch.post(*findings.of_survey(nodes, scratch, order, self.topology))
        elif death:
            # The others may only have been killed for this one's failure.
            where = listed(silent) if death.rank is None else self.names[death.rank // per_node]
            scratch.post(_no_start(where, survey.other_lines(said) or [death.how]))
        else:
            scratch.post(
                failed(
                    "python",
                    f"{listed(silent)} did not answer within {patience:.0f} s.",
                    "A file system may hang there, or the image may be slow to fetch. If it is "
                    "always this node, avoid it with slurm.sbatch: {exclude: NODE}.",
                )
            )

    def _attempt(self, number: int) -> bool:
        """Whether another may follow."""
        run = self.scratch.run
        attempt = Attempt(
            number=number, job=self.job, layout=self.topology, nodes=self.names, from_step=0
        )
        mailbox = Mailbox.of(run, number)
        mailbox.open(attempt)
        arguments = ["-u", "-m", "launcher.doctor.rank", str(run.path), str(number)]
        ranks = self._start(arguments, partial(run.rank_log, number))
        fault = supervise(run, self.config, attempt, ranks, self.received, self.limit)
        if self.received.signals or not (fault and (name := self._next())):
            return False
        phases = [heartbeat.phase for heartbeat in mailbox.heartbeats().values()]
        blamed = mailbox.heartbeats().get(fault.rank or 0)
        if name == "devices" and blamed and blamed.phase != "starting":
            if len(phases) == self.topology.ranks and "starting" not in phases:
                self.scratch.post(ok("devices", "torch starts, and every rank has its device."))
            else:
                cut_short = "because rendezvous failed"
                self.scratch.post(Diagnosis(name=name, status="not_run", message=cut_short))
            name = "rendezvous"
        self.scratch.post(self._failure(name, fault))
        return fault.kind != "stop"

    def _failure(self, name: str, fault: Fault) -> Diagnosis:
        fix = _FIXES.get(name, _REPORT_IT)
        if fault.kind == "stop":
            fix = "Try again. If starting Python takes minutes here, use a container image."
        elif name == "rendezvous" or (name == "all-reduce" and fault.kind != "memory"):
            fix = findings.network_fix(self.scratch.nodes())
        elif name == "devices" and not self.topology.gpus:
            fix = "Mend the installation, so that `import torch` works on the nodes."
        elif fault.kind in ("killed", "communication", "node"):
            fix = fault.advice or fix
        return failed(name, str(fault), fix)


def _no_start(where: str, said: list[str]) -> Diagnosis:
    causes = [line for line in said if not line.startswith("srun: ")] or said
    return failed(
        "python",
        f"The launcher does not start on {where}: {causes[-1].strip()}",
        "Name an interpreter that every node has in slurm.python, with this version of the "
        "launcher installed, and check the options in slurm.srun. slurm.setup cannot change the "
        "interpreter.",
    )
