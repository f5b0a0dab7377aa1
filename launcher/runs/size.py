"""The part of a plan from which memory is estimated."""

from pydantic import BaseModel


class Cost(BaseModel):
    """Bytes, as a function of a micro-batch's tokens and of the length of its examples."""

    fixed: float = 0
    per_token: float = 0
    per_pair: float = 0
    """Of tokens in the same example, in each example: a matrix of attention scores, if kept."""
    per_pair_once: float = 0
    """The same, for what exists for only one example at a time."""

    def at(self, tokens: int, length: int) -> float:
        pairs = self.per_pair * tokens * length + self.per_pair_once * length**2
        return self.fixed + self.per_token * tokens + pairs


class LayerCost(BaseModel):
    kept: Cost
    """From its forward pass until its backward pass."""
    transient: Cost
    """The most besides that, during either pass."""
    output: Cost = Cost()
    """All that is kept under activation checkpointing."""


class Activations(BaseModel):
    kinds: list[LayerCost]
    tiled: list[LayerCost] | None = None
    """The same kinds with their MLPs tiled, where rows are longer than a tile."""
    layers: list[int]
    """Each layer's place in `kinds`, in the order in which they run."""
    outside: LayerCost
    """The embeddings, position encodings, masks and last norm."""
    loss: Cost
    """Of one chunk of logits. Its tokens are those of the chunk."""
    lingering: int = 0
    """The bytes that a chunk leaves behind while the next is computed."""
    value_bytes: int
    """Of the dtype that all this holds for."""
    one_at_a_time: bool = False
    """Whether a micro-batch holds a single example, whatever the token budget."""
    padded_to: int = 1
    """An example counts against the token budget with the next multiple of this."""


class ModelSize(BaseModel):
    """What memory estimates need to know of the model with its adapter."""

    parameters: int
    """Of the base."""
    trainable: int
    largest_layer: int
    beside: int = 0
    """The parameters of other models that every rank holds whole, such as a reward model."""
    layers: int
    hidden: int
    vocabulary: int
    intermediate: int = 0
    """The width of the MLPs that one token passes through in a layer."""
    embedding: int = 0
    """The base's parameters outside its layers."""
    fused_mlps: bool = False
    """Whether its MLPs are fused, and so keep two wide tensors for the backward pass, not four."""
    quantizable: int | None = None
    """The parameters that bitsandbytes quantizes. None takes all of the layers' for that."""
    largest_quantizable: int = 0
    """The largest such matrix, which is dequantized whole for each product."""
    stored_quantized: str | None = None
    """How bitsandbytes has quantized the checkpoint itself, which is then held as it is."""
    in_float32: int = 0
    """The parameters that the architecture keeps in float32 under half precision."""
    activations: Activations | None = None
    """As counted. Without them, a formula takes the layers for a Llama's."""
    not_counted: str | None = None
    """Why, if the count failed."""
