"""A run's config. Each field is declared once; the reference page is made from this."""

from typing import Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    field_validator,
)

from launcher.config.data import DataConfig, LongRows
from launcher.config.federated import FederatedConfig
from launcher.config.fields import Duration, LocalPath, PathOrName, Reference, Section, switched
from launcher.config.merge import MergeConfig
from launcher.config.series import EvaluateOrSwitch, RetrainConfig
from launcher.config.slurm import SlurmConfig
from launcher.config.task_types import AnyTask
from launcher.config.trackers import TrackersConfig
from launcher.plugins import Plugin, pin


class ModelConfig(Section):
    """The base model."""

    name: PathOrName
    """A hub name or a folder."""
    revision: str | None = None
    """A hub branch, tag or commit. The run is pinned to the commit that it names at submission."""
    trust_remote_code: bool = False
    """Whether the model's own Python code may run."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 on a CPU; on a GPU it is bfloat16, or float16 where that is missing."""
    quantize: Literal["nf4", "int8"] | None = None
    """Train on a quantized base (QLoRA). Needs the `qlora` extra."""
    new_tokens: list[str] = Field(default_factory=list)
    """Special tokens to add, whose embeddings are trained and saved."""
    train_end_token: bool = True
    """Train the end-of-turn token's rows too, if the base never learnt that token."""


class AdapterConfig(Section):
    """The adapter. Other keys are PEFT's own (`r`, `lora_alpha`, `target_modules`, ...)."""

    model_config = ConfigDict(extra="allow")

    type: Literal["lora", "oft", "boft", "hra", "road", "none"] = "lora"
    """The PEFT method. `none` trains all weights, and the result is a model in `model/`."""
    init_from: PathOrName | None = None
    """A PEFT adapter to start from. Other keys may repeat its settings, but not change them."""
    allow_other_base: bool = False
    """Start from `init_from` even if it is known to have been trained on another base."""
    save_bin: bool = False
    """Also write the result as `adapter_model.bin`, for programs that read nothing else."""

    @property
    def peft_options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class TrainConfig(Section):
    """The optimizer, its schedule and the checkpoints."""

    batch_size: PositiveInt = 16
    """Examples per optimizer step, over all ranks."""
    steps: PositiveInt | None = None
    """Optimizer steps; the data repeats as needed. Give this or `epochs`."""
    epochs: PositiveFloat | None = None
    """Passes over the data. 1 if `steps` is left out too."""
    learning_rate: PositiveFloat = 2e-4
    """AdamW's peak rate. The default [depends on the task](training.md#the-learning-rate)."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from zero."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm; 0 turns that off."""
    seed: NonNegativeInt = Field(default=0, lt=2**63)
    """Decides the adapter's first values and the order of the rows."""
    eval_steps: PositiveInt | None = None
    """Evaluate this often, besides before training and at the end."""
    checkpoint_steps: PositiveInt | None = None
    """Save this often, in place of `checkpoint_interval`."""
    checkpoint_interval: Duration = 600
    """Save this often by the clock, and whenever told to stop."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints stay, besides the best by evaluation loss."""
    keep_best: bool = False
    """Make the checkpoint with the lowest evaluation loss the result, not the last step."""
    retries: NonNegativeInt = 3
    """How often in a row a run starts again without having saved a new step."""
    hang_timeout: Duration = 1800
    """A rank that makes no progress for this long counts as hung."""


class EngineConfig(Section):
    """How the work is spread. Nothing here changes the result."""

    type: Literal["auto", "zero3", "fsdp", "ddp"] = "auto"
    """`zero3` is DeepSpeed, `fsdp` torch's FSDP2, `ddp` accelerate. `auto` shards as it must."""
    ranks_per_node: PositiveInt | None = None
    """One per GPU if left out, or 1 without GPUs."""
    config: PathOrName | None = None
    """A DeepSpeed JSON or accelerate YAML of yours, or the name of a preset in `ds_configs/`."""
    offload: bool | None = None
    """Keep sharded parameters and optimizer state in CPU memory."""
    token_budget: PositiveInt | None = None
    """The most tokens in one micro-batch. Chosen to fit the device if left out."""
    activation_checkpointing: bool | None = None
    """Recompute all layers to save memory. If left out, as few layers as memory demands."""
    connect_timeout: Duration = 600
    """How long the ranks wait for each other at the start."""


class Config(Section):
    """One run."""

    version: Literal[1] = 1
    """The version of this format."""
    output: LocalPath
    """The run folder."""
    model: ModelConfig
    task: AnyTask = Field(default_factory=dict, validate_default=True)
    data: DataConfig
    adapter: AdapterConfig = AdapterConfig()
    train: TrainConfig = Field(default=TrainConfig(), validate_default=True)
    federated: FederatedConfig | None = None
    engine: EngineConfig = EngineConfig()
    slurm: SlurmConfig | None = None
    merge: MergeConfig | None = None
    """`true`, or a mapping of options, merges the adapter into its base after training."""
    evaluate: EvaluateOrSwitch = None
    """`true`, or a mapping of options, compares the result with its base. `retrain` always does."""
    retrain: RetrainConfig = RetrainConfig()
    trackers: TrackersConfig = TrackersConfig()
    callbacks: list[Reference] = Field(default_factory=list)
    """Your functions, each called with every event of training."""
    _plugins: dict[str, Plugin] = PrivateAttr(default_factory=dict)

    @property
    def references(self) -> dict[str, str]:
        """The user's code that it names, by key."""
        named = {"data.transform": self.data.transform, **self.task.references}
        named |= {f"callbacks.{number}": one for number, one in enumerate(self.callbacks)}
        return {key: reference for key, reference in named.items() if reference}

    @property
    def plugins(self) -> dict[str, Plugin]:
        """That code as it was when the config was loaded, or when its run was submitted."""
        known = self._plugins
        return {key: known.get(key) or pin(one) for key, one in self.references.items()}

    def with_plugins(self, plugins: dict[str, Plugin]) -> "Config":
        config = self.model_copy()
        config._plugins = self._plugins | plugins
        return config

    @property
    def full(self) -> bool:
        """Whether all weights are trained."""
        return self.adapter.type == "none"

    @property
    def merges(self) -> bool:
        return self.merge is not None and not self.full

    @property
    def long_rows(self) -> LongRows:
        cuts = self.data.max_length or self.task.truncates
        return self.data.long_rows or ("truncate" if cuts else "refuse")

    @field_validator("train")
    @classmethod
    def _rate_of_the_task(cls, train: TrainConfig, info: ValidationInfo) -> TrainConfig:
        task, adapter = info.data.get("task"), info.data.get("adapter")
        if "learning_rate" in train.model_fields_set or not (task and adapter):
            return train
        rate = task.learning_rates[adapter.type == "none"]
        return train.model_copy(update={"learning_rate": rate})

    @field_validator("merge", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return switched(value)
