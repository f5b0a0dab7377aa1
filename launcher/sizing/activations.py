"""The most that a micro-batch's activations take at one moment."""

from launcher.config.schema import Config
from launcher.runs.size import Activations, Cost, LayerCost, ModelSize
from launcher.sizing.chunks import rows_in_a_chunk


def peak(
    config: Config, size: ModelSize, value: int, tokens: int, length: int, checkpointed: int
) -> int:
    """Bytes, with values of `value` bytes, and the first `checkpointed` layers recomputed."""
    costs = size.activations or _by_formula(config, size, value)
    kinds = [
        [cost.at(tokens, length) for cost in (kind.kept, kind.transient, kind.output)]
        for kind in costs.kinds
    ]
    # The backward pass comes to a layer when it has freed all that the later ones kept.
    held = most = costs.outside.kept.at(tokens, length)
    for number, kind in enumerate(costs.layers):
        kept, transient, output = kinds[kind]
        most = max(most, held + kept + transient)
        held += output if number < checkpointed else kept
    loss = costs.loss.at(min(tokens, rows_in_a_chunk(size.vocabulary)), 0)
    loss += 2 * tokens * size.hidden * costs.value_bytes  # The labels' states and their gradients.
    most = max(most, held + loss, held + costs.outside.transient.at(tokens, length))
    return round(most * max(value / costs.value_bytes, 1))


def _by_formula(config: Config, size: ModelSize, value: int) -> Activations:
    """For a model that was not counted: layers like a Llama's, whose attention keeps no scores."""
    narrow, wide = size.hidden * value, (size.intermediate or 4 * size.hidden) * value
    plain = 10 * narrow + 4 * wide
    fused = size.fused_mlps and not (config.model.quantize or size.stored_quantized)
    # Where all weights are trained, their casts to half precision wait for the backward pass.
    casts = size.trainable * value / size.layers if config.full and value < 4 else 0
    layer = LayerCost(
        kept=Cost(fixed=casts, per_token=plain - 2 * wide * fused),
        transient=Cost(per_token=2 * plain),
        output=Cost(per_token=narrow),
    )
    return Activations(
        kinds=[layer],
        layers=[0] * size.layers,
        outside=LayerCost(kept=Cost(), transient=Cost()),
        loss=Cost(per_token=12 * size.vocabulary),
        value_bytes=value,
    )
