"""The private half of transformers' experts interface, `use_experts_implementation`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Interface(NamedTuple):
    """What a module of routed experts says of itself."""

    up: str
    """The name of the first projection's weights. The second's is `down_proj`."""
    transposed: bool
    """Whether weights are (experts, inputs, outputs)."""
    biased: bool
    activation: Callable[[Tensor], Tensor]
    """All that lies between the two projections, with any gate and clamp."""
    norm: Callable[[Tensor, Tensor], Tensor] | None
    """Of the experts' outputs, given each row's expert."""


def interface(module: Any) -> Interface | None:
    """None unless the module's class has that decorator, and all its experts are here."""
    flags = vars(module)
    if not {"has_gate", "has_bias", "is_transposed"} <= flags.keys():
        return None
    if flags.get("_is_expert_parallel"):
        return None
    activation = getattr(module, "_apply_gate" if module.has_gate else "act_fn", None)
    normed = flags.get("has_post_expert_norm")
    norm = getattr(module, "_apply_post_expert_norm", None) if normed else None
    if activation is None or (normed and norm is None):
        return None
    return Interface(
        up="gate_up_proj" if module.has_gate else "up_proj",
        transposed=module.is_transposed,
        biased=module.has_bias,
        activation=activation,
        norm=norm,
    )
