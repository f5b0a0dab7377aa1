"""A base that bitsandbytes quantizes as it is loaded."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel


def load_quantized(
    load: Callable[..., PreTrainedModel],
    kind: Literal["nf4", "int8"],
    dtype: torch.dtype,
    device: torch.device,
) -> PreTrainedModel:
    """`load` is a `from_pretrained` that takes further options."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    if kind == "nf4":
        quantization = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    else:
        quantization = BitsAndBytesConfig(load_in_8bit=True)
    base = load(quantization_config=quantization, device_map={"": device})
    for module in base.modules():
        if isinstance(module, Linear4bit | Linear8bitLt):
            module.register_forward_pre_hook(_as_in_training)
    return base


def _as_in_training(module: nn.Module, inputs: object) -> None:
    """On a CPU, these layers take eval mode for a sign that they will never be trained through.

    With AVX512-BF16, a 4-bit one then repacks its weights for good, for a kernel that passes no
    gradient back. An 8-bit one rounds its inputs, so DPO's reference would not be its policy.
    """
    module.training = True
