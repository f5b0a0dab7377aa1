"""A run's config. Each field is declared once; the reference page is made from this."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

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
    model_validator,
)

from launcher.config.data import GLOBAL_TEST, DataConfig, LongRows, Source, judged_splits
from launcher.config.export import Exports
from launcher.config.federated import FederatedConfig
from launcher.config.fields import Duration, LocalPath, PathOrName, Reference, Section, switched
from launcher.config.kernels import KERNEL_NAMES, KEY, KernelChoice
from launcher.config.merge import MergeConfig
from launcher.config.series import EvaluateOrSwitch, RetrainConfig
from launcher.config.slurm import SlurmConfig
from launcher.config.sweep import SweepConfig
from launcher.config.task_types import AnyTask
from launcher.config.trackers import TrackersConfig
from launcher.plugins import Plugin, pin


class ModelConfig(Section):
    """The base model."""

    name: PathOrName
    """The model's name on the hub, or the folder that holds it."""
    revision: str | None = None
    """A hub branch, tag or commit. The run is pinned to the commit that it names at submission."""
    hub_name: str | None = Field(default=None, pattern=r"^[\w.-]+(/[\w.-]+)?$")
    """If `name` is a folder, the model's name on the hub. The adapter and the model cards then
    name that, so that others find the base."""
    trust_remote_code: bool = False
    """Whether the model's own Python code may run."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of the base's weights. `auto` is float32 on a CPU, and on a GPU bfloat16, or
    float16 if the GPU lacks bfloat16."""
    quantize: Literal["nf4", "int8"] | None = None
    """Quantize the base's linear layers (QLoRA). This needs the `qlora` extra. A base that
    bitsandbytes saved keeps its own format."""
    new_tokens: list[str] = Field(default_factory=list)
    """Special tokens to add to the tokenizer. Their embeddings are trained and saved."""
    train_end_token: bool = True
    """Also train the embeddings of the end-of-turn token, if the base never learnt that token."""


