"""The most that a micro-batch's activations take at one moment."""

from typing import NamedTuple

from launcher.config.schema import Config
from launcher.runs.size import Activations, Cost, LayerCost, ModelSize
from launcher.sizing.chunks import TILE, rows_in_a_chunk


class Savings(NamedTuple):
    """The numbers are of the first layers."""

    checkpointed: int = 0
    tiled: bool = False
    offloaded: int = 0


class _Layer(NamedTuple):
    held: float
    """From its forward pass until its backward pass."""
    peak: float
    output: float


def peak(
    config: Config, size: ModelSize, value: int, tokens: int, length: int, savings: Savings
) -> int:
    """Bytes, with values of `value` bytes."""
    costs = size.activations or _by_formula(config, size, value)
    layers = _layers(costs, tokens, length, savings)
    held = costs.outside.kept.at(tokens, length)
    if savings.offloaded:  # The input of the layer at work, or of the first that keeps its own.
        held += layers[0].output
    # The backward pass comes to a layer when it has freed all that the later ones kept.
    most = held
    for layer in layers:
        most = max(most, held + layer.peak)
        held += layer.held
    rows = rows_in_a_chunk(size.vocabulary)
    loss = costs.loss.at(min(tokens, rows), 0) + costs.lingering * (tokens > rows)
    loss += 2 * tokens * size.hidden * costs.value_bytes  # The labels' states and their gradients.
    most = max(most, held + loss, held + costs.outside.transient.at(tokens, length))
    return round(most * max(value / costs.value_bytes, 1))


def held(
    config: Config, size: ModelSize, value: int, tokens: int, length: int, savings: Savings
) -> list[float]:
    """The bytes that each layer leaves on the device in the forward pass."""
    costs = size.activations or _by_formula(config, size, value)
    wider = max(value / costs.value_bytes, 1)
    return [layer.held * wider for layer in _layers(costs, tokens, length, savings)]


def layer_input(config: Config, size: ModelSize, value: int, tokens: int) -> float:
    """Bytes. Some models' are wider than their hidden size, or in float32."""
    costs = size.activations or _by_formula(config, size, value)
    return max(kind.output.at(tokens, 0) for kind in costs.kinds) * max(
        value / costs.value_bytes, 1
    )


def _layers(costs: Activations, tokens: int, length: int, savings: Savings) -> list[_Layer]:
    kinds = [
        [cost.at(tokens, length) for cost in (kind.kept, kind.transient, kind.output)]
        for kind in (costs.tiled if savings.tiled and tokens > TILE else None) or costs.kinds
    ]
    layers = []
    for number, kind in enumerate(costs.layers):
        kept, transient, output = kinds[kind]
        stays = kept if number >= savings.checkpointed else output * (number >= savings.offloaded)
        arriving = output * (number < savings.offloaded)
        layers.append(_Layer(stays, kept + transient + arriving, output))
    return layers


def _by_formula(config: Config, size: ModelSize, value: int) -> Activations:
    """For a model that was not counted: layers like a Llama's, whose attention keeps no scores."""
    narrow, wide = size.hidden * value, (size.intermediate or 4 * size.hidden) * value
    plain = 10 * narrow + 4 * wide
    fused = size.fused_mlps and "mlp" in config.engine.kernel_names
    fused = fused and "int8" not in (config.model.quantize, size.stored_quantized)
    # Where all weights are trained, their casts to half precision wait for the backward pass.
    casts = size.trainable * value / size.layers if config.full and value < 4 else 0
    layer = LayerCost(
        kept=Cost(fixed=casts, per_token=plain - 2 * wide * fused),
        transient=Cost(per_token=2 * plain),
        output=Cost(per_token=narrow),
    )
    tiled = LayerCost(
        kept=Cost(fixed=casts, per_token=10 * narrow),
        transient=Cost(fixed=12 * wide * TILE, per_token=20 * narrow),
        output=layer.output,
    )
    return Activations(
        kinds=[layer],
        tiled=[tiled],
        layers=[0] * size.layers,
        outside=LayerCost(kept=Cost(), transient=Cost()),
        loss=Cost(per_token=12 * size.vocabulary),
        value_bytes=value,
    )
