"""Released models' shapes, with PEFT's LoRA on all linear layers and no weights."""

from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.quantizers import AutoHfQuantizer

from launcher.compat.bitsandbytes import import_offline
from launcher.models.hollow import HollowRun

DTYPE, RANK = torch.bfloat16, 16


@dataclass(frozen=True)
class Case:
    model_type: str
    layers: int
    settings: dict[str, Any]
    period: int = 1
    """After this many layers, their kinds repeat."""
    dropout: float = 0.0
    nf4: bool = False


def _sizes(hidden: int, inner: int, heads: int, width: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": width,
        "vocab_size": vocabulary,
    }


_LLAMA = Case("llama", 32, _sizes(4096, 14336, 32, 128, 128256))
CASES = {
    "llama-8b": _LLAMA,
    "llama-8b-dropout": replace(_LLAMA, dropout=0.05),
    "llama-8b-nf4": replace(_LLAMA, nf4=True),
    "qwen3-8b": Case("qwen3", 36, _sizes(4096, 12288, 32, 128, 151936)),
    "gemma-2-9b": Case(
        "gemma2", 42, _sizes(3584, 14336, 16, 256, 256000) | {"sliding_window": 4096}, period=2
    ),
    "gemma-3-12b": Case(
        "gemma3_text", 48, _sizes(3840, 15360, 16, 256, 262208) | {"sliding_window": 1024}, period=6
    ),
}


def hollow_model(case: Case, layers: int, run: HollowRun, trained: torch.dtype) -> Any:
    """`trained` is the adapter's dtype."""
    import_offline()
    config = AutoConfig.for_model(case.model_type, num_hidden_layers=layers, **case.settings)
    adapter = peft.LoraConfig(
        r=RANK, lora_alpha=2 * RANK, lora_dropout=case.dropout, target_modules="all-linear"
    )
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
        if case.nf4:
            _quantize(base)
        model = peft.get_peft_model(base, adapter, low_cpu_mem_usage=True)
    for module in model.modules():
        for name, one in list(module.named_buffers(recurse=False)):
            setattr(module, name, run.hollow(one.shape, one.dtype))
        for name, one in list(module.named_parameters(recurse=False)):
            if type(one) is nn.Parameter:
                values = run.hollow(one.shape, trained if one.requires_grad else one.dtype)
                setattr(module, name, nn.Parameter(values, one.requires_grad))
            else:
                _fill_with_nf4(module, run)
    return model.train()


def _quantize(base: Any) -> None:
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPE,
    )
    base.hf_quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
    base.hf_quantizer.preprocess_model(base, device_map={"": "cpu"})
    base.hf_quantizer.postprocess_model(base)


def _fill_with_nf4(layer: Any, run: HollowRun) -> None:
    """What `quantize_4bit` gives: a scale for 64 values, and one of its own for 256 scales."""
    from bitsandbytes.functional import QuantState

    shape, full = torch.Size([layer.out_features, layer.in_features]), torch.float32
    scales = shape.numel() // 64
    layer.quant_state = QuantState(
        run.hollow([scales], torch.uint8),
        shape,
        run.hollow([16], full),
        blocksize=64,
        quant_type="nf4",
        dtype=DTYPE,
        offset=run.hollow([], full),
        state2=QuantState(
            run.hollow([scales // 256], full),
            code=run.hollow([256], full),
            blocksize=256,
            dtype=full,
        ),
    )
    options = {"bnb_quantized": True, "requires_grad": False, "quant_state": layer.quant_state}
    codes = run.hollow([shape.numel() // 2, 1], torch.uint8)
    layer.weight = type(layer.weight)(codes, **vars(layer.weight) | options)
