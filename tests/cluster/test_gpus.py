"""GPUs are counted without torch, and used where Slurm does not manage them."""

import json
import os
import sys

import pytest

from launcher.cluster import gpus, topology
from launcher.config.schema import Config
from launcher.runs.plan import Topology
from launcher.sizing.memory import GIB, gpu_memory
from tests.training import runs

LEAST = {"output": "run", "model": {"name": "base"}, "data": {"train": "rows"}}
ROCM, CUDA = {"hip": "6.4"}, {"__version__": "2.14.1", "cuda": "13.0"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two of NVIDIA's GPUs, and four of AMD's, one of which belongs to another job."""
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: A100'; echo '  MIG 1g'; echo 'GPU 1: A100'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for number, (simds, minor) in enumerate([(0, 0), *((440, 128 + n) for n in range(4))]):
        (tmp_path / str(number)).mkdir()
        text = f"cpu_cores_count 0\nsimd_count {simds}\ndrm_render_minor {minor}\n"
        (tmp_path / str(number) / "properties").write_text(text)
    (tmp_path / "dri").mkdir()
    for name in ("kfd", *(f"dri/renderD{minor}" for minor in (0, 128, 129, 131))):
        (tmp_path / name).touch()
    monkeypatch.setattr(gpus, "DEVICES", tmp_path)
    monkeypatch.setattr(gpus, "AMD_AGENTS", tmp_path)
    for maker in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{maker}_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("build", "visible", "expected"),
    [
        (CUDA, {}, 2),
        (CUDA, {"CUDA": "GPU-8932f937", "ROCR": ""}, 1),
        (CUDA, {"CUDA": "0,-1,1"}, 1),
        (CUDA, {"CUDA": "NoDevFiles"}, 0),
        (ROCM, {}, 3),
        (ROCM, {"ROCR": "0,2"}, 2),
        (ROCM, {"ROCR": "0,2", "HIP": "1", "CUDA": ""}, 1),
        (ROCM, {"CUDA": ""}, 0),
    ],
)
def test_a_local_run_has_a_rank_for_each_gpu_that_torch_would_see(
    machine, build, visible, expected, monkeypatch
):
    monkeypatch.setattr(gpus, "torch_build", lambda: build)
    for maker, value in visible.items():
        monkeypatch.setenv(f"{maker}_VISIBLE_DEVICES", value)
    planned = topology.planned(Config.model_validate(LEAST))
    assert (planned.ranks, planned.gpus) == (expected or 1, expected > 0)


def test_the_build_is_read_as_torch_has_it():
    import torch

    found = gpus.torch_build()
    assert (found["cuda"], found["hip"]) == (torch.version.cuda, torch.version.hip)


@pytest.mark.parametrize(
    ("gpu_type", "cuda", "refused"),
    [
        ("tesla_v100s-pcie", "13.0", True),
        ("v100", "12.6", False),
        ("v100", None, False),
        ("a100", "13.0", False),
        (None, "13.0", False),
    ],
)
def test_cuda_13_is_known_to_lack_old_gpus(gpu_type, cuda, refused):
    assert bool(gpus.lacking_kernels(gpu_type, CUDA | {"cuda": cuda})) == refused


@pytest.mark.parametrize(("name", "gib"), [("mi250", 64), ("amd_mi250x", 64), ("MI300X", 192)])
def test_the_memory_of_amds_gpus_is_known(name, gib):
    assert gpu_memory(Config.model_validate(LEAST | {"slurm": {"gpu_type": name}})) == gib * GIB


def test_only_a_slurm_job_on_cpus_hears_of_idle_gpus(machine, monkeypatch):
    on_cpus, on_gpus = (Topology(nodes=1, ranks_per_node=1, gpus=has) for has in (False, True))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert not topology.idle_gpus(on_cpus)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert "has 5 GPUs" in topology.idle_gpus(on_cpus)
    assert not topology.idle_gpus(on_gpus)


def _train_in_a_job(world, run, path):
    from launcher.distributed.control import Control
    from launcher.stages.worker import train

    os.environ.update(PATH=path, SLURM_JOB_ID="1")
    return train(run, world, Control())


@pytest.mark.ranks
@pytest.mark.slow
def test_the_run_keeps_that_warning(machine, llama, tmp_path):
    from launcher.runs import warnings
    from tests.ranks import on_ranks

    run = runs.new_run(tmp_path / "job", llama, train={"steps": 2})
    assert on_ranks(1, _train_in_a_job, run, os.environ["PATH"]) == [True]
    assert any("slurm.gpu_request: none" in message for message in warnings.of_stages(run))


SHOW = """
import json, sys
from launcher.cluster.topology import allocated
from launcher.config.schema import Config
from launcher.errors import InputError
for settings in json.loads(sys.argv[1]):
    try:
        print(allocated(Config.model_validate(settings)))
    except InputError as error:
        print(error)
"""


@pytest.mark.slurm
def test_an_allocation_without_gres_has_the_gpus_that_the_config_names(new_cluster):
    cluster = new_cluster(node="CPUs=4 RealMemory=16000")
    configs = [
        LEAST | {"slurm": {"gpus_per_node": 3, "gpu_request": how}} for how in ("none", "gres")
    ]
    program = sys.executable, "-c", SHOW, json.dumps(configs)
    used, refused = cluster.run("salloc", "--nodes=2", *program).splitlines()
    assert used == str(Topology(nodes=2, ranks_per_node=3, gpus=True))
    assert "set slurm.gpu_request: none" in refused
