"""Ranks meet by address, on the network that is named, and a wrong one is reported as such."""

import os
import subprocess
from functools import partial

import pytest

from launcher.config.slurm import SlurmConfig
from launcher.distributed import network
from launcher.errors import NodeError, RunError
from launcher.runs.attempts import Mailbox
from launcher.runs.plan import Topology
from tests import ranks, testbed
from tests.driver import Run

GLOO, NCCL = network.GLOO, network.NCCL
PAYLOAD = 2**20
NAMES = ["lo", "eth10", "eth1", "ib0", "ib1", "docker0"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("ib", ["ib0", "ib1"]),
        ("ib1,ib", ["ib1", "ib0"]),
        ("eth1", ["eth1", "eth10"]),
        ("=eth1,ib", ["eth1"]),
        ("^lo,docker,eth", ["ib0", "ib1"]),
        ("^=lo,ib,eth1", ["eth10", "ib0", "ib1", "docker0"]),
        ("hsn,", []),
    ],
)
def test_patterns_mean_what_they_do_to_nccl(pattern, expected):
    assert network.matching(pattern, NAMES) == expected


def _rank(cluster, host, rank, topology, folder, slurm, variables, prepare, met_before, answers):
    import torch
    import torch.distributed as dist

    from launcher.distributed import connect, rendezvous

    if cluster:
        cluster.enter(host)
    for name in (GLOO, NCCL, "MASTER_ADDR"):
        os.environ.pop(name, None)
    os.environ.update(variables | slurm.env)
    rendezvous._WAITS = (1,)
    try:
        prepare(host)
        store = rendezvous.meet(rank, topology, Mailbox(folder), slurm, 60, met_before)
        connect.join(rank, topology, torch.device("cpu"), store, 60)
        dist.all_reduce(torch.ones(PAYLOAD // 4))
        dist.barrier()
        answers.put((rank, [os.environ.get(name) for name in ("MASTER_ADDR", GLOO, NCCL)]))
    except Exception as error:
        answers.put((rank, error))


def meet(cluster, folder, hosts=("node1", "node2"), inherited=None, prepare=len, **settings):
    """What all ranks have set: rank 0's address, and gloo's and NCCL's interfaces."""
    met_before, nodes = settings.pop("met_before", False), len(set(hosts))
    topology = Topology(nodes=nodes, ranks_per_node=len(hosts) // nodes, gpus=False)
    context = ranks.context()
    answers = context.Queue()
    shared = topology, folder, SlurmConfig(**settings), inherited or {}, prepare, met_before
    processes = [
        context.Process(target=_rank, args=(cluster, host, rank, *shared, answers))
        for rank, host in enumerate(hosts)
    ]
    for process in processes:
        process.start()
    try:
        found = []
        for _ in processes:
            if isinstance(answer := answers.get(timeout=120)[1], Exception):
                raise answer
            found.append(tuple(answer))
    finally:
        for process in processes:
            process.kill()
            process.join()
    (agreed,) = set(found)
    return agreed


@pytest.mark.ranks
def test_one_node_needs_no_network_whatever_is_named(tmp_path):
    found = meet(None, tmp_path, ["here"] * 2, {"MASTER_ADDR": "x", GLOO: "hsn0"}, interface="hsn")
    assert found == ("127.0.0.1", "lo", None)


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("settings", "interface", "for_nccl"),
    [
        ({}, "eth0", None),
        ({"interface": "ib", "hosts": ["node1", "node1", "node2", "node2"]}, "ib0", "=ib0"),
        ({"interface": "ib0", "inherited": {GLOO: "eth0", NCCL: "hsn"}}, "ib0", "=ib0"),
        ({"interface": "docker,ib"}, "ib0", "=docker0,ib0"),
        ({"env": {NCCL: "^lo,docker,eth"}}, "ib0", "^lo,docker,eth"),
        ({"env": {GLOO: "ib"}}, "ib0", "=ib0"),
        ({"env": {"MASTER_ADDR": "10.78.0.2"}}, "ib0", None),
        ({"inherited": {NCCL: "hsn", "MASTER_ADDR": "node1"}}, "eth0", "hsn"),
    ],
)
def test_the_traffic_takes_the_named_network(cluster, tmp_path, settings, interface, for_nccl):
    before = {name: cluster.sent("node2", name) for name in ("eth0", "ib0")}
    address = cluster.address("node1", interface)
    assert meet(cluster, tmp_path, **settings) == (address, interface, for_nccl)
    assert [n for n in before if cluster.sent("node2", n) - before[n] > PAYLOAD / 2] == [interface]


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"interface": "hsn0"}, RunError, r'slurm.interface is "hsn0", but node\d has no such'),
        ({"interface": "lo"}, RunError, r"no such interface to other nodes"),
        ({"env": {GLOO: "hsn0"}}, RunError, rf'{GLOO} under slurm.env is "hsn0", but node\d'),
        ({"env": {"MASTER_ADDR": "localhost"}}, RunError, "MASTER_ADDR under .* of node1"),
        ({"interface": "docker0"}, RunError, "slurm.interface .* node2 cannot reach .* node1"),
        ({"interface": "docker0", "met_before": True}, NodeError, "node2 cannot reach"),
    ],
)
def test_a_wrong_network_is_named_with_the_nodes_own(cluster, tmp_path, settings, kind, words):
    with pytest.raises(kind, match=words) as raised:
        meet(cluster, tmp_path, **settings)
    assert "eth0 (10.77.0." in str(raised.value) and "ib0 (10.78.0." in str(raised.value)


