"""Applies what a strategy says about activations, and notes how far each pass has come."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from launcher.distributed.control import Control
from launcher.engines.engine import blocks
from launcher.models.offloading import offload_inputs
from launcher.models.tiled import tile_mlps
from launcher.runs.plan import Strategy
from launcher.runs.records import Reached


def decoder_layers(base: PreTrainedModel) -> list[nn.Module]:
    """Other lists of modules, such as Gemma 3n's projections, count as outside the layers."""
    found = blocks(base)
    return [one for one in found if isinstance(one, GradientCheckpointingLayer)] or found


def limit_activations(
    base: PreTrainedModel, choice: Strategy, device: torch.device, warn: Callable[[str], None]
) -> None:
    """In the first layers: when the backward pass gets to them, the others' are gone."""
    layers = decoder_layers(base)
    if choice.activation_checkpointing:
        base.activation_checkpointing_enable()
        able = [one for one in layers if isinstance(one, GradientCheckpointingLayer)]
        for layer in able[choice.recomputed_layers :] if choice.recomputed_layers else []:
            layer.gradient_checkpointing = False
        if choice.offloaded_layers:
            offload_inputs(able[: choice.offloaded_layers], device)
            if not able:
                warn("this model checkpoints its layers in its own way, so nothing is offloaded.")
    if choice.tiled_mlp and not tile_mlps(layers, warn):
        warn("this model's layers have no MLP that is a module of its own, so none is tiled.")


def follow_passes(base: PreTrainedModel, control: Control, device: torch.device) -> None:
    """Keep `control.reached` up to date. No device is awaited."""

    def begun(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs:
            held = torch.cuda.memory_allocated(device) if device.type == "cuda" else None
            control.reached = Reached(tokens=inputs[0].numel(), held_before=held)

    def passed(layers: int, module: nn.Module, inputs: object, outputs: Any) -> None:
        if reached := control.reached:
            reached.layers = max(reached.layers, layers)
            hidden = outputs[0] if isinstance(outputs, tuple) else outputs
            if layers == 1 and isinstance(hidden, Tensor) and hidden.requires_grad:
                hidden.register_hook(lambda _: setattr(reached, "finished", True))

    base.get_input_embeddings().register_forward_pre_hook(begun)
    for number, layer in enumerate(decoder_layers(base), 1):
        layer.register_forward_hook(partial(passed, number))
