"""A real, throw-away Slurm cluster on this machine. It needs root.

    python -m tests.testbed start FOLDER [NODES]
    python -m tests.testbed login FOLDER COMMAND...
    python -m tests.testbed stop FOLDER

Each host has its own network namespace, host name and /dev/shm. The hosts are joined by a bridge
inside the login node's namespace, and nothing leads out of it: fetch models beforehand. Files are
shared. Jobs in the partition `urgent` preempt those in `batch`. There is no accounting database.
Every node advertises two GPUs of the type `absent`, which do not exist.
"""

import contextlib
import ctypes
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare")
SUBNET = "10.77.0"
GRACE_SECONDS = 60
CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWNET = 0x20000, 0x4000000, 0x40000000

SETTINGS = {
    "ClusterName": "test",
    "SlurmctldHost": "login",
    "SlurmUser": "root",
    "AuthInfo": "socket={folder}/munge/socket,cred_expire=10",  # also the delay after a requeue
    "StateSaveLocation": "{folder}/controller",
    "SlurmctldPidFile": "{folder}/login.pid",
    "SlurmctldLogFile": "{folder}/login.log",
    "SlurmdSpoolDir": "{folder}/%n",
    "SlurmdPidFile": "{folder}/%n.pid",
    "SlurmdLogFile": "{folder}/%n.log",
    "SlurmdParameters": "config_overrides",  # nodes claim more CPUs than the machine has
    "ProctrackType": "proctrack/linuxproc",
    "MailProg": "/bin/true",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "GresTypes": "gpu",
    "SchedulerParameters": "sched_interval=1,bf_interval=1,batch_sched_delay=0",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    "EnforcePartLimits": "ALL",
    "KillWait": "10",
    "SlurmdTimeout": "30",
    "ReturnToService": "2",
    "MinJobAge": "3600",
}

ENTER = """
hostname "$1"
mount --bind "$2" /etc/hosts
mount -t tmpfs shm /dev/shm
shift 2
exec "$@"
"""


def what_is_missing():
    """Why no cluster can be started here, or None."""
    if absent := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"{', '.join(absent)} not installed"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "network namespaces need root"
    return None


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.prefix = f"slurm-{hashlib.sha256(bytes(self.folder)).hexdigest()[:6]}-"

    def on(self, host):
        """The words that run a command on that host."""
        return [
            *("env", f"SLURM_CONF={self.folder}/slurm.conf"),
            *("nsenter", f"--net=/run/netns/{self.prefix}{host}", "unshare", "--uts", "--mount"),
            *("sh", "-ec", ENTER, "sh", host, str(self.folder / "hosts")),
        ]

    def enter(self, host):
        """Move this process, which must have one thread, to where `on` would start it."""
        libc = ctypes.CDLL(None, use_errno=True)
        with Path(f"/run/netns/{self.prefix}{host}").open() as net:
            if libc.setns(net.fileno(), CLONE_NEWNET) or libc.unshare(CLONE_NEWUTS | CLONE_NEWNS):
                raise OSError(ctypes.get_errno(), f"cannot enter {host}")
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["sh", "-ec", ENTER, "sh", host, self.folder / "hosts", "true"], check=True)
        os.environ["SLURM_CONF"] = f"{self.folder}/slurm.conf"

    def run(self, *command, host="login"):
        done = subprocess.run([*self.on(host), *map(str, command)], capture_output=True, text=True)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def job(self, job_id):
        words = self.run("scontrol", "--oneliner", "show", "job", job_id).split()
        return dict(word.split("=", 1) for word in reversed(words) if "=" in word)

    def start(self, nodes=2):
        names = [f"node{number}" for number in range(1, nodes + 1)]
        addresses = {name: f"{SUBNET}.{n}" for n, name in enumerate(["login", *names], 1)}
        self._configure(addresses)
        self._wire(addresses)
        munge = self.folder / "munge"
        files = [f"--{name}-file={munge}/{name}" for name in ("key", "pid", "log", "seed")]
        self._daemon("login", "munged", "--force", f"--socket={munge}/socket", *files)
        self.start_controller()
        for name in names:
            self.start_node(name)
        idle = ("sinfo", "--noheader", "--partition=batch", "--states=idle", "--format=%D")
        wait_until(lambda: self.run(*idle) == str(nodes), f"the nodes (see {self.folder})", 60)

    def start_controller(self):
        self._daemon("login", "slurmctld")

    def stop_controller(self):
        pid = int((self.folder / "login.pid").read_text())
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: pid not in self._processes("login"), "the controller to end")

    def start_node(self, name):
        self._daemon(name, "slurmd", "-c", "-N", name)

    def power_off(self, host):
        """End every process of the host. Only this class puts processes into its namespace."""
        while processes := self._processes(host):
            for pid in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def kill_processes_of(self, job):
        for path in Path("/run/netns").glob(f"{self.prefix}node*"):
            for pid in self._processes(path.name.removeprefix(self.prefix)):
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
                    if f"SLURM_JOB_ID={job}".encode() in variables:
                        os.kill(pid, signal.SIGKILL)

    def stop(self):
        for path in Path("/run/netns").glob(f"{self.prefix}*"):
            self.power_off(path.name.removeprefix(self.prefix))
            _ip("netns", "delete", path.name)

    def _processes(self, host):
        return [int(pid) for pid in _ip("netns", "pids", self.prefix + host).split()]

    def _daemon(self, host, *command):
        with (self.folder / "daemons.log").open("a") as log:
            subprocess.run(
                [*self.on(host), *command],
                check=True,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _configure(self, addresses):
        for name in ("munge", "controller", *addresses):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        key = self.folder / "munge" / "key"
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        hosts = {"localhost": "127.0.0.1"} | addresses
        (self.folder / "hosts").write_text("".join(f"{a} {name}\n" for name, a in hosts.items()))
        lines = [f"{key}={value.format(folder=self.folder)}" for key, value in SETTINGS.items()]
        lines += [
            f"NodeName=node[1-{len(addresses) - 1}] CPUs=4 RealMemory=16000 Gres=gpu:absent:2",
            f"PartitionName=batch Nodes=ALL Default=YES MaxTime=2-0 GraceTime={GRACE_SECONDS}",
            "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF",
        ]
        (self.folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        devices = "".join(f"Name=gpu Type=absent File=/dev/{d}\n" for d in ("zero", "full"))
        (self.folder / "gres.conf").write_text(devices)

    def _wire(self, addresses):
        login = self.prefix + "login"
        for host, address in addresses.items():
            namespace = self.prefix + host
            _ip("netns", "add", namespace)
            if host == "login":
                _ip("-n", login, "link", "add", "eth0", "type", "bridge")
            else:
                peer = ("peer", "name", "eth0", "netns", namespace)
                _ip("-n", login, "link", "add", host, "type", "veth", *peer)
                _ip("-n", login, "link", "set", host, "master", "eth0", "up")
            _ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                _ip("-n", namespace, "link", "set", interface, "up")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["start", folder, *count]:
            if missing := what_is_missing():
                sys.exit(missing)
            Cluster(folder).start(*map(int, count))
        case ["login", folder, *command]:
            os.execvp("env", [*Cluster(folder).on("login"), *command])
        case ["stop", folder]:
            Cluster(folder).stop()
        case _:
            sys.exit(__doc__)
