"""The base with its weights."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from launcher import events
from launcher.artifacts import kinds, quantization
from launcher.artifacts.pinned import PinnedModel
from launcher.cluster.bfloat16 import slow_bfloat16
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models import architecture, purpose, stored
from launcher.models.dequantizing import forget_quantization, transposed_keys
from launcher.models.quantized import quantize
from launcher.models.weights import Weights, load_lazily


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    if config.model.dtype != "auto":
        dtype: torch.dtype = getattr(torch, config.model.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if _emulates_bfloat16(device) else torch.bfloat16


def _emulates_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)


def load_base(
    config: Config, model: PinnedModel, device: torch.device
) -> tuple[PreTrainedModel, Weights]:
    dtype, kind = compute_dtype(config, device), kinds.kind(config, model)
    if dtype == torch.bfloat16 and _emulates_bfloat16(device):
        events.warn(slow_bfloat16(torch.cuda.get_device_name(device)))
    settings, chosen = architecture.settings(config, model), architecture.model_class(config, model)
    state = None
    if layout := quantization.layout(model.path):
        forget_quantization(settings)
        with torch.device("meta"):
            skeleton = architecture.build(config, model, copy.deepcopy(settings))
        state = stored.state(model.path, layout, transposed_keys(skeleton, layout.quantized))
        # An Auto class needs a folder to choose by.
        chosen = chosen if issubclass(chosen, PreTrainedModel) else type(skeleton)

    def from_pretrained(**options: Any) -> PreTrainedModel:
        torch.manual_seed(config.train.seed)  # For a new classification head.
        base, report = chosen.from_pretrained(
            None if state else model.path,
            config=copy.deepcopy(settings),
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

    base, weights = load_lazily(from_pretrained, dtype, state)
    if state:
        _finish_from_state(base, weights, model.path)
    if held := quantization.held(config, model):
        as_stored = quantization.stored_as(model.path) in quantization.BITSANDBYTES
        quantize(base, weights, held, device, as_stored)
    return base, weights


def _finish_from_state(base: PreTrainedModel, weights: Weights, folder: Path) -> None:
    """Give it what loading from the folder would have."""
    base.name_or_path = base.config.name_or_path = str(folder)
    if base.can_generate() and (folder / "generation_config.json").is_file():
        base.generation_config = GenerationConfig.from_pretrained(folder, local_files_only=True)
    # New tokens are worked out from these before any engine places them.
    for layer in filter(None, (base.get_input_embeddings(), base.get_output_embeddings())):
        for parameter in layer.parameters():
            if weights.encoded.pop(parameter, None):
                parameter.data = weights.value(parameter)
                weights.fusions.pop(parameter, None)
