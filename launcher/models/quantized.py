"""QLoRA: bitsandbytes' layers in place of a base's linear ones.

Each weight is quantized when an engine places it, so a sharded base is never whole on a device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.quantizers import AutoHfQuantizer

from launcher.artifacts.quantization import Held
from launcher.models.dequantizing import QuantizedTensor
from launcher.models.unquantizable import unquantizable
from launcher.models.weights import Weights, unmap


def quantize(
    base: PreTrainedModel, weights: Weights, kind: Held, device: torch.device, as_stored: bool
) -> None:
    """With `as_stored`, the layers that the checkpoint has quantized keep their very bits."""
    settings = BitsAndBytesConfig(
        load_in_8bit=kind == "int8",
        load_in_4bit=kind != "int8",
        bnb_4bit_quant_type="fp4" if kind == "fp4" else "nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=weights.dtype,
        llm_int8_skip_modules=[] if as_stored else None,
    )
    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
    quantizer.validate_environment(device_map={"": device})
    before, spared = dict(base.named_modules()), unquantizable(base)
    quantizer.preprocess_model(base, device_map={"": device})
    for name, plain in before.items():
        if (layer := base.get_submodule(name)) is plain:
            continue
        stored = weights.encoded.get(plain.weight) if as_stored else None
        if plain in spared or (as_stored and not stored):
            base.set_submodule(name, plain)
            continue
        values = partial(_linear_weight, weights.take(plain.weight), plain, weights.dtype, device)
        make = _int8 if kind == "int8" else _four_bit
        shape, dtype = (layer.out_features, layer.in_features), torch.int8
        if kind != "int8":
            shape, dtype = ((shape[0] * shape[1] + 1) // 2, 1), torch.uint8
        options = vars(layer.weight) | {"bnb_quantized": True, "requires_grad": False}
        layer.weight = type(layer.weight)(torch.zeros((), dtype=dtype).expand(shape), **options)
        layer.bias = plain.bias
        vars(layer.train())["train"] = partial(_as_in_training, layer)
        weights.fusions[layer.weight] = partial(make, layer, stored or values, device)
    base.hf_quantizer = quantizer
    quantizer.postprocess_model(base)


def _linear_weight(
    values: Callable[[], Tensor], plain: nn.Module, dtype: torch.dtype, device: torch.device
) -> Tensor:
    stored = values()
    weight = stored.to(device, dtype, copy=True)
    unmap(stored)
    return weight if isinstance(plain, nn.Linear) else weight.T.contiguous()


def _four_bit(
    layer: Any, source: QuantizedTensor | Callable[[], Tensor], device: torch.device
) -> Tensor:
    """The packed weight. Its scales stay with the layer, where they outlive any sharding."""
    from bitsandbytes.functional import QuantState, quantize_4bit

    if isinstance(source, QuantizedTensor):
        name, keys = source.stored.parts["codes"], source.stored.parts
        parts = {keys[role].removeprefix(f"{name}."): source.part(role) for role in keys}
        packed = parts.pop(name).view(torch.uint8).view(-1, 1)
        state = QuantState.from_dict(parts, device)
        state.dtype = layer.compute_dtype  # The backward pass would round to the checkpoint's.
    else:
        kind = layer.weight.quant_type
        packed, state = quantize_4bit(source(), compress_statistics=True, quant_type=kind)
    layer.quant_state = layer.weight.quant_state = state
    return packed.to(device)


def _int8(
    layer: Any, source: QuantizedTensor | Callable[[], Tensor], device: torch.device
) -> Tensor:
    from bitsandbytes.functional import int8_vectorwise_quant

    if isinstance(source, QuantizedTensor):
        codes, scales = source.part("codes"), source.part("scales").float()
    else:
        codes, scales, _ = int8_vectorwise_quant(source().half())
    layer.state.CB, layer.state.SCB = codes.to(device), scales.to(device)
    return layer.state.CB


def _as_in_training(module: nn.Module, mode: bool = True) -> nn.Module:
    """On a CPU, these layers take eval mode for a sign that they will never be trained through.

    With AVX512-BF16, a 4-bit one then repacks its weights for good, for a kernel that passes no
    gradient back. An 8-bit one rounds its inputs, so DPO's reference would not be its policy.
    """
    return module