class AdapterConfig(Section):
    """The adapter. Other keys are PEFT's own (`r`, `lora_alpha`, `target_modules`, ...)."""

    model_config = ConfigDict(extra="allow")

    type: Literal["lora", "oft", "boft", "hra", "road", "none"] = "lora"
    """The PEFT method. `none` trains all weights, and the result is a model in `model/`."""
    experts: bool | None = None
    """Whether the routed experts of a [mixture](experts.md) are adapted. By
    default they are not, unless `target_modules` or `target_parameters` asks for them."""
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
    """The global batch size: the number of examples in one optimizer step, over all ranks. It is
    split into micro-batches, whose gradients are accumulated."""
    steps: PositiveInt | None = None
    """The number of optimizer steps. The data repeats as needed. Give this or `epochs`."""
    epochs: PositiveFloat | None = None
    """The number of passes over the data. It is 1 if `steps` is left out too."""
    learning_rate: PositiveFloat = 2e-4
    """AdamW's peak learning rate. The default [depends on the
    task](training.md#the-learning-rate)."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the learning rate decays after the warm-up."""
    min_learning_rate: NonNegativeFloat = 0.0
    """The rate that `cosine` and `linear` decay towards."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises from zero."""
    warmup_ratio: float = Field(default=0.0, ge=0, lt=1)
    """The warm-up as a fraction of all steps, rounded up. Give this or `warmup_steps`."""
    loraplus_ratio: PositiveFloat | None = None
    """LoRA+: the B matrices learn at this multiple of the learning rate."""
    adam_betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        default=[0.9, 0.999], min_length=2, max_length=2
    )
    """AdamW's two decay rates, of the gradient's mean and of its square's."""
    adam_epsilon: PositiveFloat = 1e-8
    """The term that AdamW adds to its denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm. 0 turns clipping off."""
    seed: NonNegativeInt = Field(default=0, lt=2**63)
    """The random seed, which decides the adapter's initial values and the order of the rows."""
    eval_steps: PositiveInt | None = None
    """The number of steps between evaluations. The run also evaluates before training and at the
    end."""
    evals_per_epoch: PositiveInt | None = None
    """The number of evaluations in each epoch, the last at its end. Give this or `eval_steps`."""
    early_stopping: PositiveInt | None = None
    """End the training after this many evaluations in a row without a lower evaluation loss. The
    result is then the best step, unless `keep_best` is false."""
    checkpoint_steps: PositiveInt | None = None
    """The number of steps between checkpoints, used in place of `checkpoint_interval`."""
    checkpoints_per_epoch: PositiveInt | None = None
    """The number of checkpoints in each epoch, the last at its end. They are saved besides those
    of `checkpoint_interval`. Give this or `checkpoint_steps`."""
    checkpoint_interval: Duration = 600
    """The time between checkpoints. The run also saves one whenever it is asked to stop."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints are kept, besides the one with the lowest evaluation
    loss."""
    keep_best: bool = False
    """Make the checkpoint with the lowest evaluation loss the result, not the last step. It is on
    by default with `early_stopping`. Without `eval_steps` or `evals_per_epoch`, the run is then
    evaluated ten times."""
    retries: NonNegativeInt = 3
    """How many times in a row a failed run is restarted without having saved a new step."""
    hang_timeout: Duration = 1800
    """A rank that makes no progress for this long counts as hung."""

    @model_validator(mode="before")
    @classmethod
    def _early_stopping_keeps_the_best(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("early_stopping") and "keep_best" not in given:
            return given | {"keep_best": True}
        return given

    @property
    def warmup_key(self) -> str:
        return "train.warmup_ratio" if self.warmup_ratio else "train.warmup_steps"


class EngineConfig(Section):
    """How training is distributed over devices. Nothing here changes the result."""

    type: Literal["auto", "zero3", "fsdp", "ddp"] = "auto"
    """The training engine: `zero3` is DeepSpeed ZeRO-3, `fsdp` is torch's FSDP2, and `ddp` is data
    parallelism through accelerate. `auto` shards the model only as far as memory requires."""
    ranks_per_node: PositiveInt | None = None
    """The number of training processes on each node. The default is one per GPU, or 1 without
    GPUs."""
    config: PathOrName | None = None
    """Your DeepSpeed JSON or accelerate YAML file, or the name of a preset in `ds_configs/`."""
    offload: bool | None = None
    """Keep sharded parameters and optimizer state in CPU memory."""
    token_budget: PositiveInt | None = None
    """The maximum number of tokens in one micro-batch. By default it is chosen to fit the
    device."""
    activation_checkpointing: bool | None = None
    """`true` uses activation checkpointing in every layer, and `false` in none. By default it is
    used in as few layers as memory requires."""
    tiled_mlp: bool | None = None
    """`true` takes long rows through each MLP 4,096 tokens at a time, and `false` never does. By
    default this is done if activation checkpointing in every layer is not enough."""
    offload_activations: bool | None = None
    """`true` checkpoints every layer and keeps its input in CPU memory, and `false` keeps all
    inputs on the GPU. By default as few are offloaded as memory requires."""
    kernels: KernelChoice = "auto"
    """The fused kernels: `auto` for all, `none` for transformers' and PEFT's own modules, or a list
    in order of preference, which may hold your own as `file.py:name`. A list is always compiled."""
    connect_timeout: Duration = 600
    """How long the ranks wait for each other at the start."""

    @property
    def kernel_names(self) -> tuple[str, ...]:
        if isinstance(self.kernels, list):
            return tuple(self.kernels)
        return KERNEL_NAMES if self.kernels == "auto" else ()


class Config(Section):
    """One run."""

    version: Literal[1] = 1
    """The version of the config format."""
    output: LocalPath
    """The run folder, which receives the checkpoints, logs and results."""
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
    export: Exports = Field(default_factory=list)
    """A format, a mapping of options or a list of those [exports](export.md) the result."""
    retrain: RetrainConfig = RetrainConfig()
    sweep: SweepConfig | None = None
    """Makes `submit` run [many trials](sweeps.md), and pick the best."""
    trackers: TrackersConfig = TrackersConfig()
    callbacks: list[Reference] = Field(default_factory=list)
    """Your functions, each as `file.py:name`. Each is called with every training event."""
    _plugins: dict[str, Plugin] = PrivateAttr(default_factory=dict)

    @property
    def references(self) -> dict[str, str]:
        """The user's code that it names, by key."""
        named = {"data.transform": self.data.transform, **self.task.references}
        named |= {f"callbacks.{number}": one for number, one in enumerate(self.callbacks)}
        kernels = enumerate(self.engine.kernel_names)
        named |= {f"{KEY}.{number}": one for number, one in kernels if one not in KERNEL_NAMES}
        return {key: reference for key, reference in named.items() if reference}

    @property
    def plugins(self) -> dict[str, Plugin]:
        """That code as it was when the config was loaded, or when its run was submitted."""
        known = self._plugins
        return {key: known.get(key) or pin(one) for key, one in self.references.items()}

    @property
    def unpinned(self) -> dict[str, str]:
        """The references whose source is still to be read."""
        return {key: one for key, one in self.references.items() if key not in self._plugins}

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
    def holds_out(self) -> bool:
        return bool(self.data.eval or self.data.eval_size or self.implied_eval)

    @property
    def implied_eval(self) -> list[Source]:
        """The held-out rows of a folder in FedIT's or BEIR's layout, if the config has none."""
        found = []
        for source in [] if self.data.eval or self.data.eval_size else self.data.sources("train"):
            test = Path(source.path, f"{GLOBAL_TEST}.json")
            if os.path.isfile(test) and (  # noqa: PTH113
                self.federated or any(test.parent.glob("local_training_*"))
            ):
                found.append(Source(path=str(test), columns=source.columns))
            elif self.task.takes_corpus:
                trained = (source.split or "").partition("[")[0]
                left = sorted({"dev", "test"}.intersection(judged_splits(source)) - {trained})
                found += [Source(path=source.path, split=name) for name in left[:1]]
        return found

    @property
    def corpus(self) -> list[Source]:
        """A BEIR folder brings its own, unless the config has another."""
        if self.data.corpus or not (self.task.searches_corpus or self.task.mining):
            return self.data.sources("corpus")
        folders = {one.path: None for one in self.data.all_sources if judged_splits(one)}
        return [Source(path=folder) for folder in folders]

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
        rate = task.learning_rate(adapter.type == "none")
        return train.model_copy(update={"learning_rate": rate})

    @field_validator("merge", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return switched(value)
