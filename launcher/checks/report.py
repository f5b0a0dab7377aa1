"""What the checks found out about a run that may start, and the warnings about it."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from launcher.checks import speed
from launcher.config.fields import format_duration, format_size
from launcher.config.schema import Config
from launcher.data.batches import evaluation_count, warmup_steps
from launcher.data.prepare import Summary
from launcher.runs.plan import Plan, Strategy, Topology
from launcher.sizing import memory, strategy


class Lora(BaseModel):
    r: int
    lora_alpha: float
    scale: float
    """What the product of A and B is multiplied by."""
    use_rslora: bool
    patterns: bool
    """Whether some modules have a rank or an alpha of their own."""

    @classmethod
    def of(cls, adapter: Any) -> "Lora | None":
        """From PEFT's config, since a starting adapter brings its own settings."""
        if not adapter or adapter.peft_type != "LORA":
            return None
        return cls(
            r=adapter.r,
            lora_alpha=adapter.lora_alpha,
            scale=adapter.lora_alpha / (math.sqrt(adapter.r) if adapter.use_rslora else adapter.r),
            use_rslora=adapter.use_rslora,
            patterns=bool(adapter.rank_pattern or adapter.alpha_pattern),
        )

    def __str__(self) -> str:
        text = f"rank {self.r}, alpha {self.lora_alpha:g}, so a scale of {self.scale:.3g}"
        text += " (rsLoRA)" * self.use_rslora
        return text + ", except where rank_pattern or alpha_pattern applies" * self.patterns


class CheckReport(BaseModel):
    plan: Plan
    topology: Topology
    data: Summary
    steps: int
    global_batch_size: int
    learning_rate: float
    choice: Strategy
    device_memory: int | None
    """One GPU's, where the config tells it."""
    estimates: dict[str, int]
    """Bytes per device, by engine."""
    host_memory: int
    """Bytes per node to ask Slurm for."""
    warnings: list[str]
    run_time: speed.RunTime | None = None
    """It is added once the steps are known."""
    lora: Lora | None = None
    schedule: str = ""
    """What becomes of `learning_rate`, in words."""


def schedule_in_words(config: Config, steps: int) -> str:
    train = config.train
    over_rounds = config.federated and config.federated.schedule
    parts = [f"{over_rounds or train.schedule} decay to {train.min_learning_rate:g}"]
    if (over_rounds or train.schedule) == "constant":
        parts = ["constant"]
    if config.federated:  # Clients differ in their number of steps.
        warms_up = bool(train.warmup_steps or train.warmup_ratio)
        if over_rounds:
            parts[0] += " over the rounds" + ", with a warm-up in each" * warms_up
        else:
            parts[0] += " after a warm-up," * warms_up + " in each round"
    elif warmup := warmup_steps(train, steps):
        parts[0] += f" after {warmup:,} step{'s' * (warmup > 1)} of warm-up"
    if train.loraplus_ratio:
        parts.append(f"LoRA+ gives the B matrices {train.learning_rate * train.loraplus_ratio:g}")
    return "; ".join(parts)


def plan_warnings(config: Config, report: CheckReport) -> Iterator[str]:
    """What is allowed, but seldom meant."""
    train, topology = config.train, report.topology
    if (warmup := warmup_steps(train, report.steps)) >= report.steps:
        yield (
            f"{train.warmup_key}: the warm-up of {warmup} steps lasts for all of the "
            f"run's {report.steps}."
        )
    if train.early_stopping:
        evaluations = evaluation_count(train, report.data.examples, report.steps)
        if evaluations <= train.early_stopping + 1:
            yield (
                f"train.early_stopping: {train.early_stopping} cannot end this run early, since "
                f"it is evaluated only {evaluations} time{'s' * (evaluations > 1)} after its "
                "start. Evaluate more often, or lower it."
            )
    if config.merge and not config.merges:
        yield (
            "merge: with adapter.type none there is nothing to merge, so the run has no merge "
            f"stage. The finished model will be {config.output / 'model'}."
        )
    if config.full and train.learning_rate >= 2e-4:
        yield (
            f"train.learning_rate: {train.learning_rate} suits an adapter, and is high for all "
            "weights. 2e-5 is usual."
        )
    elif train.learning_rate >= 0.1:
        yield f"train.learning_rate: {train.learning_rate} is very high. 2e-4 is usual."
    apart = (
        config.federated and not config.federated.is_pooled and report.choice.engine.kind == "ddp"
    )
    if train.batch_size < topology.ranks and not apart:
        yield (
            f"train.batch_size: {train.batch_size} examples per step leave some of the "
            f"{topology.ranks} ranks idle. It is the global batch size, over all ranks."
        )
    if topology.gpus:
        yield from _idle_gpus(config, report.data, 1 if apart else topology.ranks)
    time = report.run_time
    if config.slurm and not config.slurm.requeue and time and time.jobs and time.jobs[0] > 1:
        yield (
            f"slurm.time: training is estimated to take {format_duration(time.least_seconds)} or "
            "more, and slurm.requeue is off, so the run would stop at the limit. Ask for more time."
        )
    needed = report.estimates[strategy.engine_name(report.choice.engine)]
    if report.device_memory and needed > strategy.USABLE * report.device_memory:
        yield (
            f"engine: needs about {format_size(needed)} of a GPU's "
            f"{format_size(report.device_memory)}, and may run out. "
            f"{strategy.advice(config, report.plan.size)}"
        )
    size = report.plan.size
    if config.model.quantize and 2 * memory.quantizable(size) < size.parameters - size.embedding:
        yield (
            f"model.quantize: shrinks only {memory.quantizable(size) / size.parameters:.0%} of "
            "this model's weights, because bitsandbytes leaves fused experts at 16 bits."
        )
    asked = config.slurm and config.slurm.memory
    if asked and asked < report.host_memory / memory.MARGIN:
        yield (
            f"slurm.memory: {format_size(asked)} may be too little: a node's ranks need about "
            f"{format_size(report.host_memory / memory.MARGIN)}."
        )


def _idle_gpus(config: Config, data: Summary, gpus: int) -> Iterator[str]:
    """`gpus` share each step."""
    tokens = speed.tokens_per_step(config, data)
    if tokens >= speed.BUSY_TOKENS * gpus:
        return
    batch_size = math.ceil(speed.BUSY_TOKENS * data.examples / data.tokens) * gpus
    remedies = [f"a batch size of {batch_size:,} or more"] * (batch_size <= data.examples)
    if fewer := int(tokens // speed.BUSY_TOKENS):
        remedies.append(f"{fewer} GPU{'s' * (fewer > 1)} in place of {gpus}")
    elif gpus > 1:
        remedies.append("one GPU, which would be about as fast")
    if remedies:  # Without one, the whole dataset is less than a step for one GPU.
        yield (
            f"train.batch_size: a step gives each GPU about {tokens / gpus:,.0f} tokens, and it "
            f"takes some {speed.BUSY_TOKENS:,} to keep one busy. Use {', or '.join(remedies)}."
        )
