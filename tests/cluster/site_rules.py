"""Each site's rules, from the sources that its file names, as a test cluster.

These are written apart from the site files, and are no copy of any site's own configuration.
Where the sources are silent, as on some nodes' memory, the figure is a guess.
"""

from dataclasses import dataclass, field

from tests.testbed import ONE_JOB

FILTER = """
function slurm_job_submit(job)
    local gpus = job.tres_per_node or ""
    local minutes = job.time_limit ~= slurm.NO_VAL and job.time_limit or nil
    local memory = job.min_mem_per_node or job.min_mem_per_cpu or job.mem_per_tres
    local account, features, qos = job.account or "", job.features or "", job.qos or ""
    %s
    return slurm.SUCCESS
end
"""


@dataclass
class Rules:
    nodes: list[str]
    partitions: dict[str, str]
    refuses: dict[str, str]
    """By the message, a condition in Lua."""
    answers: list[str]
    """What a user of the site adds."""
    routes: str = ""
    """Lua that chooses the partition."""
    qos: dict[str, str] = field(default_factory=dict)

    def cluster(self, accounting):
        tests = "\n".join(
            f'if {condition} then slurm.log_user("{message}"); return slurm.ERROR end'
            for message, condition in self.refuses.items()
        )
        rules = {
            "node": self.nodes,
            "partitions": self.partitions,
            "job_submit": FILTER % f"{tests}\n{self.routes}",
            "settings": {"SelectTypeParameters": "CR_Core_Memory", "DefMemPerCPU": "256"},
        }
        accounts = [one.partition("=")[2] for one in self.answers if "account" in one]
        return rules | ({"qos": self.qos, "accounts": accounts} if accounting else {})


def node(cores, threads, gib, more=""):
    return (
        f"Sockets=1 CoresPerSocket={cores} ThreadsPerCore={threads} RealMemory={gib * 1024} {more}"
    )


def gpu_nodes(*description):
    return [node(*description)] * 2


GPUS, CPUS = "Nodes=node[1-2]", "Nodes=node3"

SITES = {
    "perlmutter": Rules(
        [*gpu_nodes(64, 2, 250, "Gres=gpu:a100:4 Features=gpu"), node(128, 2, 500, "Features=cpu")],
        {"gpu": f"{GPUS} Default=YES OverSubscribe=EXCLUSIVE", "cpu": CPUS},
        {
            "name a kind of node": 'features ~= "gpu" and features ~= "cpu"',
            "name no partition": "job.partition",
            "the QoS is internal": 'qos:find("^gpu_")',
            "the default QoS is debug": '(qos == "" or qos == "debug") and (minutes or 0) > 30',
            "shared is for part of a node": 'qos == "shared" and job.min_nodes > 1',
        },
        ["slurm.account=m1234"],
        routes="job.partition = features",
        qos={"regular": "", "shared": "MaxTRESPerJob=node=1 Flags=DenyOnLimit"},
    ),
    "frontier": Rules(
        gpu_nodes(56, 1, 500, "Gres=gpu:8"),
        {"batch": f"{GPUS} Default=YES OverSubscribe=EXCLUSIVE MaxTime=12:00:00"},
        {"two hours below 92 nodes": "job.min_nodes < 92 and (minutes or 0) > 120"},
        ["slurm.account=abc123"],
        qos={"debug": f"{ONE_JOB} MaxWall=2:00:00 Flags=DenyOnLimit"},
    ),
    "lumi": Rules(
        [*gpu_nodes(56, 2, 480, "Gres=gpu:mi250:8"), node(128, 2, 224)],
        {
            "standard-g": f"{GPUS} OverSubscribe=EXCLUSIVE MaxTime=2-0",
            "small-g": f"{GPUS} MaxTime=3-0 MaxNodes=4",
            "small": f"{CPUS} MaxTime=3-0 MaxNodes=4",
        },
        {"name an account": 'account == ""'},
        ["slurm.account=project_465000001", "site.image=image.sif"],
    ),
    "leonardo": Rules(
        [*gpu_nodes(32, 1, 482, "Gres=gpu:a100:4"), node(64, 2, 500)],
        {
            "boost_usr_prod": f"{GPUS} MaxTime=24:00:00",
            "lrd_all_serial": f"{CPUS} Default=YES MaxTime=4:00:00 MaxNodes=1 MaxMemPerNode=30800",
        },
        {"four cores": 'job.partition == "lrd_all_serial" and job.min_cpus > 4'},
        ["slurm.account=iscrc_abc"],
    ),
    "jean-zay": Rules(
        [*gpu_nodes(96, 2, 468, "Gres=gpu:4 Features=h100"), node(48, 2, 3000)],
        {
            "gpu_p6": f"{GPUS} MaxTime=20:00:00",
            "prepost": f"{CPUS} MaxTime=20:00:00",
            "cpu_p1": f"{CPUS} Default=YES",
        },
        {
            "memory must not be asked for": "memory",
            "these hours are for H100s": 'job.partition ~= "prepost" and '
            'not (account:find("@h100$") and features == "h100" and gpus:find("gpu"))',
        },
        ["slurm.account=abc@h100"],
        routes='job.partition = job.partition or "gpu_p6"',
    ),
    "juwels": Rules(
        gpu_nodes(48, 2, 500, "Gres=gpu:4"),
        {"booster": f"{GPUS} OverSubscribe=EXCLUSIVE MaxTime=24:00:00"},
        {},
        ["slurm.account=abc"],
    ),
    "alliance": Rules(
        [*gpu_nodes(48, 1, 498, "Gres=gpu:h100:4"), node(192, 1, 750)],
        {"gpubase": f"{GPUS} MaxTime=7-0", "cpubase": f"{CPUS} Default=YES MaxTime=7-0"},
        {
            "give a time limit": "not minutes",
            "name no partition": "job.partition",
            "name the model of GPU": 'gpus ~= "" and not gpus:find("h100")',
        },
        ["slurm.account=def-someone"],
        routes='job.partition = gpus == "" and "cpubase" or "gpubase"',
    ),
    "alps": Rules(
        gpu_nodes(288, 1, 450, "Gres=gpu:4"),
        {"normal": f"{GPUS} Default=YES OverSubscribe=EXCLUSIVE MaxTime=12:00:00"},
        {},
        ["slurm.account=g123", "site.edf=image.toml"],
    ),
}
GENERIC = {
    "apptainer": ["site.image=image.sif"],
    "pyxis": ["site.image=image.sqsh", "site.mounts=/home,/scratch"],
}
"""These have no rules of their own, so they are combined with a site's."""
