"""What a step and a start do not do. These count work; the benchmarks time it."""

from collections import Counter

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, Gemma3ForConditionalGeneration

from launcher.engines.engine import blocks
from launcher.models.tensors import trainable
from launcher.models.towers import without_towers
from launcher.models.weights import Weights
from launcher.runs.plan import Strategy
from launcher.training import assembly
from launcher.training.activations import limit_activations
from launcher.training.checkpoints import TrainState
from tests import tiny
from tests.engines.counting import Operations, built, passes_of_a_step
from tests.engines.toy import TRAIN, WIDTH, Toy
from tests.ranks import on_ranks
from tests.tasks import cases
from tests.training import runs

pytestmark = pytest.mark.ranks


def exchanges_by_budget(world, run):
    loop, exchanges = built(world, run), []
    loop._step(TrainState())  # DDP and DeepSpeed learn the order of the layers here.
    loop._step(TrainState())
    for loop.token_budget in (10_000, 1):
        exchanges.append(passes_of_a_step(loop).count("allreduce", "reduce_scatter"))
    return exchanges


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_gradients_are_exchanged_once_however_many_micro_batches(engine, llama, tmp_path):
    run = runs.new_run(tmp_path, llama)
    runs.use(run, engine)
    for one_micro_batch, three in on_ranks(2, exchanges_by_budget, run):
        assert one_micro_batch == three > 0


def values_read_by_the_host(world, run):
    loop = built(world, run)
    loop.start(run.state / "start.bin")
    return passes_of_a_step(loop).count("_local_scalar_dense", "nonzero", "unique")


@pytest.mark.parametrize("kind", ["sft", "dpo", "embedding", "reranker"])
def test_the_host_reads_no_value_between_micro_batches(kind, llama, tmp_path):
    """On a GPU, each would make it wait. test_gpu.py asks CUDA itself."""
    run = runs.new_run(tmp_path, llama) if kind == "sft" else cases.new_run(tmp_path, kind)
    assert on_ranks(1, values_read_by_the_host, run) == [0]


def loading(world, engine):
    toy = Toy()
    stored = [parameter.data for parameter in toy.parameters()]
    with Operations() as seen:
        seen.watched = {tensor.untyped_storage().data_ptr() for tensor in stored}
        assembly.start_engine(
            toy, Weights(torch.float32), runs.ENGINES[engine], TRAIN, WIDTH, world
        )
    return seen.copied, seen.count("broadcast")


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_the_ranks_read_each_weight_once_between_them_and_send_none(engine):
    read, broadcasts = zip(*on_ranks(3, loading, engine), strict=True)
    assert sum(read) == sum(parameter.numel() for parameter in Toy().parameters())
    assert broadcasts == (0, 0, 0)


def whole_tensors_alive_while_loading(world, engine):
    toy, storages, alive = Toy(), [], []

    class Watched(Weights):
        def place(self, parameter, *arguments, **options):
            alive.append(sum(not storage.expired() for storage in storages))
            super().place(parameter, *arguments, **options)
            storages.append(StorageWeakRef(parameter.untyped_storage()))

    assembly.start_engine(toy, Watched(torch.float32), runs.ENGINES[engine], TRAIN, WIDTH, world)
    return max(alive), len(list(toy.layers[0].parameters()))


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_no_more_than_a_layer_is_whole_while_loading(engine):
    for most, in_a_layer in on_ranks(2, whole_tensors_alive_while_loading, engine):
        assert most <= in_a_layer


def most_layers_gathered(world, run):
    loop, counts = built(world, run), []
    layers = blocks(loop.task.batcher.model)
    weights = [layer.self_attn.q_proj.base_layer.weight for layer in layers]

    def count(*_):
        counts.append(sum(weight.ds_status.name != "NOT_AVAILABLE" for weight in weights))

    for layer in layers:
        layer.mlp.register_forward_pre_hook(count)
    for _ in range(4):  # DeepSpeed fetches ahead once it has traced a whole step.
        loop._step(TrainState())
    return max(counts)


def test_zero3_fetches_one_layer_ahead_and_no_more(tmp_path):
    base = tiny.model(tmp_path / "base", num_hidden_layers=8)
    run = runs.new_run(tmp_path, base)
    runs.use(run, "zero3")
    assert on_ranks(2, most_layers_gathered, run) == [2, 2]


def checkpoint_first(base, layers):
    choice = Strategy.model_construct(activation_checkpointing=True, recomputed_layers=layers)
    limit_activations(base, choice, torch.device("cpu"), pytest.fail)


def test_a_vision_tower_does_not_count_among_the_checkpointed_layers():
    text = tiny.ARCHITECTURES["llama"] | {"vocab_size": tiny.VOCABULARY}
    vision = {"num_hidden_layers": 3, "hidden_size": 8, "num_attention_heads": 2}
    with torch.device("meta"):
        base = without_towers(Gemma3ForConditionalGeneration)(
            AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
        )
    checkpoint_first(base, 1)
    layers = base.model.language_model.layers
    assert [layer.gradient_checkpointing for layer in layers] == [True, False]


def with_some_layers_checkpointed(world, run):
    def layer_runs_and_gradients(layers):
        loop, calls = built(world, run), Counter()
        base = loop.task.batcher.model
        if layers != 0:
            checkpoint_first(base, layers)
        for number, layer in enumerate(blocks(base)):
            layer.mlp.register_forward_pre_hook(lambda *_, number=number: calls.update([number]))
        loop.task.module.train()
        loop.task.module(loop.task.micro_batch(loop.examples, [[0, 1]], 0)).sum().backward()
        return [calls[0], calls[1]], [one.grad.numpy() for one in trainable(base).values()]

    return [layer_runs_and_gradients(layers) for layers in (0, 1, None)]


def test_only_the_chosen_layers_are_checkpointed(llama, tmp_path):
    (results,) = on_ranks(1, with_some_layers_checkpointed, runs.new_run(tmp_path, llama))
    counts, gradients = zip(*results, strict=True)
    assert counts == ([1, 1], [2, 1], [2, 2])
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)


def test_replicas_on_nodes_of_several_ranks_give_the_same_result(llama, tmp_path):
    run = runs.new_run(tmp_path, llama)
    assert runs.train(run, "ddp", 4, nodes=2)
    runs.assert_matches_reference(run, runs.by_reference(run))
