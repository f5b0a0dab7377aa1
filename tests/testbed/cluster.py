"""Slurm's daemons on the hosts, and what a test can do to them."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.testbed import accounting, slurm
from tests.testbed.cache import output_of
from tests.testbed.hosts import Hosts
from tests.testbed.site import Site
from tests.testbed.waiting import wait_until

PROGRAMS = ("apt-get", "dpkg-deb", "ip", "unshare")
PORT, SISTER_PORT = 6817, 6827


def what_is_missing():
    """Why no cluster can be started here, or None."""
    if absent := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"{', '.join(absent)} not installed"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "network namespaces need root"
    return None


@contextlib.contextmanager
def running(**rules):
    """A cluster with those fields of `Site`."""
    # Not under pytest's own folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        cluster = Cluster(folder)
        try:
            cluster.start(**rules)
            yield cluster
        finally:
            cluster.stop()


class Cluster:
    def __init__(self, folder, hosts=None):
        self.folder = Path(folder).resolve()
        self.hosts = hosts or Hosts(self.folder)
        self.site = self.sister = None

    @property
    def version(self):
        return self.site.version

    def on(self, host, user=None):
        """The words that run a command on that host."""
        return ["env", self._configuration(), *self.hosts.on(host, user)]

    def enter(self, host):
        """Move this process, which must have one thread, to where `on` would start it."""
        self.hosts.enter(host)
        os.environ["SLURM_CONF"] = f"{self.folder}/slurm.conf"

    def run(self, *command, host="login", user=None):
        words = [*self.on(host, user), *map(str, command)]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def job(self, job_id):
        words = self.run("scontrol", "--oneliner", "show", "job", job_id).split()
        return dict(word.split("=", 1) for word in reversed(words) if "=" in word)

    def address(self, host, interface="eth0"):
        return self.hosts.address(host, interface)

    def sent(self, host, interface="eth0"):
        """How many bytes the host has sent through that interface."""
        table = self.run("cat", "/proc/net/dev", host=host).splitlines()
        return int(next(row for row in table if row.split()[0] == f"{interface}:").split()[9])

    def start(self, **rules):
        self.site = Site(**rules)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o755)
        for name in ("commands", "plugins"):
            (self.folder / name).unlink(missing_ok=True)
            (self.folder / name).symlink_to(slurm.installed(self.version) / name)
        self.hosts.create(list(self.site.by_node), self.site.resolvable)
        self._start_munge()
        self._configure(PORT)
        if self.site.sister:
            self.sister = Cluster(self.folder / "sister", self.hosts)
            self.sister.site = dataclasses.replace(self.site, name=self.site.sister, sister=None)
            self.sister._configure(SISTER_PORT)
        if self.site.accounting:
            accounting.start(self)
        self._boot()
        if self.sister:
            self.sister._boot()
        accounting.limit(self)

    def stop(self):
        self.hosts.remove()

    def rebuild(self):
        """Begin anew under the same name: no job is known, and the next one has the id 1."""
        assert not self.site.accounting, "the database and the sister would outlive this"
        self.stop_controller()
        for name in self.site.by_node:
            self.power_off(name)
        for name in ("controller", *self.site.by_node):
            shutil.rmtree(self.folder / name)
        self._boot()

    def start_controller(self):
        self.daemon("login", "slurmctld")

    def stop_controller(self):
        os.kill(pid := self._pid("login"), signal.SIGTERM)
        wait_until(lambda: pid not in self.hosts.processes("login"), "the controller to end")

    def start_node(self, name):
        stepd = self.hosts.folder / "commands" / "slurmstepd"
        self.daemon(name, "slurmd", "-c", "-N", name, "-d", stepd)

    def power_off(self, host):
        self.hosts.power_off(host)

    def kill_processes_of(self, job):
        for name in self.site.by_node:
            for pid in self.hosts.processes(name):
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
                    if f"SLURM_JOB_ID={job}".encode() in variables:
                        os.kill(pid, signal.SIGKILL)

    @contextlib.contextmanager
    def replaced(self, node, path, by=None):
        """Jobs on that node find `by` at the path, or else an empty folder."""
        there = ("nsenter", f"--target={self._pid(node)}", "--mount")
        output_of(*there, "mount", *(("--bind", by) if by else ("-t", "tmpfs", "empty")), path)
        try:
            yield
        finally:
            output_of(*there, "umount", "--lazy", path)

    def wait_for(self, condition, what, seconds=60):
        """For a daemon. A failure quotes the logs, which vanish with the cluster."""
        try:
            wait_until(condition, what, seconds)
        except AssertionError as error:
            logs = (f"== {p.name}\n{p.read_text()[-1500:]}" for p in self.folder.glob("*.log"))
            raise AssertionError("\n".join([str(error), *logs])) from None

    def _pid(self, host):
        return int((self.folder / f"{host}.pid").read_text())

    def _configuration(self):
        return f"SLURM_CONF={self.folder}/slurm.conf"

    def daemon(self, host, program, *arguments, variables=()):
        # By its whole path, since a daemon starts itself again to read its settings.
        path = self.hosts.folder / "commands" / program
        self.hosts.daemon(host, "env", self._configuration(), *variables, path, *arguments)

    def _start_munge(self):
        (munge := self.folder / "munge").mkdir(exist_ok=True)
        (munge / "key").write_bytes(os.urandom(128))
        (munge / "key").chmod(0o600)
        files = [f"--{name}-file={munge}/{name}" for name in ("key", "pid", "log", "seed")]
        self.daemon("login", "munged", "--force", f"--socket={munge}/socket", *files)

    def _configure(self, port):
        shared, own = self.hosts.folder, self.folder
        plumbing = {
            "PluginDir": shared / "plugins",
            # A credential's life is also the delay after a requeue.
            "AuthInfo": f"socket={shared}/munge/socket,cred_expire=10",
            "SlurmctldPort": port,
            "SlurmdPort": port + 1,
            "StateSaveLocation": own / "controller",
            "SlurmctldPidFile": own / "login.pid",
            "SlurmctldLogFile": own / "login.log",
            "SlurmdSpoolDir": own / "%n",
            "SlurmdPidFile": own / "%n.pid",
            "SlurmdLogFile": own / "%n.log",
        }
        if self.site.accounting:
            plumbing |= accounting.settings(shared)
        own.mkdir(exist_ok=True)
        self.site.write(own, self.hosts, plumbing)

    def _boot(self):
        for name in ("controller", *self.site.by_node):
            (self.folder / name).mkdir(exist_ok=True)
        self.start_controller()
        for name in self.site.by_node:
            self.start_node(name)
        idle = ("sinfo", "--all", "--noheader", "--Node", "--states=idle", "--format=%N %t")
        wanted = {f"{name} idle" for name in self.site.by_node}
        self.wait_for(lambda: set(self.run(*idle).splitlines()) == wanted, "the nodes")
