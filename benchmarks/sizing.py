"""The tables of docs/sizing.md: what `engine.type: auto` would choose. Nothing is measured.

python -m benchmarks.sizing
"""

import math
from pathlib import Path

from benchmarks.turns import print_table
from launcher.artifacts.pinned import PinnedModel
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import PinnedData, Plan, Topology
from launcher.runs.size import ModelSize
from launcher.sizing import memory, strategy
from launcher.sizing.memory import GIB

ROWS_PER_GPU, ROW_TOKENS = 8, 2048
NODES = (1, 2, 4, 16, 64)
MACHINES = ((8, 80), (4, 40))
"""GPUs in a node, and the GiB of each."""


def llama(layers: int, hidden: int, intermediate: int) -> ModelSize:
    """Of Llama 3.1's family, with a LoRA of rank 16 on all linear layers."""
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


MODELS = {
    "8B": llama(32, 4096, 14336),
    "70B": llama(80, 8192, 28672),
    "405B": llama(126, 16384, 53248),
}


def cells(size: ModelSize, topology: Topology, gpu: int) -> list[str]:
    train = {"batch_size": ROWS_PER_GPU * topology.ranks}
    settings = {"output": "run", "model": {"name": "a/b"}, "data": {"train": "rows"}}
    config = Config.model_validate(settings | {"train": train})
    plan = Plan(
        launcher_version="",
        model=PinnedModel(name="a/b", revision=None, path=Path(), fingerprint=""),
        data=PinnedData(fingerprints={}, cache=Path()),
        engine=EngineRequest(),
        size=size,
    )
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
        strategy.engine_name(choice.engine),
        f"{choice.token_budget:,}",
        str((choice.recomputed_layers or size.layers) * choice.activation_checkpointing),
        f"{needed / GIB:.0f}" + " (warned)" * (needed > strategy.USABLE * gpu),
        f"{moved * (1 - 1 / topology.nodes) / GIB:,.1f}",
    ]


def main() -> None:
    header = ["Model", "Nodes", "Engine", "Token budget", "Layers checkpointed", "GiB per GPU"]
    for gpus, gib in MACHINES:
        print(f"\n## Nodes of {gpus} GPUs with {gib} GiB\n")
        print_table(
            [*header, "GiB into a node per step"],
            (
                [
                    name,
                    str(nodes),
                    *cells(size, Topology(nodes=nodes, ranks_per_node=gpus, gpus=True), gib * GIB),
                ]
                for name, size in MODELS.items()
                for nodes in NODES
            ),
        )


if __name__ == "__main__":
    main()
