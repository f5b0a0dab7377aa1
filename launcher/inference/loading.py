"""A trained model on one device, ready to compute."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from transformers.utils import logging

from launcher.artifacts import quantization
from launcher.engines.engine import move_buffers
from launcher.inference.trained import Trained
from launcher.models import loading
from launcher.models.base import compute_dtype
from launcher.models.full import Full
from launcher.models.generation import GREEDY, Sampling, TextGenerator


@dataclass(frozen=True)
class LoadedModel:
    trained: Trained
    model: Any
    """PEFT's model, or without an adapter a `Full`."""
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, trained: Trained, new_token_ids: list[int], device: torch.device) -> "LoadedModel":
        logging.disable_progress_bar()
        config, plan = trained.config, trained.plan
        model, weights = loading.load(config, plan.model, plan.init_from, new_token_ids, device)
        if isinstance(model, Full):  # What is trained would be placed in float32.
            model.requires_grad_(False)
        for parameter in model.parameters():
            weights.place(parameter, device)
        move_buffers(model, device)
        return cls(
            trained, model.requires_grad_(False).eval(), compute_dtype(config, device), device
        )

    def generator(self, sampling: Sampling = GREEDY) -> TextGenerator:
        return TextGenerator(self.model.get_base_model(), self.trained.stops, sampling)

    def merge_where_exact(self) -> None:
        """Spare LoRA's two products. Fewer bits than float32 would lose part of the update."""
        trained = self.trained
        if self.dtype != torch.float32 or quantization.held(trained.config, trained.plan.model):
            return
        uses = Counter(one for _, one in self.model.named_parameters(remove_duplicate=False))
        for layer in self.model.modules():
            if type(layer) is lora.Linear and uses[layer.weight] == 1 and not layer.lora_variant:
                layer.weight.data = layer.weight.data.clone()  # It was a map of the base's file.
                layer.merge()


def any_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
