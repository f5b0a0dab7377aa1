"""The ranks find rank 0 by the addresses that it posts, so no node's name has to resolve."""

import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from launcher.config.slurm import SlurmConfig
from launcher.distributed import network
from launcher.distributed.network import LOOPBACK, Network
from launcher.errors import NodeError, RunError
from launcher.runs.attempts import Address, Mailbox
from launcher.runs.plan import Topology

_WAITS = (2, 4, 8)
"""Seconds for an address to answer, round by round. Rank 0 listens before it posts."""
_MASTER = "MASTER_ADDR"


def meet(
    rank: int,
    topology: Topology,
    mailbox: Mailbox,
    slurm: SlurmConfig | None,
    timeout: int,
    met_before: bool = False,
) -> dist.Store:
    """The ranks' store. The collectives are then set to use the network on which they met.

    If an earlier attempt has `met_before`, a network that fails is put down to the node.
    """
    patience = timedelta(seconds=timeout)
    own = network.choose(topology, slurm)
    if rank == 0:
        posted, store = _listen(own, topology, slurm, patience)
        mailbox.post("address", 0, posted)
    else:
        while (found := mailbox.address()) is None:
            time.sleep(0.1)
        posted, host = found, LOOPBACK
        if rank >= topology.ranks_per_node:
            host = _reach(posted, met_before)
        store = dist.TCPStore(host, posted.port, topology.ranks, timeout=patience)
        if rank % topology.ranks_per_node == 0:
            store.set(f"reached/{rank}", str(posted.hosts.index(host)))
    if rank == 0:
        # The preferred network may join only some of the nodes.
        firsts = range(topology.ranks_per_node, topology.ranks, topology.ranks_per_node)
        choice = max((int(store.get(f"reached/{first}")) for first in firsts), default=0)
        store.set("reached/all", posted.hosts[choice])
    agreed = store.get("reached/all").decode()
    network.use(own, agreed, slurm)
    os.environ.update(MASTER_ADDR=agreed, MASTER_PORT=str(posted.port))
    return store


def follow_launcher(topology: Topology, slurm: SlurmConfig | None) -> None:
    """Under torchrun the ranks have met already, but the collectives still need their network."""
    if topology.nodes > 1 and slurm and slurm.interface:
        own = network.choose(topology, slurm)
        network.use(own, own.addresses[0], slurm)


def _listen(
    own: Network, topology: Topology, slurm: SlurmConfig | None, patience: timedelta
) -> tuple[Address, dist.Store]:
    """On a port that the kernel chooses, so that two jobs never clash."""
    hosts, setting = ([LOOPBACK], None) if topology.nodes == 1 else _offered(own, slurm)
    both = any(":" in host for host in hosts) and socket.has_dualstack_ipv6()
    listener = socket.create_server(
        (LOOPBACK if topology.nodes == 1 else "", 0),
        family=socket.AF_INET6 if both else socket.AF_INET,
        dualstack_ipv6=both,
        backlog=4096,
    )
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK,
        port,
        topology.ranks,
        is_master=True,
        timeout=patience,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return Address(node=socket.gethostname(), hosts=hosts, port=port, setting=setting), store


def _offered(own: Network, slurm: SlurmConfig | None) -> tuple[list[str], str | None]:
    """Rank 0's addresses, the preferred one first, and the setting that chose them."""
    node = socket.gethostname()
    if name := os.environ.get(_MASTER):
        setting = f'{network.setting_of(_MASTER, slurm)} is "{name}"'
        resolved = _resolve(name)
        local = [address for found in network.interfaces().values() for address in found]
        if hosts := [one for one in resolved if one in local and not network.is_loopback(one)]:
            return hosts, setting
        # Debian has a host's own name stand for its loopback.
        if name.partition(".")[0] not in (node.partition(".")[0], os.getenv("SLURMD_NODENAME")):
            raise RunError(
                f"{setting}, which is no address of {node}, where rank 0 runs, that other nodes "
                f"could reach. {network.describe()} Leave {_MASTER} out, and name the network in "
                "slurm.interface."
            )
    # The address that goes by the node's name is the one that a site is sure to route.
    usual = [] if own.setting else _resolve(node)
    return sorted(own.addresses, key=lambda address: address not in usual), own.setting


def _resolve(name: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _reach(posted: Address, met_before: bool) -> str:
    """The first of rank 0's addresses that answers this node."""
    local = {address for found in network.interfaces().values() for address in found}
    # A container bridge has the same address on every node.
    why = dict.fromkeys(posted.hosts, "it is this node's address too")
    for seconds in _WAITS:
        for host in (host for host in posted.hosts if host not in local):
            try:
                socket.create_connection((host, posted.port), seconds).close()
            except OSError as error:
                why[host] = error.strerror or "no answer"
            else:
                return host
        time.sleep(1)
    tried = ", ".join(f"{host} ({reason})" for host, reason in why.items())
    problem = (
        f"{socket.gethostname()} cannot reach rank 0 on {posted.node}, at port {posted.port} of "
        f"{tried}. {network.describe()}"
    )
    if posted.setting:
        raise (NodeError if met_before else RunError)(
            f"{posted.setting}, but {problem} Name a network that joins the nodes, or leave the "
            "setting out."
        )
    raise NodeError(
        f"{problem} These are all its addresses, so slurm.interface cannot help: ask the site "
        "whether a firewall stands between the nodes."
    )
