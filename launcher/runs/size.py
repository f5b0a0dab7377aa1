"""The part of a plan from which memory is estimated."""

from pydantic import BaseModel


class ModelSize(BaseModel):
    """What memory estimates need to know of the model with its adapter."""

    parameters: int
    """Of the base."""
    trainable: int
    largest_layer: int
    layers: int
    hidden: int
    vocabulary: int
    intermediate: int = 0
    """The width of the MLPs that one token passes through in a layer."""
    embedding: int = 0
    """The base's parameters outside its layers."""
    fused_mlps: bool = False
    """Whether its MLPs are fused, and so keep two wide tensors for the backward pass, not four."""
