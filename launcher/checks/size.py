"""What the memory plan needs to know of a model, taken from its skeleton."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from launcher.artifacts import kinds, quantization
from launcher.checks import activations
from launcher.compat.transformers_dtypes import kept_in_float32
from launcher.config.schema import Config
from launcher.models.kernels.mlp import is_fused_mlp
from launcher.models.unquantizable import unquantizable
from launcher.runs.plan import Plan, Topology
from launcher.runs.size import ModelSize
from launcher.sizing import memory


def model_size(base: Any, adapted: nn.Module) -> ModelSize:
    by_layer: Counter[str] = Counter()
    for name, weight in base.named_parameters():
        layer = re.match(r".*?\.\d+\.", name)
        by_layer[layer[0] if layer else ""] += weight.numel()
    outside = by_layer.pop("", 0)
    text = base.config.get_text_config()
    vocabulary, hidden = base.get_input_embeddings().weight.shape
    intermediate = getattr(text, "moe_intermediate_size", None) or getattr(
        text, "intermediate_size", None
    )
    if isinstance(intermediate, list):
        intermediate = max(intermediate)
    experts = getattr(text, "num_experts_per_tok", None)
    return ModelSize(
        parameters=outside + by_layer.total(),
        trainable=sum(weight.numel() for weight in adapted.parameters() if weight.requires_grad),
        largest_layer=max(by_layer.values(), default=0),
        layers=getattr(text, "num_hidden_layers", len(by_layer)),
        hidden=hidden,
        vocabulary=vocabulary,
        intermediate=(intermediate or 4 * hidden) * (experts or 1),
        embedding=outside,
        # A shared expert may be fused, but the routed ones are not.
        fused_mlps=not experts and sum(map(is_fused_mlp, adapted.modules())) >= len(by_layer) > 0,
    )


def counted(config: Config, plan: Plan, topology: Topology, adapted: Any) -> ModelSize:
    """The plan's size with what depends on the job's device and data. `adapted` stays as it is."""
    base, held = adapted.get_base_model(), quantization.held(config, plan.model)
    flash = memory.expects_flash_attention(config) and "attention" in config.engine.kernel_names
    dtype = torch.float32 if memory.value_bytes(config, topology) == 4 else torch.bfloat16
    wide = _in_float32(base, config.model.dtype == "float16")
    linears = _quantizable(base)
    sizes = [module.weight.numel() for module in linears]
    size = plan.size.model_copy(
        update={
            "quantizable": sum(sizes),
            "largest_quantizable": max(sizes, default=0),
            "stored_quantized": held if held == quantization.stored_as(plan.model.path) else None,
            "in_float32": sum(one.numel() for one in wide),
        }
    )
    job = activations.Job(
        dtype=dtype,
        gpu=topology.gpus,
        flash_attention=flash,
        longest=plan.longest,
        causal_lm=kinds.kind(config, plan.model) == "CAUSAL_LM",
        batching=plan.batching.mode if plan.batching else "padded",
        kernels=config.engine.kernel_names,
        in_float32=wide,
        in_8_bits=linears if held == "int8" else set(),
    )
    try:
        size.activations = activations.count(adapted, job)
    except Exception as error:  # A model's own code may raise anything.
        cause = " ".join(str(error).split("\n")[0].split())[:200]
        size.activations, size.not_counted = None, f"{type(error).__name__}: {cause}"
    return size


def _in_float32(base: Any, under_float16: bool) -> set[Tensor]:
    names = kept_in_float32(base, torch.float16 if under_float16 else torch.bfloat16)
    frozen = ((name, one) for name, one in base.named_parameters() if not one.requires_grad)
    return {one for name, one in frozen if any(re.search(part, name) for part in names)}


def _quantizable(base: Any) -> set[nn.Linear]:
    """bitsandbytes replaces plain linear layers alone. Fused experts are none."""
    head = base.get_output_embeddings()
    spared = {*_in_float32(base, True), *(head.parameters() if head else ())}
    spared.update(weight for layer in unquantizable(base) for weight in layer.parameters())
    linears = (one for one in base.modules() if type(one) in (nn.Linear, Conv1D))
    return {one for one in linears if not (one.weight.requires_grad or one.weight in spared)}
