"""AdamW with clipping and loss scaling, on whole parameters (DDP) or on their shards (FSDP)."""

import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from launcher.compat.torch import multiply_all
from launcher.config.schema import TrainConfig
from launcher.distributed.world import World
from launcher.engines.engine import MOMENTS, Part, adamw, set_rate
from launcher.models.tensors import trainable


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Optimizer:
    def __init__(self, module: nn.Module, train: TrainConfig, world: World, replicas: int) -> None:
        """`replicas` is the number of ranks that hold each value."""
        self.parameters = trainable(module)
        self.adamw = adamw(module, train)
        self.max_norm = train.max_grad_norm or math.inf
        self.world, self.replicas = world, replicas

    @torch.no_grad()
    def add_proximal_gradient(self, name: str, towards: Tensor, strength: float) -> None:
        """`towards` is cut as this rank's part of the parameter is."""
        parameter = self.parameters[name]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        own = local(parameter)
        local(parameter.grad).add_(own - towards.to(own.device), alpha=strength)

    @torch.no_grad()
    def step(self, learning_rate: float, scale: float) -> float:
        for parameter in self.parameters.values():
            if parameter.grad is None:  # AdamW would skip it, where DeepSpeed sees zeros.
                parameter.grad = torch.zeros_like(parameter)
        gradients = [local(one.grad) for one in self.parameters.values() if one.grad is not None]
        squared = nn.utils.get_total_norm(gradients).square().to(self.world.device)
        # Also over replicas: on unlike processors each would clip by its own norm, and drift.
        self.world.all_reduce(squared)
        norm = math.sqrt(squared.item() / self.replicas) / scale
        if math.isfinite(norm):
            multiply_all(gradients, min(1, self.max_norm / (norm + 1e-6)) / scale)
            set_rate(self.adamw.param_groups, learning_rate)
            self.adamw.step()
        self.adamw.zero_grad()
        return norm

    def tensor(self, name: str, part: Part) -> Tensor:
        parameter = self.parameters[name]
        return parameter.detach() if part == "weight" else self.adamw.state[parameter][part]

    def held(self, name: str, part: Part) -> Tensor:
        """This rank's own values, flat."""
        parameter = self.parameters[name]
        tensor = parameter if part == "weight" else self.adamw.state[parameter][part]
        return local(tensor.detach()).reshape(-1)

    def reset(self, step: int) -> None:
        for parameter in self.parameters.values():
            self.adamw.state[parameter] = {
                "step": torch.tensor(float(step), device=parameter.device),
                **{moment: torch.zeros_like(parameter) for moment in MOMENTS},
            }
