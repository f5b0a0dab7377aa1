"""The same promises on CUDA devices, real or simulated. They use two where there are two."""

import gc
import itertools
from unittest import mock

import pytest
import torch

from launcher import events
from launcher.distributed.control import Control
from launcher.runs.folder import Setup
from launcher.runs.plan import Topology
from launcher.stages import launched, worker
from launcher.stages.train import begin_attempt
from tests import ranks
from tests.engines.counting import built, passes_of_a_step
from tests.matrix import slow_except
from tests.objectives import cases as objectives
from tests.ranks import gpu_ranks, on_ranks
from tests.simulated.waits import host_waits
from tests.tasks import cases
from tests.training import runs

pytestmark = [pytest.mark.gpu, pytest.mark.ranks]
SHORT = {"steps": 4}


@pytest.fixture(scope="module")
def reference(llama, tmp_path_factory):
    return runs.by_reference(runs.new_run(tmp_path_factory.mktemp("reference"), llama, train=SHORT))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "fsdp-offload", "zero3", "zero3-offload"])
def test_an_interrupted_run_follows_the_reference(engine, dtype, llama, reference, tmp_path):
    """In step 3, a second rank is idle and sends a single token through."""
    # Simulated ranks are costly, so most cases in half precision make do with one.
    two = ranks.real_gpus or dtype == "float32" or (engine, dtype) == ("fsdp", "bfloat16")
    count = gpu_ranks() if two else 1
    run = runs.new_run(tmp_path, llama, model={"dtype": dtype}, train=SHORT)
    assert not runs.train(run, engine, count, stop_after_lines=2, gpus=True)
    assert runs.train(run, engine, count, gpus=True)
    if dtype == "float32":
        runs.assert_matches_reference(run, reference)
    else:
        runs.assert_follows_reference(run, reference, dtype)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_qlora_learns(kind, llama, tmp_path):
    run = runs.new_run(tmp_path, llama, model={"quantize": kind, "dtype": "auto"})
    assert runs.train(run, "ddp", gpu_ranks(), gpus=True)
    before, after = runs.column(run, "eval_loss")
    assert after < before - 0.3


@pytest.mark.parametrize(
    ("kind", "engine"),
    [("embedding", "ddp"), ("classifier", "zero2-offload"), ("reranker", "zero3"), ("dpo", "fsdp")],
)
def test_the_other_tasks_follow_a_cpu(kind, engine, tmp_path):
    on_cpu, on_gpus = (
        cases.new_run(tmp_path / dtype, kind, train={"steps": 2}, model={"dtype": dtype})
        for dtype in ("float32", "float16")
    )
    assert runs.train(on_cpu) and runs.train(on_gpus, engine, gpu_ranks(), gpus=True)
    # A temperature of 0.02 makes a cosine's rounding 50 times as large.
    expected = pytest.approx(runs.column(on_cpu, "loss"), abs=50 * torch.finfo(torch.float16).eps)
    assert runs.column(on_gpus, "loss") == expected


def _step_that_may_not_wait(world, run):
    loop = built(world, run)
    passes_of_a_step(loop)
    work = loop.task.work(loop.examples, [0, 1, 2, 3], 1)
    with host_waits() as waits:
        losses = loop.passes.backward(work, 4, 100, 1.0, 0)
    return loop.task.batching.mode, loop.task.shares, bool((losses > 0).all()), waits


def test_the_optimizations_hold_and_the_host_never_waits_between_micro_batches(llama, tmp_path):
    run = runs.new_run(tmp_path, llama, model={"dtype": "auto"})
    assert on_ranks(1, _step_that_may_not_wait, run, gpus=True) == [("packed", True, True, {})]


