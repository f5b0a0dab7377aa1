"""PEFT's private API, and the fields of its LoRA layer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.compat.patching import replaced
from launcher.compat.torch import has_hooks

if TYPE_CHECKING:
    import torch
    from peft import PeftConfig, PeftModel
    from torch import Tensor, nn

_BASES = {
    "peft.tuners.lora.layer.Linear": "torch.nn.modules.linear.Linear",
    "peft.tuners.lora.bnb.Linear4bit": "bitsandbytes.nn.modules.Linear4bit",
}
"""By name, because bitsandbytes need not be installed."""


class Operands(NamedTuple):
    """Of a LoRA linear."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor
    b: Tensor
    scale: float
    dropout: Any
    dtype: torch.dtype
    """Of the base's product."""
    quant_state: Any
    """What unpacks a 4-bit weight. It is None for any other, and until the weight is placed."""


def lora_linear(base: nn.Linear, rank: int, alpha: int) -> nn.Module:
    """A layer with random A and B, made without the cost of adapting a whole model."""
    from peft import LoraConfig
    from peft.tuners import lora

    config = LoraConfig(init_lora_weights=False)
    layer: nn.Module = lora.Linear(base, "default", config=config, r=rank, lora_alpha=alpha)
    return layer


def plain_operands(layer: Any) -> Operands | None:
    """If a module now computes a frozen `linear(x) + scale * B(A(dropout(x)))` and no more."""
    if (base_class := _BASES.get(_class_name(layer))) is None:
        return None
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or len(names) != 1:
        return None
    (name,) = names
    if name not in layer.lora_A or name in layer.lora_variant:
        return None
    base, a, b = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    if _class_name(base) != base_class:
        return None
    weight, bias, dropout = base.weight, base.bias, layer.lora_dropout[name]
    trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    if trained or b.bias is not None or any(map(has_hooks, (base, a, b, dropout))):
        return None
    dtype, state = vars(base).get("compute_dtype") or weight.dtype, vars(base).get("quant_state")
    return Operands(weight, bias, a.weight, b.weight, layer.scaling[name], dropout, dtype, state)


def _class_name(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


class ExpertFactors(NamedTuple):
    """A LoRA on weights of shape (experts, rows, columns)."""

    a: Tensor
    """As (experts * rank, width)."""
    b: Tensor
    """As (width, rank * experts)."""
    scale: float
    swapped: bool
    """Whether an expert's `B @ A` is added as it is. Otherwise its transpose is."""


def parameter_wrappers(module: nn.Module) -> tuple[list[Any], nn.Module]:
    """PEFT nests a wrapper for each adapted parameter. These, outermost first, and their module."""
    from peft.tuners.lora import ParamWrapper

    wrappers = []
    while isinstance(module, ParamWrapper):
        wrappers.append(module)
        module = module.base_layer
    return wrappers, module


def lora_parameter(base: nn.Module, name: str, rank: int, alpha: int) -> nn.Module:
    """Like `lora_linear`, for one of a module's parameters."""
    from peft import LoraConfig
    from peft.tuners.lora import ParamWrapper

    config = LoraConfig(init_lora_weights=False)
    layer: nn.Module = ParamWrapper(base, "default", name, config=config, r=rank, lora_alpha=alpha)
    return layer


def expert_factors(wrapper: Any) -> ExpertFactors | None:
    """Of a `ParamWrapper` with one active adapter on several experts."""
    names = wrapper.active_adapters
    if len(names) != 1 or names[0] not in wrapper.lora_A or wrapper.num_experts == 1:
        return None
    (name,) = names
    a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    return ExpertFactors(a, b, wrapper.scaling[name], wrapper._did_swap_in_out_features)


def around_each_target(
    adapter: PeftConfig, around: Callable[[nn.Module], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """PEFT adapts each module that it targets inside `around(module)`."""
    import peft

    tuner = peft.PEFT_TYPE_TO_TUNER_MAPPING[adapter.peft_type]
    original = tuner._create_and_replace

    def create(
        self: Any, config: Any, name: str, target: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        with around(target):
            original(self, config, name, target, *args, **kwargs)

    return replaced(tuner, "_create_and_replace", create)


def note_version(config: PeftConfig, settings: dict[str, Any]) -> None:
    """As `from_pretrained` does. PEFT rescales some tensors of files that name no version."""
    config._peft_version_missing = "peft_version" not in settings


def as_loaded(model: PeftModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's tensors as PEFT would rename and rearrange them to load them. None is loaded."""
    from peft import set_peft_model_state_dict

    result: dict[str, Tensor] = {}
    with replaced(model, "load_state_dict", lambda state, **_: result.update(state)):
        set_peft_model_state_dict(model, tensors)
    return result
