"""The hosts of a cluster: network namespaces, joined by bridges inside that of `login`."""

import contextlib
import ctypes
import hashlib
import os
import pwd
import signal
import subprocess
from pathlib import Path

from tests.testbed.cache import output_of

NETWORKS = {"eth0": "10.77.0", "ib0": "10.78.0"}
"""Both join all hosts. Host names resolve to the first."""
DEAD_END, DEAD_END_ADDRESS = "docker0", "10.79.0.1"
"""Every host has this interface, with the same address, and it leads to no other host."""
CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWNET = 0x20000, 0x4000000, 0x40000000

# The cluster's commands come before the system's, and after what a test puts in front.
ENTER = """
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount -t tmpfs shm /dev/shm
ours=$2/commands: path= IFS=:
for folder in $PATH; do
  case $folder in /usr/* | /bin | /sbin) path=$path$ours ours= ;; esac
  path=$path$folder:
done
path=$path$ours
export PATH="${path%:}"
shift 2
exec "$@"
"""


class Hosts:
    def __init__(self, folder):
        self.folder = folder
        self.prefix = f"slurm-{hashlib.sha256(bytes(folder)).hexdigest()[:6]}-"

    def names(self):
        paths = Path("/run/netns").glob(f"{self.prefix}*")
        return sorted(path.name.removeprefix(self.prefix) for path in paths)

    def address(self, host, interface="eth0"):
        if interface == DEAD_END:
            return DEAD_END_ADDRESS
        number = 0 if host == "login" else int(host.removeprefix("node"))
        return f"{NETWORKS[interface]}.{number + 1}"

    def create(self, nodes, resolvable):
        known = ["login", *nodes] if resolvable else ["login"]
        lines = ["127.0.0.1 localhost", *(f"{self.address(host)} {host}" for host in known)]
        (self.folder / "hosts").write_text("\n".join(lines) + "\n")
        for host in ("login", *nodes):
            output_of("ip", "netns", "add", self.prefix + host)
        for network in NETWORKS:
            links = [f"link add {network} type bridge"]
            for node in nodes:
                port, peer = f"{node}-{network}", f"peer name {network} netns {self.prefix}{node}"
                links += [f"link add {port} type veth {peer}"]
                links += [f"link set {port} master {network} up"]
            self._ip("login", links)
        for host in ("login", *nodes):
            lines = [f"link add {DEAD_END} type bridge", "link set lo up"]
            for name in (*NETWORKS, DEAD_END):
                lines += [f"address add {self.address(host, name)}/24 dev {name}"]
                lines += [f"link set {name} up"]
            self._ip(host, lines)

    def remove(self):
        for host in self.names():
            self.power_off(host)
            output_of("ip", "netns", "delete", self.prefix + host)

    def on(self, host, user=None):
        """The words that run a command on that host.

        Another user keeps root's access to files, since Python and pytest's folders may be closed.
        """
        words = ["nsenter", f"--net=/run/netns/{self.prefix}{host}", "unshare", "--uts", "--mount"]
        words += ["sh", "-ec", ENTER, "sh", host, str(self.folder)]
        if user:
            entry = pwd.getpwnam(user)
            words += ["setpriv", f"--reuid={entry.pw_uid}", f"--regid={entry.pw_gid}"]
            words += ["--clear-groups", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
            words += ["env", f"USER={user}", f"LOGNAME={user}"]
        return words

    def enter(self, host):
        """Move this process, which must have one thread, to where `on` would start it."""
        libc = ctypes.CDLL(None, use_errno=True)
        with Path(f"/run/netns/{self.prefix}{host}").open() as net:
            if libc.setns(net.fileno(), CLONE_NEWNET) or libc.unshare(CLONE_NEWUTS | CLONE_NEWNS):
                raise OSError(ctypes.get_errno(), f"cannot enter {host}")
        output_of("mount", "--make-rprivate", "/")
        arguments = (host, self.folder, "printenv", "PATH")
        os.environ["PATH"] = output_of("sh", "-ec", ENTER, "sh", *arguments)

    def daemon(self, host, *command):
        """Run a command that leaves a process in the background."""
        with (log := self.folder / "daemons.log").open("a") as file:
            words = [*self.on(host), *map(str, command)]
            done = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        assert done.returncode == 0, f"{command}:\n{log.read_text()[-2000:]}"

    def processes(self, host):
        return [int(pid) for pid in output_of("ip", "netns", "pids", self.prefix + host).split()]

    def power_off(self, host):
        """End every process of the host. Only this class puts processes into its namespace."""
        while processes := self.processes(host):
            for pid in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def _ip(self, host, lines):
        output_of("ip", "-n", self.prefix + host, "-batch", "-", input="\n".join(lines) + "\n")