def _on(where, command, host):
    if where in (host, "all"):
        subprocess.run(command.format(number=host[-1]), shell=True, check=True)


@pytest.mark.slurm
@pytest.mark.slow
def test_all_fall_back_to_a_network_that_joins_all(new_cluster, tmp_path):
    cluster, hosts = new_cluster(nodes=3), ["node1", "node2", "node3"]
    folders = [tmp_path / name for name in "abcd"]
    for folder in folders:
        folder.mkdir()
    cut_off = partial(_on, "node3", "ip route add unreachable 10.77.0.2/32")
    assert meet(cluster, folders[0], hosts, prepare=cut_off) == ("10.78.0.2", "ib0", None)
    only_v6 = "ip -4 address flush ib0; ip address add fd00::{number}/64 dev ib0 nodad"
    found = meet(cluster, folders[1], hosts, prepare=partial(_on, "all", only_v6), interface="ib")
    assert found == ("fd00::1", "ib0", "=ib0")
    down = partial(_on, "node3", "ip link set ib0 down")
    with pytest.raises(NodeError, match="down or has no address on node3"):
        meet(cluster, folders[2], hosts, prepare=down, interface="ib0")
    with pytest.raises(NodeError, match=r"node3 cannot reach rank 0 on node1.*firewall"):
        meet(cluster, folders[3], hosts)


@pytest.mark.slurm
@pytest.mark.slow
def test_two_nodes_train_although_their_names_do_not_resolve(new_cluster, tmp_path, llama):
    cluster = new_cluster(resolvable=False)
    assert not cluster.run("sh", "-c", "getent hosts node1 || true", host="node2")
    run = Run(tmp_path / "two", llama, cluster, steps=3, slurm={"nodes": 2, "interface": "hsn"})
    run.submit()
    testbed.wait_until(lambda: run.state() == "failed", "the wrong interface to be found")
    assert 'slurm.interface is "hsn", but node' in run.status()["error"]
    assert len(run.attempts()) == 1
    testbed.wait_until(lambda: not cluster.run("squeue", "--noheader"), "the job to end")
    run.submit("slurm.interface=null")
    run.wait_for_end()
    alone = Run(tmp_path / "alone", llama, steps=3)
    alone.submit()
    run.assert_ends_like(alone)