@pytest.mark.slow
def test_rounding_in_a_real_model_of_30_layers_turns_no_optimization_off(tmp_path):
    """The probe compares flash attention with the model's own, in bfloat16."""
    run = runs.new_run(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", model={"dtype": "bfloat16"})
    assert on_ranks(1, _batching, run, gpus=True) == [("packed", True)]


def _batching(world, run):
    task = built(world, run).task
    return task.batching.mode, task.shares


def _waits_by_step(world, run):
    """Of the real loop, from the end of one step to the end of the next."""
    loop, totals = built(world, run), []

    def note(event):
        if isinstance(event, events.Step):
            totals.append(waits.copy())

    loop.listeners = [*loop.listeners, note]
    loop.start(run.path / "start", None)
    with host_waits() as waits:
        loop.run(loop.checkpoints.resume(False, False))
    return [later - earlier for earlier, later in itertools.pairwise(totals)]


@pytest.mark.parametrize(
    ("engine", "count", "settings"),
    [
        ("ddp", 1, {}),
        ("ddp", 2, {}),
        ("fsdp", 1, {}),
        ("fsdp", 2, {}),
        ("ddp", 1, {"model": {"dtype": "auto", "quantize": "nf4"}}),
        ("fsdp", 1, {"adapter": {"lora_dropout": 0.1}}),
    ],
    ids=["ddp-1", "ddp-2", "fsdp-1", "fsdp-2", "ddp-nf4", "fsdp-dropout"],
)
def test_a_step_waits_at_most_three_times(engine, count, settings, llama, tmp_path):
    sections = {"model": {"dtype": "auto"}, "train": SHORT} | settings
    runs.use(run := runs.new_run(tmp_path, llama, **sections), engine)
    for steps in on_ranks(min(count, gpu_ranks()), _waits_by_step, run, gpus=True):
        assert len(steps) == 3
        assert all(1 <= waits.total() <= 3 for waits in steps), steps


def _memory_after_training(world, run, attempt):
    gc.disable()  # It may not come round before the next stage starts.
    with mock.patch("torch.cuda.empty_cache", wraps=torch.cuda.empty_cache) as empty_cache:
        before = torch.cuda.memory_allocated()
        launched._train(run, attempt, world)
    return torch.cuda.memory_allocated() - before, empty_cache.call_count


@pytest.mark.simulated  # A real GPU keeps cuBLAS's workspaces, which outweigh this model.
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_under_torchrun_the_later_stages_find_the_gpu_free(engine, llama, tmp_path):
    runs.use(run := runs.new_run(tmp_path, llama, train={"steps": 2}), engine)
    (run.path / "logs").mkdir(exist_ok=True)
    topology = Topology(nodes=1, ranks_per_node=2, gpus=True)
    attempt = begin_attempt(run, topology, ["localhost"], None).number
    (left, emptied), _ = on_ranks(2, _memory_after_training, run, attempt, gpus=True)
    assert run.result.exists()
    assert left < 1024 and emptied, left


def _on_a_v100(world, run):
    from tests.simulated import cuda

    cuda.properties.name, cuda.properties.major = "Tesla V100", 7
    heard = []
    with events.listening(heard.append):
        worker.train(run, world, Control())
    return [event.message for event in heard if isinstance(event, events.Warned)]


@pytest.mark.simulated
@pytest.mark.parametrize(("asked", "used"), [("auto", "float16"), ("bfloat16", "bfloat16")])
def test_a_v100_takes_float16_and_warns_of_bfloat16(asked, used, llama, reference, tmp_path):
    run = runs.new_run(tmp_path, llama, model={"dtype": asked}, train=SHORT)
    (warnings,) = on_ranks(1, _on_a_v100, run, gpus=True)
    assert run.read("setup", Setup).dtype == used
    warned = any("Tesla V100 has no hardware for bfloat16" in one for one in warnings)
    assert warned == (asked == "bfloat16")
    runs.assert_follows_reference(run, reference, used)


@pytest.mark.parametrize(
    ("task", "engine", "dtype"),
    slow_except(
        [("grpo", "ddp", "bfloat16")],
        [
            ("grpo", "ddp", "bfloat16"),
            ("grpo", "zero3", "float16"),
            ("grpo", "fsdp-offload", "bfloat16"),
            ("grpo", "zero3-offload", "float32"),
            ("classification", "fsdp", "float16"),
            ("reward", "zero3", "bfloat16"),
            ("orpo", "ddp", "float16"),
        ],
    ),
)
def test_the_objectives_with_rewards_and_heads_follow_a_cpu(task, engine, dtype, tmp_path):
    """A GPU draws other answers, so GRPO is compared by its first, greedy evaluation."""
    base = objectives.policy(tmp_path / "base")

    def new_run(name, dtype):
        sections = {"train": {"steps": 2, "warmup_steps": 0}, "model": {"dtype": dtype}}
        if task == "grpo":
            options = {"beta": 0.1, "max_new_tokens": 2}
            return objectives.grpo_run(tmp_path / name, base, options, **sections)
        rows = cases.preferences(7)
        rows = objectives.labelled(7, "multi_label") if task == "classification" else rows
        sections["task"] = {"type": "dpo", "loss": task} if task == "orpo" else {"type": task}
        return runs.new_run(tmp_path / name, base, rows, rows, **sections)

    on_cpu, on_gpus = new_run("cpu", "float32"), new_run("gpus", dtype)
    count = gpu_ranks() if ranks.real_gpus or engine != "ddp" else 1
    assert runs.train(on_cpu) and runs.train(on_gpus, engine, count, gpus=True)
    found, expected = (runs.column(run, "eval_loss")[0] for run in (on_gpus, on_cpu))
    assert found == pytest.approx(expected, rel=10 * torch.finfo(getattr(torch, dtype)).eps)
    assert runs.column(on_gpus, "grad_norm")[0] > 0
