"""The rules of a cluster, and the files that tell Slurm of them."""

import os
import re
from dataclasses import dataclass, field
from typing import ClassVar

from tests.testbed.slurm import SUITES

VERSIONS = tuple(SUITES)
GRACE_SECONDS = 60
ONE_JOB = "MaxSubmitJobsPerUser=1"
GPU_ONLY = "MinTRESPerJob=gres/gpu=1 Flags=DenyOnLimit"

SETTINGS = {
    "SlurmctldHost": "login",
    "SlurmUser": "root",
    "SlurmdParameters": "config_overrides",  # nodes claim more CPUs than the machine has
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "MpiDefault": "none",
    "MailProg": "/bin/true",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "GresTypes": "gpu",
    "SchedulerParameters": "sched_interval=1,bf_interval=1,batch_sched_delay=0",
    "ScronParameters": "enable",
    "PreemptType": "preempt/partition_prio",
    "EnforcePartLimits": "ALL",
    "KillWait": "10",
    "SlurmdTimeout": "30",
    "ReturnToService": "2",
    "MinJobAge": "3600",
}
PARTITIONS = {
    "batch": f"Nodes=ALL Default=YES MaxTime=2-0 GraceTime={GRACE_SECONDS}",
    "urgent": "Nodes=ALL PriorityTier=2 PreemptMode=OFF",
}
ACCEPT_CHANGES = "function slurm_job_modify() return slurm.SUCCESS end\n"


@dataclass
class Site:
    default_version: ClassVar[str] = "24.11"

    version: str = field(default_factory=lambda: Site.default_version)
    name: str = "test"
    nodes: int = 2
    node: str | list[str] = "CPUs=4 RealMemory=16000 Gres=gpu:absent:2"
    """The words after NodeName, for all nodes or for each. No GPU exists."""
    partitions: dict[str, str] = field(default_factory=PARTITIONS.copy)
    """By default, jobs in `urgent` preempt those in `batch`."""
    preempt_mode: str = "REQUEUE"
    settings: dict[str, str] = field(default_factory=dict)
    """Any keys of slurm.conf."""
    job_submit: str | None = None
    """Lua that defines slurm_job_submit."""
    resolvable: bool = True
    """Whether the nodes' names resolve. Slurm itself always has their addresses."""
    accounting: bool = False
    """Whether there is a database. The next three bring one."""
    qos: dict[str, str] = field(default_factory=dict)
    """The words of sacctmgr for each QoS. Jobs get `normal` unless they name another."""
    accounts: list[str] = field(default_factory=list)
    sister: str | None = None
    """The name of a second cluster with the same rules, hosts and database."""

    def __post_init__(self):
        self.accounting = bool(self.accounting or self.qos or self.accounts or self.sister)
        each = [self.node] * self.nodes if isinstance(self.node, str) else self.node
        self.by_node = {f"node{number}": words for number, words in enumerate(each, 1)}

    def write(self, folder, hosts, plumbing):
        """`plumbing` has the keys of slurm.conf that say where things are."""
        settings = SETTINGS | {"ClusterName": self.name, "PreemptMode": self.preempt_mode}
        if self.job_submit:
            (folder / "job_submit.lua").write_text(ACCEPT_CHANGES + self.job_submit)
            settings["JobSubmitPlugins"] = "lua"
        lines = [f"{key}={value}" for key, value in (settings | plumbing | self.settings).items()]
        for name, words in self.by_node.items():
            lines.append(f"NodeName={name} NodeAddr={hosts.address(name)} {words}")
        lines += [f"PartitionName={name} {words}" for name, words in self.partitions.items()]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "gres.conf").write_text("".join(self._gpus(folder)))
        if self.version != "22.05":
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")

    def _gpus(self, folder):
        for name, words in self.by_node.items():
            found = re.findall(r"\bgpu:(?:([\w.-]+):)?(\d+)\b", words)
            types = [kind for kind, count in found for _ in range(int(count))]
            for number, kind in enumerate(types):
                if not os.path.lexists(device := folder / f"gpu{number}"):
                    device.symlink_to("/dev/null")
                yield f"NodeName={name} Name=gpu {kind and f'Type={kind}'} File={device}\n"
