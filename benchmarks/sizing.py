"""The tables of docs/sizing.md: what `engine.type: auto` would choose. Counted, not measured.

python -m benchmarks.sizing
"""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from benchmarks.turns import print_table
from launcher.artifacts.pinned import PinnedModel
from launcher.checks import size as sizes
from launcher.checks.skeleton import adapted_skeleton
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.batching import Batching
from launcher.runs.plan import PinnedData, Plan, Strategy, Topology
from launcher.sizing import memory, strategy
from launcher.sizing.memory import GIB

ROWS_PER_GPU, ROW_TOKENS = 8, 2048
NODES = (1, 2, 4, 16, 64)
LONG_ROWS = (2**15, 2**16, 2**17, 2**18)
MACHINES = ((8, 80), (4, 40))
"""GPUs in a node, and the GiB of each."""
_ONE_NODE = Topology(nodes=1, ranks_per_node=8, gpus=True)


def shape(kind: str, layers: int, hidden: int, wide: int, heads: int, **more: Any) -> Any:
    more = {"num_key_value_heads": 8, "num_attention_heads": heads} | more
    return AutoConfig.for_model(
        kind, num_hidden_layers=layers, hidden_size=hidden, intermediate_size=wide, **more
    )


LLAMAS = {
    "8B": shape("llama", 32, 4096, 14336, 32, vocab_size=128256),
    "70B": shape("llama", 80, 8192, 28672, 64, vocab_size=128256),
    "405B": shape("llama", 126, 16384, 53248, 128, vocab_size=128256),
}
_QWEN3_MOE = shape(
    "qwen3_moe", 48, 2048, 6144, 32, num_key_value_heads=4, head_dim=128, moe_intermediate_size=768
)
OTHERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Gemma-2-9B": (shape("gemma2", 42, 3584, 14336, 16), {}),
    "Gemma-3-12B": (shape("gemma3_text", 48, 3840, 15360, 16, sliding_window=1024), {}),
    "Qwen3-30B-A3B": (_QWEN3_MOE, {"adapter": {"experts": False}}),
    "Qwen3-30B-A3B, nf4": (
        _QWEN3_MOE,
        {"adapter": {"experts": False}, "model": {"name": "a/b", "quantize": "nf4"}},
    ),
    "Qwen3-30B-A3B, adapted experts": (_QWEN3_MOE, {"adapter": {"experts": True}}),
    "gpt-oss-20b": (shape("gpt_oss", 24, 2880, 2880, 64, num_local_experts=32), {}),
    "Qwen3.5-9B": (shape("qwen3_5_text", 32, 4096, 12288, 16, num_key_value_heads=4), {}),
}


def config_for(topology: Topology, sections: dict[str, Any]) -> Config:
    settings = {"output": "run", "model": {"name": "a/b"}, "data": {"train": "rows"}}
    train = {"batch_size": ROWS_PER_GPU * topology.ranks}
    slurm = {"gpus_per_node": topology.ranks_per_node}  # It asks for the host memory that it needs.
    return Config.model_validate(settings | {"train": train, "slurm": slurm} | sections)


def counted(architecture: Any, sections: dict[str, Any], longest: int = ROW_TOKENS) -> Plan:
    """As `check` counts it, from a config.json alone."""
    config = config_for(_ONE_NODE, sections)
    with tempfile.TemporaryDirectory() as folder:
        architecture.save_pretrained(folder)
        model = PinnedModel(name="a/b", revision=None, path=Path(folder), fingerprint="")
        adapted, size = adapted_skeleton(config, model, None, [])
        hybrid = "linear_attention" in (getattr(architecture, "layer_types", None) or ())
        plan = Plan(
            launcher_version="",
            model=model,
            data=PinnedData(fingerprints={}, cache=Path()),
            engine=EngineRequest(),
            size=size,
            longest=longest,
            batching=Batching(mode="padded" if hybrid else "packed"),
        )
        plan.size = sizes.counted(config, plan, _ONE_NODE, adapted)
    assert plan.size.activations, plan.size.not_counted
    return plan


