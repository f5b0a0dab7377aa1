"""The part of a plan that says where the adapter goes, and where it does not."""

from typing import Any, Literal

from pydantic import BaseModel, Field

Reason = Literal["experts", "router", "indexer", "tower", "no_gradient", "unsupported"]


class LeftOut(BaseModel):
    reason: Reason
    modules: dict[str, int]
    """How many there are of each name, which lacks the layer's number."""
    parameters: int


class Targets(BaseModel):
    options: dict[str, Any] = Field(default_factory=dict)
    """The settings of PEFT's config that select the targets. They replace the user's."""
    adapted: dict[str, int]
    """How many modules or fused parameters there are of each name."""
    experts: bool = False
    """Whether routed experts are among them."""
    left_out: list[LeftOut] = Field(default_factory=list)
    inherited: bool = False
    """Whether they are an earlier release's default, and differ from today's."""
