"""Each rank finds a GPU of its own, under the variables that a real srun gives it."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from launcher.cluster import environment
from launcher.distributed import devices
from launcher.errors import NodeError, RunError
from launcher.runs import faults
from launcher.runs.plan import Topology

PAIR = Topology(nodes=1, ranks_per_node=2, gpus=True)
BOTH = "--ntasks-per-node=2 --gres=gpu:2"
REQUESTS = [
    (BOTH, "", False),
    ("--ntasks-per-node=2 --gpus-per-task=1", "", True),
    ("--ntasks=2 --gpus-per-task=1", "", True),
    ("--ntasks-per-node=1 --cpus-per-task=2 --gpus-per-task=absent:2", "", False),
    (BOTH, "--gpus-per-task=1", True),
    (BOTH, "--gpu-bind=single:1", True),
    (BOTH, "--gpu-bind=verbose,map_gpu:1,0", True),
    (BOTH, "--gpu-bind=none", False),
    (f"{BOTH} --gpu-bind=map_gpu:1,0", "", True),
]
START_RANKS = """
import sys, time
from pathlib import Path
from launcher.cluster import ranks, topology
from launcher.config.schema import Config
folder, *options = sys.argv[1:]
least = {"output": "run", "model": {"name": "base"}, "data": {"train": "rows"}}
config = Config.model_validate(least | {"slurm": {"srun": options}})
show = "import json, os; print(json.dumps(dict(os.environ)))"
log = lambda rank: Path(folder, f"{rank}.log")
started = ranks.SrunRanks(["-c", show], topology.allocated(config), log, config.slurm)
while started.running():
    time.sleep(0.05)
sys.exit(started.first_death())
"""


def assert_each_has_its_own(cluster, folder, request, srun, bound):
    folder.mkdir()
    program = sys.executable, "-c", START_RANKS, folder, *srun.split()
    cluster.run("salloc", "--nodes=1", *request.split(), *program)
    taken = []
    for rank in range(2):
        variables = json.loads((folder / f"{rank}.log").read_text().splitlines()[-1])
        seen = variables.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        with environment.replaced(variables):
            assert bool(devices.binding()) == bound == (len(seen) == 1)
            taken.append(seen[devices.own_index(rank, PAIR, len(seen))])
    assert sorted(taken) == ["0", "1"]


@pytest.mark.slurm
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] * (n not in (1, 3, 5)))
        for n, case in enumerate(REQUESTS)
    ],
    ids=str,
)
def test_ranks_take_different_gpus_however_slurm_binds_them(cluster, tmp_path, case):
    assert_each_has_its_own(cluster, tmp_path / "logs", *case)


@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.parametrize("version", ["22.05", "newest"])
def test_so_they_do_under_other_versions(new_cluster, tmp_path, version):
    cluster = new_cluster(version=version)
    for number, case in enumerate(REQUESTS):
        assert_each_has_its_own(cluster, tmp_path / str(number), *case)


def test_neighbours_that_are_bound_to_the_same_few_share_them_out():
    four = Topology(nodes=2, ranks_per_node=4, gpus=True)
    with environment.replaced({"SLURMD_TRES_BIND": "gres/gpu:closest+gres/nic:none"}):
        assert [devices.own_index(rank, four, 2) for rank in range(4, 8)] == [0, 1, 0, 1]
    with environment.replaced({}):
        assert [devices.own_index(rank, four, 2) for rank in range(4, 8)] == [0, 1, None, None]


@pytest.fixture
def build(monkeypatch):
    """Stands in for what torch says of itself and of the GPUs."""

    def pretend(visible, cuda=None, hip=None):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)

    with environment.replaced({}):
        yield pretend


@pytest.mark.parametrize(
    ("seen", "kind", "words"),
    [
        ({"visible": 0}, RunError, "It is a CPU build"),
        ({"visible": 0, "hip": "6.4"}, NodeError, "a build for AMD's.* driver"),
        ({"visible": 1, "cuda": "12.8"}, NodeError, "sees 1 on .* for 2 ranks"),
    ],
)
def test_a_missing_gpu_is_put_down_to_its_cause(build, seen, kind, words):
    build(**seen)
    with pytest.raises(kind, match=words):
        devices.working_device(1, PAIR)


def test_amds_gpus_are_not_picked_from_twice(build):
    build(0, hip="6.4")
    os.environ.update(ROCR_VISIBLE_DEVICES="2,3", CUDA_VISIBLE_DEVICES="2,3")
    os.environ.update(GPU_DEVICE_ORDINAL="2,3", HIP_VISIBLE_DEVICES="1")
    with pytest.raises(NodeError):
        devices.working_device(0, PAIR)
    left = {name: value for name, value in os.environ.items() if "DEVICE" in name}
    assert left == {"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1"}


def test_a_build_without_kernels_for_the_gpu_ends_the_run_with_advice(build, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    build(2, cuda="13.0")
    gpu = SimpleNamespace(name="Tesla V100", major=7, minor=0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(RunError, match=r"V100 \(sm_70\) .* only for sm_75, sm_80.* CUDA 12.6"):
        devices.working_device(0, PAIR)


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("RuntimeError: HIP error: invalid device function", "for this GPU"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found 12040)", "nvidia-smi"),
        ("DistBackendError: NCCL error\nDuplicate GPU detected : rank 1 and rank 0", "same GPU"),
    ],
)
def test_what_another_attempt_cannot_mend_is_not_retried(message, advice):
    fault = faults.from_text(message)
    assert fault.kind == "error" and advice in fault.advice
