"""The same promises on CUDA devices, with NCCL. They use two where there are two."""

import pytest
import torch

from tests.engines.counting import built, passes_of_a_step
from tests.ranks import gpu_ranks, on_ranks
from tests.training import runs

pytestmark = [pytest.mark.gpu, pytest.mark.ranks]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "fsdp-offload", "zero3", "zero3-offload"])
def test_an_interrupted_run_follows_the_reference(engine, dtype, llama, tmp_path):
    run = runs.new_run(tmp_path, llama, model={"dtype": dtype})
    assert not runs.train(run, engine, gpu_ranks(), stop_after_lines=4, gpus=True)
    assert runs.train(run, engine, gpu_ranks(), gpus=True)
    if dtype == "float32":
        runs.assert_matches_reference(run, runs.by_reference(run))
    else:
        runs.assert_follows_reference(run, runs.by_reference(run), dtype)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_qlora_learns(kind, llama, tmp_path):
    run = runs.new_run(tmp_path, llama, model={"quantize": kind, "dtype": "auto"})
    assert runs.train(run, "ddp", gpu_ranks(), gpus=True)
    before, after = runs.column(run, "eval_loss")
    assert after < before - 0.3


def _step_that_may_not_wait(world, run):
    loop = built(world, run)
    passes_of_a_step(loop)
    work = loop.task.work(loop.examples, [0, 1, 2, 3], 1)
    torch.cuda.set_sync_debug_mode("error")
    losses = loop.passes.backward(work, 4, 100, 1.0, 0)
    torch.cuda.set_sync_debug_mode("default")
    return loop.task.batching.mode == "packed", loop.task.shares, bool((losses > 0).all())


def test_the_optimizations_hold_and_the_host_never_waits_between_micro_batches(llama, tmp_path):
    run = runs.new_run(tmp_path, llama, model={"dtype": "auto"})
    assert on_ranks(1, _step_that_may_not_wait, run, gpus=True) == [(True, True, True)]