def parts(architecture: Any, sections: dict[str, Any]) -> list[str]:
    plan, config = counted(architecture, sections), config_for(_ONE_NODE, sections)
    choice = strategy.choose(config, plan, _ONE_NODE, 80 * GIB, ROW_TOKENS)
    needed = memory.estimate(config, plan.size, _ONE_NODE, choice, ROW_TOKENS)
    figures = needed.weights, needed.training, needed.activations, needed.total
    return [*chosen(choice, plan), *(f"{one / GIB:.1f}" for one in figures)]


def chosen(choice: Strategy, plan: Plan) -> list[str]:
    layers = (choice.recomputed_layers or plan.size.layers) * choice.activation_checkpointing
    offloaded = f", {choice.offloaded_layers} offloaded" * (choice.offloaded_layers > 0)
    return [strategy.engine_name(choice.engine), f"{choice.token_budget:,}", f"{layers}{offloaded}"]


def cells(plan: Plan, topology: Topology, gpu: int) -> list[str]:
    config, size = config_for(topology, {}), plan.size
    choice = strategy.choose(config, plan, topology, gpu, ROW_TOKENS)
    try:
        strategy.require_possible(config, plan, topology, choice, gpu)
    except InputError:
        return ["refused", "", "", "", ""]
    needed = memory.estimate(config, size, topology, choice, ROW_TOKENS).total
    moved = 2 * 4 * size.trainable  # An all-reduce of float32 gradients.
    if choice.engine.kind == "deepspeed":
        micro_batches = math.ceil(ROWS_PER_GPU * ROW_TOKENS / choice.token_budget)
        moved += 2 * micro_batches * 2 * size.parameters
    return [
        *chosen(choice, plan),
        f"{needed / GIB:.0f}" + " (warned)" * (needed > strategy.USABLE * gpu),
        f"{moved * (1 - 1 / topology.nodes) / GIB:,.1f}",
    ]


def long_rows(tokens: int) -> Iterator[list[str]]:
    plan, one = counted(LLAMAS["8B"], {}, tokens), Topology(nodes=1, ranks_per_node=1, gpus=True)
    config = config_for(one, {})
    for gib in (80, 48):
        choice = strategy.choose(config, plan, one, gib * GIB, tokens)
        plain = choice.model_copy(update={"tiled_mlp": False, "offloaded_layers": 0})
        needed, without = (
            memory.estimate(config, plan.size, one, way, tokens).total for way in (choice, plain)
        )
        yield [
            *(f"{tokens:,}", str(gib), chosen(choice, plan)[2]),
            "yes" if choice.tiled_mlp else "no",
            f"{needed / GIB:.0f}" + " (warned)" * (needed > strategy.USABLE * gib * GIB),
            f"{without / GIB:.0f}",
            f"{memory.offloaded(config, plan.size, one, choice, tokens) / GIB:.0f}",
        ]


def main() -> None:
    header = ["Model", "Nodes", "Engine", "Token budget", "Layers checkpointed", "GiB per GPU"]
    plans = {name: counted(architecture, {}) for name, architecture in LLAMAS.items()}
    for gpus, gib in MACHINES:
        print(f"\n## Nodes of {gpus} GPUs with {gib} GiB\n")
        print_table(
            [*header, "GiB into a node per step"],
            (
                [
                    name,
                    str(nodes),
                    *cells(plan, Topology(nodes=nodes, ranks_per_node=gpus, gpus=True), gib * GIB),
                ]
                for name, plan in plans.items()
                for nodes in NODES
            ),
        )
    print("\n## Other architectures on one node of 8 GPUs with 80 GiB\n")
    gib = ["Weights", "Adapter and optimizer", "Activations", "GiB per GPU"]
    print_table(
        ["Model", *header[2:5], *gib], ([name, *parts(*case)] for name, case in OTHERS.items())
    )
    print("\n## Long rows through an 8B model on one GPU\n")
    measures = [header[4], "MLPs tiled", header[5]]
    print_table(
        ["Tokens in a row", "GPU, GiB", *measures, "GiB with neither", "GiB offloaded"],
        (line for tokens in LONG_ROWS for line in long_rows(tokens)),
    )


if __name__ == "__main__":
    main()
