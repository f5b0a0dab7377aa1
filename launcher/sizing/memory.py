"""How much memory a rank will need. `benchmarks/memory.py` compares this with measurements."""

import re
from dataclasses import dataclass

from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.runs.plan import Strategy, Topology
from launcher.runs.size import ModelSize
from launcher.sizing import activations
from launcher.sizing.chunks import HOST_PAGE

MIB, GIB = 1024**2, 1024**3
MARGIN = 1.5
"""Slurm kills a job that passes its memory, so this much more than the estimate is asked for."""

_CPU_RUNTIME = 450 * MIB
"""Python with torch, transformers and PEFT imported."""
GPU_RUNTIME = 3 * GIB // 2
"""CUDA's context, workspaces and NCCL's buffers."""
_GPU_HOST_RUNTIME = 6 * GIB

_SCALES_OF_4_BITS = 1 / 64 + 4 / (64 * 256)
"""Bytes per parameter: one for each block of 64, and a float32 for each 256 of those."""
_WITHOUT_FLASH_ATTENTION = r"t4|[pv]100s?|mi(50|60|100)"
_GPU_GIB = {
    **{"t4": 15, "p100": 16, "v100": 16, "a10": 22, "a10g": 22, "l4": 22, "a30": 24, "a5000": 24},
    **{"3090": 24, "4090": 24, "a100": 40, "a40": 45, "l40": 45, "l40s": 45, "a6000": 48},
    **{"h100": 80, "gh200": 95, "h200": 140, "b200": 179},
    # Each half of an MI250 or MI250X is a device of its own. An MI300A shares with its CPUs.
    **{"mi50": 16, "mi60": 32, "mi100": 32, "mi200": 64, "mi210": 64, "mi250": 64, "mi250x": 64},
    **{"mi300a": 96, "mi300x": 192, "mi325x": 256, "mi350x": 288, "mi355x": 288},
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
        return self.tensors + self.runtime

    @property
    def tensors(self) -> int:
        return self.weights + self.training + self.activations


def gpu_memory(config: Config) -> int | None:
    """One GPU's memory, as far as the config tells it."""
    if not config.slurm or config.slurm.gpu_memory:
        return config.slurm.gpu_memory if config.slurm else None
    name = (config.slurm.gpu_type or "").lower()
    if stated := re.search(r"(?<![a-z0-9])(\d+)gb?(?![a-z0-9.])", name):
        return int(stated[1]) * GIB
    return next((_GPU_GIB[word] * GIB for word in _gpu_words(config) if word in _GPU_GIB), None)


def expects_flash_attention(config: Config) -> bool:
    """A GPU is taken to have it, unless `slurm.gpu_type` names one that does not."""
    return not any(re.fullmatch(_WITHOUT_FLASH_ATTENTION, word) for word in _gpu_words(config))


def _gpu_words(config: Config) -> list[str]:
    name = (config.slurm and config.slurm.gpu_type) or ""
    return re.findall(r"[a-z0-9]+", name.lower().replace("rtx", " "))


def quantization(config: Config, size: ModelSize) -> str | None:
    return size.stored_quantized or config.model.quantize


def quantizable(size: ModelSize) -> int:
    return size.parameters - size.embedding if size.quantizable is None else size.quantizable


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

    # In float32: the values and their gradients whole, a master copy and two moments sharded.
    optimizer = 0 if engine.offload_optimizer and topology.gpus else 12 / shards
    training = size.trainable * (8 + optimizer)
    if config.full:
        training = _all_weights_trained(size, topology, engine)
    bucket = engine.deepspeed.get("zero_optimization", {}).get("reduce_bucket_size")
    if topology.gpus and isinstance(bucket, int):  # On a CPU, its unused pages cost nothing.
        training += 4 * bucket

    tokens = micro_batch_tokens(config, size, topology, choice, longest_example)
    savings = _savings(size, choice)
    return Estimate(
        weights=round(_weights(config, size, topology, engine)) + size.beside * value,
        training=round(training),
        activations=activations.peak(config, size, value, tokens, longest_example, savings),
        runtime=GPU_RUNTIME if topology.gpus else _CPU_RUNTIME,
    )


def _savings(size: ModelSize, choice: Strategy) -> activations.Savings:
    checkpointed = (choice.recomputed_layers or size.layers) * choice.activation_checkpointing
    return activations.Savings(checkpointed, choice.tiled_mlp, choice.offloaded_layers)


def held_by_layers(
    config: Config,
    size: ModelSize,
    topology: Topology,
    choice: Strategy,
    tokens: int,
    longest_example: int,
    layers: int,
) -> float:
    """The bytes that a micro-batch has left on the device after so many layers."""
    value, length = value_bytes(config, topology), min(tokens, longest_example)
    each = activations.held(config, size, value, tokens, length, _savings(size, choice))
    return sum(each[:layers])


def offloaded(
    config: Config, size: ModelSize, topology: Topology, choice: Strategy, longest_example: int
) -> int:
    """The bytes of host memory that one rank's offloaded activations take."""
    tokens = micro_batch_tokens(config, size, topology, choice, longest_example)
    each = activations.layer_input(config, size, value_bytes(config, topology), tokens)
    return choice.offloaded_layers * -(-round(each) // HOST_PAGE) * HOST_PAGE


def expected_peak(
    config: Config, size: ModelSize, topology: Topology, choice: Strategy, longest_example: int
) -> int:
    """The part of the estimate that `peak_memory` measures. torch does not see CUDA's runtime."""
    needed = estimate(config, size, topology, choice, longest_example)
    return needed.tensors if topology.gpus else needed.total


def micro_batch_tokens(
    config: Config, size: ModelSize, topology: Topology, choice: Strategy, longest_example: int
) -> int:
    """A micro-batch holds at least one example, and at most a rank's share of the step."""
    budget, counted = choice.token_budget, size.activations
    if counted and counted.one_at_a_time:
        return longest_example
    if counted and (padding := -longest_example % counted.padded_to):
        budget = budget * longest_example // (longest_example + padding)
    share = -(-config.train.batch_size // topology.ranks) * longest_example
    share *= config.task.sequences_per_example // config.task.sequences_together
    return max(min(budget, share), longest_example)


def _weights(config: Config, size: ModelSize, topology: Topology, engine: EngineRequest) -> float:
    stored = 4 if config.full else value_bytes(config, topology)
    weights: float = size.parameters * stored + size.in_float32 * (4 - stored)
    unsharded = 0.0
    if kind := quantization(config, size):
        packed, scales = (1.0, 0.0) if kind == "int8" else (0.5, _SCALES_OF_4_BITS)
        weights -= quantizable(size) * (stored - packed)
        unsharded = quantizable(size) * scales + size.largest_quantizable * stored
    if not shards_base(engine):
        return weights + unsharded
    outside = size.embedding * stored
    layer = size.largest_layer * (weights - outside) / max(size.parameters - size.embedding, 1)
    own = 0 if engine.offload_parameters and topology.gpus else weights / _shards(engine, topology)
    # The embeddings and two layers are whole at a time: one in use, one being fetched.
    gathered = outside + 2 * layer if engine.reshard_after_forward else weights
    if not topology.gpus:  # gloo gathers into a buffer of its own first.
        gathered += max(size.vocabulary * size.hidden * stored, layer)
    return own + gathered + unsharded


def _all_weights_trained(size: ModelSize, topology: Topology, engine: EngineRequest) -> float:
    """Bytes besides the float32 weights."""
    shards, whole = _shards(engine, topology), 4 * size.trainable
    # Gradients and two moments; DeepSpeed has a master copy too.
    state = whole * (4 if engine.kind == "deepspeed" else 3) / shards
    if topology.gpus and _state_is_offloaded(engine):
        state = 0
    if shards_base(engine):  # A unit's gradients are whole until they are exchanged.
        return state + 4 * (size.embedding + size.largest_layer)
    if engine.kind == "deepspeed" and engine.zero_stage == 1:
        state += whole
    return state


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
        rank += offloaded(config, size, topology, choice, longest_example)
        if not config.full:
            rank += 12 * size.trainable
        elif _state_is_offloaded(choice.engine):
            rank += 16 * size.trainable / _shards(choice.engine, topology)
        if choice.engine.offload_parameters:
            # Pinned memory is allocated in powers of two.
            weights = size.parameters * (4 if config.full else value_bytes(config, topology))
            rank += 2 * weights / _shards(choice.engine, topology)
    return -(-round(MARGIN * rank * topology.ranks_per_node) // (256 * MIB)) * 256 * MIB
