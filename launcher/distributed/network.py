"""A node's network interfaces, and which of them the ranks use. It imports no torch."""

import contextlib
import ipaddress
import os
import socket
from dataclasses import dataclass

import psutil

from launcher.config.slurm import SlurmConfig
from launcher.errors import NodeError, RunError
from launcher.runs.plan import Topology

LOOPBACK = "127.0.0.1"
GLOO, NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


@dataclass(frozen=True)
class Network:
    """The interfaces of this node that may carry the ranks' traffic, the preferred one first."""

    interfaces: dict[str, list[str]]
    setting: str | None = None
    """What named them, as the user would look for it."""

    @property
    def addresses(self) -> list[str]:
        found = [address for own in self.interfaces.values() for address in own]
        return sorted(found, key=lambda address: ":" in address)

    def towards(self, address: str) -> str:
        """The interface that leads there, or else the preferred one."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        source = None
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # sends nothing: it only picks the route
            source = probe.getsockname()[0]
        return min(self.interfaces, key=lambda name: source not in self.interfaces[name])


def interfaces() -> dict[str, list[str]]:
    """All of them, each with its usable addresses. One that is down has none."""
    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    return {
        name: [
            one.address
            for one in ([] if name in down else addresses)
            if one.family in (socket.AF_INET, socket.AF_INET6) and "%" not in one.address
        ]
        for name, addresses in psutil.net_if_addrs().items()
    }


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def describe() -> str:
    """A sentence for a message."""
    listed = (f"{name} ({own[0] if own else 'down'})" for name, own in interfaces().items())
    return f"{socket.gethostname()} has {', '.join(listed)}."


def matching(pattern: str, names: list[str]) -> list[str]:
    """NCCL's syntax: a list of prefixes, which `^` turns into exclusions and `=` into names."""
    excluding, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    exact, pattern = pattern.startswith("="), pattern.removeprefix("=")
    found = [
        name
        for word in filter(None, map(str.strip, pattern.split(",")))
        for name in sorted(names, key=lambda name: name != word)  # eth1 before eth10
        if name == word or (name.startswith(word) and not exact)
    ]
    return [name for name in names if name not in found] if excluding else [*dict.fromkeys(found)]


def choose(topology: Topology, slurm: SlurmConfig | None) -> Network:
    """Raises if the config or the environment names an interface that this node cannot use."""
    slurm = slurm or SlurmConfig()
    backend, other = (NCCL, GLOO) if topology.gpus else (GLOO, NCCL)
    if topology.nodes == 1:
        if topology.gpus and os.environ.get(NCCL):
            _of_variable(NCCL, slurm, loopback=True)
        return Network({name: own for name, own in interfaces().items() if LOOPBACK in own})
    of_backend = None if _is_open(backend, slurm) else _of_variable(backend, slurm)
    if slurm.interface:
        return _named(slurm.interface, "slurm.interface")
    if of_backend:
        return of_backend
    if os.environ.get(other):
        # That library is not in use, so its variable may well be meant for other nodes.
        with contextlib.suppress(RunError, NodeError):
            return _of_variable(other, slurm)
    if not (usable := _usable()):
        raise NodeError(f"no network interface leads to another node. {describe()}")
    return Network(usable)


def use(network: Network, address: str, slurm: SlurmConfig | None) -> None:
    """Tell gloo and NCCL. `address` is one of rank 0's that all nodes have reached."""
    slurm = slurm or SlurmConfig()
    if address == LOOPBACK:
        os.environ[GLOO] = network.towards(address)
        return
    # gloo takes only whole names, and without one it binds whatever the host name resolves to.
    name = network.towards(address)
    if _is_open(GLOO, slurm):
        os.environ[GLOO] = name
    elif not set(os.environ[GLOO].split(",")) <= (usable := _usable()).keys():
        found = matching(os.environ[GLOO], list(usable))
        os.environ[GLOO] = name if name in found or not found else found[0]
    # Where nothing is named, NCCL's own choice knows more about the fabric.
    if network.setting and _is_open(NCCL, slurm):
        os.environ[NCCL] = "=" + ",".join(network.interfaces)


def setting_of(variable: str, slurm: SlurmConfig | None) -> str:
    where = "under slurm.env" if slurm and variable in slurm.env else "in the job's environment"
    return f"{variable} {where}"


def _is_open(variable: str, slurm: SlurmConfig) -> bool:
    """Whether it is ours to set. The config's key beats what a module or a profile has left."""
    return not os.environ.get(variable) or (bool(slurm.interface) and variable not in slurm.env)


def _usable(loopback: bool = False) -> dict[str, list[str]]:
    return {
        name: own
        for name, own in interfaces().items()
        if own and (loopback or not is_loopback(own[0]))
    }


def _of_variable(variable: str, slurm: SlurmConfig, loopback: bool = False) -> Network:
    return _named(os.environ[variable], setting_of(variable, slurm), loopback)


def _named(pattern: str, key: str, loopback: bool = False) -> Network:
    usable, setting = _usable(loopback), f'{key} is "{pattern}"'
    if names := matching(pattern, list(usable)):
        return Network({name: usable[name] for name in names}, setting)
    node, everything = socket.gethostname(), interfaces()
    if any(not everything[name] for name in matching(pattern, list(everything))):
        raise NodeError(
            f"{setting}, which is down or has no address on {node}. {describe()} Name another, "
            "or avoid the node with slurm.sbatch: {exclude: NODE}."
        )
    raise RunError(
        f"{setting}, but {node} has no such interface to other nodes. {describe()} Name one "
        "that joins the nodes, or leave the setting out."
    )
