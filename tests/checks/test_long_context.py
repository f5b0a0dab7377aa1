"""What the planner does for long rows, and whether the real code then holds what it estimates."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import sizing as tables
from launcher.checks.skeleton import adapted_skeleton
from launcher.config.engine_file import engine_request
from launcher.errors import InputError
from launcher.models import offloading
from launcher.models.attention.flash import FLASH
from launcher.models.hollow import HollowRun
from launcher.models.kernels.table import fuse
from launcher.runs.plan import Topology
from launcher.sizing import chunks, memory, strategy
from launcher.sizing.memory import GIB
from launcher.tasks.causal import CausalLoss, MicroBatch, all_labelled
from launcher.training.activations import decoder_layers, limit_activations
from tests.checks.test_activations import setting
from tests.checks.test_sizing import B8, choose, config_of

CPU = torch.device("cpu")
LONG = 131072
ONE_GPU = Topology(nodes=1, ranks_per_node=1, gpus=True)
IN_SLURM = {"gpus_per_node": 1}
"""There the job asks for the host memory that it needs."""


@pytest.fixture(scope="module")
def plan():
    return tables.counted(tables.LLAMAS["8B"], {}, LONG)


def live_at_most(folder, choice, monkeypatch):
    """The bytes of activations and of host pages, in a pass through all layers at full size."""
    run, pages = HollowRun(), []
    model, _ = adapted_skeleton(*setting(folder, adapter={"r": 16}), None, [])
    for module in model.modules():
        for name, one in module.named_parameters(recurse=False):
            values = run.hollow(one.shape, torch.float32 if one.requires_grad else torch.bfloat16)
            setattr(module, name, parameter := nn.Parameter(values, one.requires_grad))
            if one.requires_grad:
                parameter.grad = run.hollow(one.shape, torch.float32)
        for name, one in module.named_buffers(recurse=False):
            setattr(module, name, run.hollow(one.shape, one.dtype))

    def page(_):
        pages.append(run.hollow([chunks.HOST_PAGE], torch.uint8))
        return pages[-1]

    monkeypatch.setattr(offloading, "host_page", page)
    for layer in decoder_layers(model.get_base_model()):
        fuse(layer)
    limit_activations(model.get_base_model(), choice, CPU, pytest.fail)
    task = CausalLoss(model.train(), torch.bfloat16)
    task.batcher.use("packed")
    task.batcher.attention.assume(FLASH)
    with run.running():
        task(MicroBatch.of([all_labelled(np.arange(LONG) % 99)], 0, CPU)).sum().backward()
    return run.peak, sum(one.nbytes for one in pages)


@pytest.mark.parametrize("gib", [80, 48])
@pytest.mark.slow
def test_a_row_of_128k_tokens_through_an_8b_model_fits(gib, plan, tmp_path, monkeypatch):
    config = config_of(slurm=IN_SLURM)
    choice = strategy.choose(config, plan, ONE_GPU, gib * GIB, LONG)
    needed = memory.estimate(config, plan.size, ONE_GPU, choice, LONG)
    assert needed.total <= strategy.USABLE * gib * GIB

    tables.LLAMAS["8B"].save_pretrained(tmp_path)
    live, on_host = live_at_most(tmp_path, choice, monkeypatch)
    print(f"{needed.activations / GIB:.2f} GiB estimated, {live / GIB:.2f} live, {choice}")
    assert live <= needed.activations <= 1.1 * live
    assert on_host == memory.offloaded(config, plan.size, ONE_GPU, choice, LONG)


def test_each_measure_is_taken_only_when_the_ones_before_it_are_not_enough(plan):
    def measures(gib):
        choice = strategy.choose(config_of(slurm=IN_SLURM), plan, ONE_GPU, gib * GIB, LONG)
        return choice.activation_checkpointing, choice.tiled_mlp, choice.offloaded_layers > 0

    assert [measures(gib) for gib in (140, 80, 48)] == [
        (True, False, False),
        (True, True, False),
        (True, True, True),
    ]


def test_the_job_asks_for_the_host_memory_and_offloads_no_more_than_it_has(plan, monkeypatch):
    config = config_of(slurm=IN_SLURM)
    choice = strategy.choose(config, plan, ONE_GPU, 48 * GIB, LONG)
    without = choice.model_copy(update={"offloaded_layers": 0})
    least = memory.host_memory(config, plan.size, ONE_GPU, without, LONG)
    asked = strategy.host_request(config, plan, ONE_GPU, choice, 48 * GIB)
    assert asked >= least + choice.offloaded_layers * GIB

    def in_a_job_with(size):
        monkeypatch.setenv("SLURM_MEM_PER_NODE", str(size // 2**20))
        monkeypatch.setattr("os.sysconf", lambda _: 2**20)
        return strategy.choose(config, plan, ONE_GPU, 48 * GIB, LONG, running=True)

    assert in_a_job_with(asked) == choice
    assert in_a_job_with(least).offloaded_layers < choice.offloaded_layers

    short = config_of(slurm={"gpus_per_node": 1, "memory": "12G"})
    assert "may be too much" in strategy.choose(short, plan, ONE_GPU, 48 * GIB, LONG).reason
    assert "more slurm.memory" in strategy.advice(short, plan.size)


def test_gpus_of_unknown_size_get_the_host_memory_that_those_of_80_gib_need(plan):
    config, longer = config_of(slurm=IN_SLURM), plan.model_copy(update={"longest": 2**18})

    def asked(size):
        choice = strategy.choose(config, longer, ONE_GPU, size, longer.longest)
        return strategy.host_request(config, longer, ONE_GPU, choice, size)

    assert asked(None) == asked(80 * GIB) > asked(280 * GIB)


def test_the_config_has_the_last_word():
    asked = choose(B8, 1, 1, 80, tiled_mlp=True, offload_activations=True)
    assert (asked.tiled_mlp, asked.offloaded_layers, asked.recomputed_layers) == (True, 32, None)
    assert asked.activation_checkpointing
    for engine in (
        {"tiled_mlp": False, "offload_activations": False},
        {"activation_checkpointing": False},
    ):
        refused = choose(B8, 1, 1, 80, longest=LONG, **engine)
        assert (refused.tiled_mlp, refused.offloaded_layers) == (False, 0)
    assert not choose(B8, 1, 0, None, offload_activations=True).offloaded_layers
    both = {"offload_activations": True, "activation_checkpointing": False}
    with pytest.raises(InputError, match="Leave out one of the two"):
        engine_request(config_of(engine=both))
