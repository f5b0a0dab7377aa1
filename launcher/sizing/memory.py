"""How much memory a rank will need. `benchmarks/memory.py` compares this with measurements."""

import re
from dataclasses import dataclass

from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.runs.plan import Strategy, Topology
from launcher.runs.size import ModelSize
from launcher.sizing.chunks import rows_in_a_chunk

MIB, GIB = 1024**2, 1024**3
MARGIN = 1.5
"""Slurm kills a job that passes its memory, so this much more than the estimate is asked for."""

_CPU_RUNTIME = 450 * MIB
"""Python with torch, transformers and PEFT imported."""
_GPU_RUNTIME = 3 * GIB // 2
"""CUDA's context, workspaces and NCCL's buffers."""
_GPU_HOST_RUNTIME = 6 * GIB

_QUANTIZED_BYTES = {"nf4": 0.57, "int8": 1.0}
_GPU_GIB = {
    **{"t4": 15, "p100": 16, "v100": 16, "a10": 22, "a10g": 22, "l4": 22, "a30": 24, "a5000": 24},
    **{"3090": 24, "4090": 24, "a100": 40, "a40": 45, "l40": 45, "l40s": 45, "a6000": 48},
    **{"h100": 80, "gh200": 95, "h200": 140, "b200": 179, "mi210": 64, "mi300x": 192},
}
"""Where a name stands for several sizes, the smallest."""


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device."""

    weights: int
    training: int
    """Gradients and optimizer state, and an adapter's own values."""
    activations: int
    runtime: int

    @property
    def total(self) -> int:
        return self.weights + self.training + self.activations + self.runtime


def gpu_memory(config: Config) -> int | None:
    """One GPU's memory, as far as the config tells it."""
    if not config.slurm or config.slurm.gpu_memory:
        return config.slurm.gpu_memory if config.slurm else None
    name = (config.slurm.gpu_type or "").lower()
    if stated := re.search(r"(?<![a-z0-9])(\d+)gb?(?![a-z0-9.])", name):
        return int(stated[1]) * GIB
    words = re.findall(r"[a-z0-9]+", name.replace("rtx", " "))
    return next((_GPU_GIB[word] * GIB for word in words if word in _GPU_GIB), None)


def shards_base(engine: EngineRequest) -> bool:
    return engine.kind == "fsdp" or (engine.kind == "deepspeed" and engine.zero_stage == 3)


def value_bytes(config: Config, topology: Topology) -> int:
    dtype = config.model.dtype
    return 4 if dtype == "float32" or (dtype == "auto" and not topology.gpus) else 2


def _shards(engine: EngineRequest, topology: Topology) -> int:
    if engine.kind == "ddp":
        return 1
    return topology.ranks_per_node if engine.shard_within_node else topology.ranks


def estimate(
    config: Config, size: ModelSize, topology: Topology, choice: Strategy, longest_example: int
) -> Estimate:
    engine, value = choice.engine, value_bytes(config, topology)
    shards = _shards(engine, topology)

    stored = 4 if config.full else value
    weights: float = size.parameters * stored
    if config.model.quantize:
        in_layers = (size.parameters - size.embedding) * _QUANTIZED_BYTES[config.model.quantize]
        weights = in_layers + (size.embedding + size.largest_layer) * value
    elif shards_base(engine):
        # The embeddings and two layers are whole at a time: one in use, one being fetched.
        gathered = (size.embedding + 2 * size.largest_layer) * stored
        own = 0 if engine.offload_parameters and topology.gpus else weights / shards
        weights = own + (gathered if engine.reshard_after_forward else weights)
        if not topology.gpus:  # gloo gathers into a buffer of its own first.
            weights += max(size.vocabulary * size.hidden, size.largest_layer) * stored

    # In float32: the values and their gradients whole, a master copy and two moments sharded.
    optimizer = 0 if engine.offload_optimizer and topology.gpus else 12 / shards
    training = size.trainable * (8 + optimizer)
    if config.full:
        training = _all_weights_trained(size, topology, choice, value)
    bucket = engine.deepspeed.get("zero_optimization", {}).get("reduce_bucket_size")
    if topology.gpus and isinstance(bucket, int):  # On a CPU, its unused pages cost nothing.
        training += 4 * bucket

    # A micro-batch holds at least one example, and at most a rank's share of the step.
    share = -(-config.train.batch_size // topology.ranks) * longest_example
    share *= config.task.sequences_per_example // config.task.sequences_together
    tokens = max(min(choice.token_budget, share), longest_example)
    wide = (size.intermediate or 4 * size.hidden) * value
    layer = 10 * size.hidden * value + 4 * wide
    fused, checkpointed = size.fused_mlps and not config.model.quantize, _checkpointed(size, choice)
    kept = checkpointed * size.hidden * value
    kept += (size.layers - checkpointed) * (layer - 2 * wide * fused)
    logits = 12 * size.vocabulary * min(tokens, rows_in_a_chunk(size.vocabulary))
    activations = tokens * (kept + 2 * layer) + logits

    runtime = _GPU_RUNTIME if topology.gpus else _CPU_RUNTIME
    return Estimate(round(weights), round(training), activations, runtime)


def _all_weights_trained(
    size: ModelSize, topology: Topology, choice: Strategy, value: int
) -> float:
    """Bytes besides the float32 weights."""
    engine = choice.engine
    shards, whole = _shards(engine, topology), 4 * size.trainable
    # Gradients and two moments; DeepSpeed has a master copy too.
    state = whole * (4 if engine.kind == "deepspeed" else 3) / shards
    if topology.gpus and _state_is_offloaded(engine):
        state = 0
    if shards_base(engine):  # A unit's gradients are whole until they are exchanged.
        return state + 4 * (size.embedding + size.largest_layer)
    if engine.kind == "deepspeed" and engine.zero_stage == 1:
        state += whole
    # A layer's casts to half precision wait for the backward pass, unless it is checkpointed.
    casts = size.trainable * value if value < 4 else 0
    return state + casts * (1 - _checkpointed(size, choice) / size.layers)


def _checkpointed(size: ModelSize, choice: Strategy) -> int:
    return (choice.recomputed_layers or size.layers) * choice.activation_checkpointing


def _state_is_offloaded(engine: EngineRequest) -> bool:
    return engine.offload_optimizer or (engine.kind == "fsdp" and engine.offload_parameters)


def host_memory(
    config: Config, size: ModelSize, topology: Topology, choice: Strategy, longest_example: int
) -> int:
    """Bytes to ask for on each node, with a margin."""
    if not topology.gpus:
        rank: float = estimate(config, size, topology, choice, longest_example).total
    else:
        # Weights pass through on their way to the GPU, and a checkpoint is gathered here.
        rank = _GPU_HOST_RUNTIME + 4 * max(size.largest_layer, size.embedding)
        if not config.full:
            rank += 12 * size.trainable
        elif _state_is_offloaded(choice.engine):
            rank += 16 * size.trainable / _shards(choice.engine, topology)
        if choice.engine.offload_parameters:
            # Pinned memory is allocated in powers of two.
            weights = size.parameters * (4 if config.full else value_bytes(config, topology))
            rank += 2 * weights / _shards(choice.engine, topology)
    return -(-round(MARGIN * rank * topology.ranks_per_node) // (256 * MIB)) * 256 * MIB
