"""A rough range for the time that training will take. The shares of the peak are assumptions."""

import math
import os

from pydantic import BaseModel

from launcher.cluster.peaks import peak_flops
from launcher.config.fields import format_duration
from launcher.config.schema import Config
from launcher.data.batches import evaluation_count
from launcher.data.summary import Summary
from launcher.runs.plan import Strategy, Topology
from launcher.runs.size import ModelSize
from launcher.sizing import memory
from launcher.sizing.flops import ModelFlops

BUSY_TOKENS = 2000
"""With fewer in a step, a GPU finishes its kernels faster than the host can launch them."""

# Each pair is for the shortest and the longest time.
_DENSE_MFU, _MIXTURE_MFU = (0.5, 0.2), (0.3, 0.07)
_UNNAMED_GPUS = "h100", "a100"
_CORE_FLOPS = 80e9, 10e9
_HOST_SECONDS_PER_LAYER = 1.5e-3, 4e-3
"""To launch a layer's 200 or so kernels for one micro-batch."""
_SHARE_OF_THE_LIMIT = 0.1, 1.0
"""How long sampled answers are."""
_START_SECONDS = 5, 120
_LOADED_BYTES_PER_SECOND = 2e9, 1e8
_MLP_SHARE = 0.7
"""Of a forward pass. A tiled MLP is computed once more."""
_SLOWED_BY_TRAFFIC = 2
"""At the worst, where weights come from other nodes or from the host in every pass."""


class RunTime(BaseModel):
    """Of the train stage, without waiting in the queue."""

    least_seconds: int
    most_seconds: int
    device: str
    """What it is estimated for."""
    limit_seconds: int | None
    """`slurm.time`"""
    jobs: tuple[int, int] | None
    """The least and the most jobs of that length that it takes."""

    def __str__(self) -> str:
        least, most = map(format_duration, (self.least_seconds, self.most_seconds))
        text = f"a rough estimate is {least} to {most}, on {self.device}"
        if not (self.limit_seconds and self.jobs):
            return text
        limit, (fewest, jobs) = f"slurm.time ({format_duration(self.limit_seconds)})", self.jobs
        if jobs == 1:
            return f"{text}; that fits in {limit}"
        count = f"{fewest:,} to {jobs:,}" if fewest < jobs else f"{jobs:,}"
        return f"{text}; that {'may exceed' if fewest == 1 else 'exceeds'} {limit}: {count} jobs"


def tokens_per_step(config: Config, data: Summary) -> float:
    return data.tokens / data.examples * min(config.train.batch_size, data.examples)


def run_time(
    config: Config,
    size: ModelSize,
    flops: ModelFlops,
    data: Summary,
    steps: int,
    topology: Topology,
    choice: Strategy,
) -> RunTime:
    examples, length = min(config.train.batch_size, data.examples), data.tokens / data.examples
    per_example = flops.of([(round(length),) * 2], data.trained_tokens / data.examples)
    forward = 1 / 3 if config.full else 1 / 2
    recomputed = (choice.recomputed_layers or size.layers) / size.layers
    again = recomputed * choice.activation_checkpointing + _MLP_SHARE * choice.tiled_mlp
    per_step = examples * per_example * (1 + forward * again)
    evaluations = 1 + evaluation_count(config.train, data.examples, steps)
    if config.federated:
        evaluations = 1 + config.federated.rounds
    evaluating = evaluations * data.eval_examples * per_example * forward
    ranks = min(topology.ranks, examples)
    passes = math.ceil(examples * length / ranks / max(choice.token_budget, length))
    if size.activations and size.activations.one_at_a_time:
        passes = math.ceil(examples / ranks)
    device, rates = _rates(config, topology, flops.mixture)
    weights = size.parameters * memory.value_bytes(config, topology)

    def seconds(end: int) -> int:
        rate = (
            rates[end] * ranks / (_SLOWED_BY_TRAFFIC if end and _travels(topology, choice) else 1)
        )
        step = max(per_step / rate, passes * size.layers * _HOST_SECONDS_PER_LAYER[end])
        answers, limit = config.task.sampled
        tokens = limit * _SHARE_OF_THE_LIMIT[end]
        each = flops.of([(round(tokens), round(length + tokens))], tokens) if answers else 0
        step += examples * answers * each * (1 + forward * (1 + again)) / rate
        decoding = tokens * size.layers * _HOST_SECONDS_PER_LAYER[end] * forward
        step += decoding * (1 + evaluations / steps)
        start = _START_SECONDS[end] + weights / _LOADED_BYTES_PER_SECOND[end]
        return _rounded(start + steps * step + evaluating / rate)

    least, most = seconds(0), seconds(1)
    limit = config.slurm.time if config.slurm else None
    return RunTime(
        least_seconds=least,
        most_seconds=most,
        device=device,
        limit_seconds=limit,
        jobs=(math.ceil(least / limit), math.ceil(most / limit)) if limit else None,
    )


def _rates(config: Config, topology: Topology, mixture: bool) -> tuple[str, list[float]]:
    """The device in words, and a rank's best and worst FLOPs per second."""
    if not topology.gpus:
        here = max(len(os.sched_getaffinity(0)) // topology.ranks_per_node, 1)
        cores = (config.slurm.cpus_per_task or 2) if config.slurm else here
        return f"{cores} CPU core{'s' * (cores > 1)} a rank", [cores * one for one in _CORE_FLOPS]
    half = memory.value_bytes(config, topology) == 2
    device = (config.slurm and config.slurm.gpu_type) or ""
    if peak := peak_flops(device, half):
        peaks = [peak, peak]
    else:
        device = "GPUs between an H100 and an A100 (slurm.gpu_type does not tell)"
        peaks = [peak_flops(name, half) or 0 for name in _UNNAMED_GPUS]
    shares = _MIXTURE_MFU if mixture else _DENSE_MFU
    return device, [one * share for one, share in zip(peaks, shares, strict=True)]


def _travels(topology: Topology, choice: Strategy) -> bool:
    engine = choice.engine
    across = engine.kind != "ddp" and topology.nodes > 1 and not engine.shard_within_node
    return across or engine.offload_parameters or engine.offload_optimizer


def _rounded(seconds: float) -> int:
    """So that it does not look more exact than it is."""
    unit = 5 if seconds < 120 else 60 if seconds < 3600 else 600 if seconds < 36000 else 3600
    return max(round(seconds / unit), 1) * unit
