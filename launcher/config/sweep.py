"""The `sweep:` section."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from launcher.config.fields import Section, switched

SEED = "train.seed"
"""Trials that differ only in this key are one setting."""
_OF_THE_WHOLE = ("output", "sweep", "retrain", "version", "extends", "site", "asks")


class HalvingConfig(Section):
    """Successive halving: at each rung, only the best settings go on."""

    rungs: list[Annotated[float, Field(gt=0, lt=1)]] = Field(default=[0.3, 0.6], min_length=1)
    """Where trials are compared, as shares of each trial's own length."""
    factor: int = Field(default=3, ge=2)
    """The reduction factor: one in this many settings goes on at each rung, rounded up."""

    @field_validator("rungs")
    @classmethod
    def _rising(cls, rungs: list[float]) -> list[float]:
        if rungs != sorted(set(rungs)):
            raise ValueError("must rise, as in [0.3, 0.6]")
        return rungs


class SweepConfig(Section):
    """Makes `submit` run [many trials](sweeps.md), and pick the best."""

    grid: dict[str, Any] = Field(default_factory=dict)
    """Lists of values by dotted key, such as `{adapter.r: [8, 32]}`. Every combination is tried."""
    together: list[dict[str, Any]] = Field(default_factory=list)
    """Values that go together, such as `[{adapter.r: 8, adapter.lora_alpha: 16}, ...]`. The list is
    one more axis of the grid."""
    random: dict[str, Any] = Field(default_factory=dict)
    """What to draw from, by dotted key: a list, `{log_uniform: [low, high]}` or `{uniform: [low,
    high]}`. The draws are one more axis of the grid."""
    samples: PositiveInt | None = None
    """The number of draws from `random`. Raising it keeps the earlier ones."""
    seed: NonNegativeInt = 0
    """The seed of the draws."""
    halving: HalvingConfig | None = None
    """`true`, or a mapping of options, stops the worse trials early."""
    metric: str | None = None
    """The held-out metric that ranks the trials, or `none` to pick no winner. The default is
    `loss`, as long as the trials' losses can be compared."""
    max_parallel: PositiveInt | None = None
    """The most trials that train at the same time on Slurm. By default, those of 16 jobs."""
    trials_per_job: PositiveInt | None = None
    """How many trials train side by side in one Slurm job, each on its own GPUs. By default one, or
    as many as fill a node where the partition gives whole nodes or you may queue too few jobs."""

    @field_validator("halving", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return switched(value)


def can_be_swept(key: str) -> bool:
    """The others belong to the sweep as a whole, or to the jobs that its trials share."""
    names = key.split(".")
    return names[0] not in _OF_THE_WHOLE and "slurm" not in names


def advice_for_list(key: str) -> str:
    """A sentence to append where this key was given a list, and takes one value."""
    if "." not in key or not can_be_swept(key) or any(map(str.isdigit, key.split("."))):
        return ""
    return f" To try several values, write `sweep: {{grid: {{{key}: [...]}}}}`."
