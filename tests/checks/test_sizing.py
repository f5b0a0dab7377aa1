from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import sizing as tables
from launcher.checks.size import model_size
from launcher.config.engine_file import engine_request
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import Topology
from launcher.runs.size import ModelSize
from launcher.sizing import memory, strategy
from launcher.sizing.memory import GIB
from tests import tiny


def llama(layers: int, hidden: int, intermediate: int) -> ModelSize:
    """Of Llama 3.1's family, with a LoRA of rank 16, and estimated by the formula."""
    layer = 2 * hidden * (hidden + 1024) + 3 * hidden * intermediate
    embedding = 2 * 128256 * hidden
    return ModelSize(
        parameters=layers * layer + embedding,
        trainable=16 * layers * (9 * hidden + 2048 + 3 * intermediate),
        largest_layer=layer,
        layers=layers,
        hidden=hidden,
        vocabulary=128256,
        intermediate=intermediate,
        embedding=embedding,
        fused_mlps=True,
    )


B8, B70, B405 = llama(32, 4096, 14336), llama(80, 8192, 28672), llama(126, 16384, 53248)


def config_of(quantize=None, **sections):
    least = {"output": "run", "data": {"train": "a.jsonl"}, "train": {"batch_size": 1024}}
    return Config.model_validate(
        {**least, "model": {"name": "a/b", "quantize": quantize}, **sections}
    )


def choose(size, nodes, gpus, gib, longest=1024, quantize=None, **engine):
    config = config_of(quantize, engine=engine)
    plan = SimpleNamespace(size=size, engine=engine_request(config)[0])
    topology = Topology(nodes=nodes, ranks_per_node=gpus or 1, gpus=gpus > 0)
    choice = strategy.choose(config, plan, topology, gib and gib * GIB, longest)
    strategy.require_possible(config, plan, topology, choice, gib and gib * GIB)
    return choice


@pytest.mark.parametrize(
    ("size", "nodes", "gpus", "gib", "engine"),
    [
        (B8, 4, 8, 80, "ddp"),
        (B8, 4, 4, 16, "fsdp within each node"),
        (B70, 4, 8, 80, "fsdp within each node"),
        (B70, 8, 1, 80, "zero3"),
        (B405, 4, 8, 80, "zero3"),
        (B8, 2, 0, None, "ddp"),
    ],
)
def test_auto_keeps_the_base_off_the_network_where_memory_allows(size, nodes, gpus, gib, engine):
    assert strategy.engine_name(choose(size, nodes, gpus, gib).engine) == engine


def test_activations_are_checkpointed_only_when_asked_for_or_needed():
    assert not choose(B8, 1, 1, 80).activation_checkpointing
    assert choose(B8, 1, 1, 80, activation_checkpointing=True).activation_checkpointing
    assert choose(B8, 1, 1, 80, longest=32768).activation_checkpointing
    assert choose(B8, 1, 1, 24).activation_checkpointing
    assert not choose(B8, 1, 1, 24, activation_checkpointing=False).activation_checkpointing


def test_no_more_layers_are_checkpointed_than_memory_demands():
    counts = [choose(B8, 1, 1, gib, longest=8192).recomputed_layers for gib in (32, 48, 56)]
    assert B8.layers > counts[0] > counts[1] > counts[2] > 0
    choice, topology = (
        choose(B8, 1, 1, 48, longest=8192),
        Topology(nodes=1, ranks_per_node=1, gpus=True),
    )
    fewer = choice.model_copy(update={"recomputed_layers": counts[1] - 1})
    needed = [
        memory.estimate(config_of(), B8, topology, one, 8192).total for one in (choice, fewer)
    ]
    assert needed[0] <= strategy.USABLE * 48 * GIB < needed[1]
    assert choose(B8, 1, 1, 80, activation_checkpointing=True).recomputed_layers is None


def test_the_formula_credits_fused_modules_only_where_they_are_used():
    usual = B8.model_copy(update={"fused_mlps": False})
    assert choose(B8, 1, 1, 22, 2048, "int8") == choose(usual, 1, 1, 22, 2048, "int8")
    assert choose(B8, 1, 1, 32, 2048, kernels="none") == choose(usual, 1, 1, 32, 2048)
    assert choose(B8, 1, 1, 32, 2048) != choose(usual, 1, 1, 32, 2048)


