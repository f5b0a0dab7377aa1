"""The base with its weights."""

from typing import Any

import torch
from transformers import PreTrainedModel

from launcher.artifacts import kinds
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models import architecture, purpose
from launcher.models.quantized import load_quantized
from launcher.models.weights import Weights, load_lazily


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    if config.model.dtype != "auto":
        dtype: torch.dtype = getattr(torch, config.model.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def load_base(
    config: Config, model: PinnedModel, device: torch.device
) -> tuple[PreTrainedModel, Weights]:
    dtype, kind = compute_dtype(config, device), kinds.kind(config, model)

    def from_pretrained(**options: Any) -> PreTrainedModel:
        torch.manual_seed(config.train.seed)  # For a new classification head.
        base, report = architecture.model_class(config, model).from_pretrained(
            model.path,
            config=architecture.settings(config, model),
            dtype=dtype,
            trust_remote_code=config.model.trust_remote_code,
            local_files_only=True,
            use_kernels=False,  # They would be fetched from the hub.
            output_loading_info=True,
            ignore_mismatched_sizes=kind == "SEQ_CLS",
            **options,
        )
        lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        new = tuple(f"{name}." for name in purpose.expendable(base, kind))
        if missing := sorted(key for key in lacking if not key.startswith(new)):
            raise InputError(
                f"model.name: {model.name} lacks {len(missing)} weights of {kinds.NAMES[kind]}, "
                f"such as {missing[0]}. They would be random and frozen. Use another base."
            )
        return base

    if not config.model.quantize:
        return load_lazily(from_pretrained, dtype)
    base = load_quantized(from_pretrained, config.model.quantize, dtype, device)
    return base, Weights(dtype, {parameter: parameter.dtype for parameter in base.parameters()})
