"""With tiled MLPs and offloaded inputs, every engine gives the result of transformers and PEFT."""

import pytest
import torch

from launcher.distributed.control import Control
from launcher.runs import faults
from launcher.runs.plan import Topology
from launcher.runs.records import Attempt
from launcher.sizing import chunks, retry
from launcher.stages import out_of_memory, worker
from tests import tiny
from tests.engines.counting import built, passes_of_a_step
from tests.matrix import slow_except
from tests.ranks import gpu_ranks, on_ranks
from tests.simulated.waits import host_waits
from tests.training import runs

pytestmark = pytest.mark.ranks

ENGINES = ("ddp", "fsdp", "zero3")


def train_in_tiles(world, run, checkpointed):
    """The ranks' micro-batches differ in length, and so in their number of tiles."""
    chunks.TILE, chunks.HOST_PAGE = 48, 4096
    control = Control(
        activation_checkpointing=checkpointed, tiled_mlp=True, offloaded_layers=2 * checkpointed
    )
    return worker.train(run, world, control)


@pytest.mark.parametrize(
    ("architecture", "engine", "checkpointed"),
    slow_except(
        [("llama", "ddp", True), ("llama", "fsdp", True), ("qwen3_moe", "zero3", True)],
        [(a, e, c) for a in ("llama", "qwen3_moe") for e in ENGINES for c in (True, False)],
    ),
)
def test_tiles_and_offloading_change_nothing(architecture, engine, checkpointed, tmp_path, capsys):
    base = tiny.model(tmp_path / "base", architecture)
    run = runs.new_run(tmp_path, base, adapter={"target_modules": "all-linear"}, train={"steps": 4})
    runs.use(run, engine)
    assert all(on_ranks(2, train_in_tiles, run, checkpointed))
    assert "tile" not in "".join(capsys.readouterr()).replace(str(tmp_path), "")
    runs.assert_matches_reference(run, runs.by_reference(run))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("adapter", [{"lora_dropout": 0.2}, {"type": "none"}], ids=str)
def test_nor_with_dropout_or_all_weights_trained(adapter, engine, llama, tmp_path):
    tiled, whole = (
        runs.new_run(tmp_path / name, llama, adapter=adapter, train={"steps": 3})
        for name in ("tiled", "whole")
    )
    runs.use(tiled, engine)
    assert all(on_ranks(2, train_in_tiles, tiled, True))
    assert runs.train(whole)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert runs.column(tiled, key) == pytest.approx(runs.column(whole, key), abs=1e-4)


def _peak_and_waits(world, run, offloaded_layers):
    chunks.TILE, chunks.HOST_PAGE = 48, 4096
    loop = built(world, run, Control(None, True, None, True, offloaded_layers))
    passes_of_a_step(loop)
    work = loop.task.work(loop.examples, [0, 1, 2, 3], 1)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with host_waits() as waits:
        losses = loop.passes.backward(work, 4, 100, 1.0, 0)
    peak = torch.cuda.max_memory_allocated() - before
    gradients = [one.grad.cpu() for one in loop.task.module.parameters() if one.requires_grad]
    return peak, dict(waits), [losses.cpu(), *gradients]


@pytest.mark.gpu
def test_on_a_gpu_offloading_frees_memory_and_the_host_never_waits(tmp_path):
    base = tiny.model(tmp_path / "base", num_hidden_layers=6)
    run = runs.new_run(tmp_path, base, model={"dtype": "auto"})
    (kept, _, expected), (offloaded, waits, found) = (
        on_ranks(1, _peak_and_waits, run, layers, gpus=True)[0] for layers in (0, 6)
    )
    assert offloaded < kept
    assert waits == {}
    torch.testing.assert_close(found, expected)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_on_gpus_they_change_nothing_either(engine, llama, tmp_path):
    run = runs.new_run(tmp_path, llama, train={"steps": 3})
    runs.use(run, engine)
    assert all(on_ranks(gpu_ranks(), train_in_tiles, run, True, gpus=True))
    runs.assert_matches_reference(run, runs.by_reference(run))


def _attempt_on_a_small_gpu(world, run, attempt, room):
    """As a rank does it, on a GPU of which other processes leave only so much."""
    from tests.simulated import cuda

    cuda.set_per_process_memory_fraction(room / cuda.properties.total_memory)
    control = Control.of(attempt)
    try:
        worker.train(run, world, control)
    except torch.OutOfMemoryError as error:
        return faults.from_exception(error).model_copy(update={"reached": control.reached})
    return None


@pytest.mark.gpu
@pytest.mark.simulated
def test_after_the_gpu_runs_out_the_second_attempt_fits(tmp_path):
    """The plan's size is planted: a third of the true widths, and so of the activations."""
    base = tiny.model(tmp_path / "base", num_hidden_layers=6, intermediate_size=1024)
    run = runs.new_run(tmp_path, base, train={"steps": 2}, engine={"token_budget": 4096})
    size = run.plan().size.model_copy(update={"layers": 6, "hidden": 10, "intermediate": 340})
    run.write("plan", run.plan().model_copy(update={"size": size}))
    layout = Topology(nodes=1, ranks_per_node=1, gpus=True)
    first, second = (
        Attempt(number=n, job=None, layout=layout, nodes=[], from_step=0) for n in (1, 2)
    )
    (first.fault,) = on_ranks(1, _attempt_on_a_small_gpu, run, first, 24 * 2**20, gpus=True)
    assert first.fault.kind == "memory"
    assert retry.Shortage.read(first.fault.message)
    assert "memory ran out, so" in out_of_memory.lower(run, first, second)
    assert on_ranks(1, _attempt_on_a_small_gpu, run, second, 24 * 2**20, gpus=True) == [None]
    runs.assert_matches_reference(run, runs.by_reference(run))