def test_routed_experts_beside_a_shared_one_are_not_taken_for_fused():
    def is_fused(kind, **settings):
        settings = AutoConfig.for_model(kind, **tiny.ARCHITECTURES["llama"], **settings)
        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(settings)
            adapted = get_peft_model(base, LoraConfig(target_modules=["down_proj"]))
        return model_size(base, adapted).fused_mlps

    assert is_fused("qwen2")
    assert not is_fused("qwen2_moe", num_experts=4, num_experts_per_tok=2)


def test_each_checkpointed_layer_saves_the_same_when_all_weights_are_trained():
    config, size = (
        config_of(adapter={"type": "none"}),
        B8.model_copy(update={"trainable": B8.parameters}),
    )
    choice, topology = choose(B8, 1, 1, 80), Topology(nodes=1, ranks_per_node=1, gpus=True)

    def needed(layers):
        update = {"activation_checkpointing": layers > 0, "recomputed_layers": layers or None}
        return memory.estimate(config, size, topology, choice.model_copy(update=update), 1024).total

    assert config.full
    assert needed(0) - needed(1) == pytest.approx(needed(1) - needed(2))


def test_a_base_that_crosses_the_network_gets_large_micro_batches_first():
    across = choose(B70, 8, 1, 80)
    assert (across.token_budget, across.activation_checkpointing) == (16384, True)


@pytest.mark.parametrize(
    ("gib", "engine"), [(200, "ddp"), (100, "fsdp within each node"), (60, "zero3")]
)
def test_on_cpus_auto_follows_the_memory_that_was_asked_for(gib, engine):
    config = config_of(slurm={"memory": f"{gib}G"})
    plan = SimpleNamespace(size=B8, engine=engine_request(config)[0])
    choice = strategy.choose(
        config, plan, Topology(nodes=8, ranks_per_node=4, gpus=False), None, 64
    )
    assert strategy.engine_name(choice.engine) == engine


def test_the_token_budget_follows_the_device_and_holds_the_longest_example():
    assert choose(B8, 1, 1, 40).token_budget < choose(B8, 1, 1, 80).token_budget
    assert choose(B8, 1, 0, None, longest=200).token_budget == 1024
    assert choose(B8, 1, 0, None, longest=3000).token_budget == 3000
    assert choose(B8, 1, 1, 80, token_budget=77).token_budget == 77


def test_an_engine_that_was_asked_for_is_never_replaced():
    assert choose(B8, 1, 8, 80, type="zero3").engine.kind == "deepspeed"
    with pytest.raises(InputError, match=r"with ddp, the weights alone take 131\.4 GiB"):
        choose(B70, 4, 8, 80, type="ddp")


def test_quantizing_or_offloading_fits_a_model_that_otherwise_is_refused():
    with pytest.raises(InputError, match="weights alone"):
        choose(B70, 1, 1, 80)
    assert choose(B70, 1, 1, 80, quantize="nf4").engine.kind == "ddp"
    offloaded = choose(B70, 1, 1, 80, offload=True)
    assert strategy.engine_name(offloaded.engine) == "zero3 with offload"
    topology = Topology(nodes=1, ranks_per_node=1, gpus=True)
    assert memory.host_memory(config_of(), B70, topology, offloaded, 1024) > 2 * B70.parameters


def test_a_base_of_4_bits_is_sharded_by_fsdp_and_one_of_8_not_at_all():
    assert strategy.engine_name(choose(B405, 1, 8, 80, quantize="nf4").engine).startswith("fsdp")
    assert strategy.engine_name(choose(B405, 8, 1, 80, quantize="nf4").engine) == "fsdp"
    with pytest.raises(InputError, match="with ddp, the weights alone"):
        choose(B405, 1, 8, 80, quantize="int8")


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("a100", 40),
        ("NVIDIA_A100-SXM4-80GB", 80),
        ("a100_3g.20gb", 20),
        ("v100-32g", 32),
        ("rtx3090", 24),
        ("a10g", 22),
        ("tesla", None),
    ],
)
def test_a_gpus_memory_is_read_from_its_type(name, gib):
    slurm = {"gpus_per_node": 1, "gpu_type": name}
    assert memory.gpu_memory(config_of(slurm=slurm)) == (gib and gib * GIB)
    assert memory.gpu_memory(config_of(slurm=slurm | {"gpu_memory": "7G"})) == 7 * GIB


@pytest.mark.slow
def test_the_sizing_page_is_what_auto_chooses(capsys):
    tables.main()
    page = Path(__file__).parents[2] / "docs" / "sizing.md"
    assert capsys.readouterr().out in page.read_text()
