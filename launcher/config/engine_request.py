"""The engine that a config asks for."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class EngineRequest(BaseModel):
    """The `engine:` section joined with the user's own DeepSpeed or accelerate file."""

    kind: Literal["auto", "deepspeed", "fsdp", "ddp"] = "auto"
    zero_stage: Literal[1, 2, 3] = 3
    offload_parameters: bool = False
    offload_optimizer: bool = False
    reshard_after_forward: bool = True
    shard_within_node: bool = False
    activation_checkpointing: bool | None = None
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    """The tuning that is left of a DeepSpeed JSON. It may hold `"auto"` values."""
