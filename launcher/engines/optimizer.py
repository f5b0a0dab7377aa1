"""AdamW with clipping and loss scaling, on whole parameters (DDP) or on their shards (FSDP)."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from launcher.config.schema import Train
from launcher.engines.engine import MOMENTS, Part, adamw
from launcher.models.tensors import trainable


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Optimizer:
    def __init__(
        self,
        module: nn.Module,
        train: Train,
        device: torch.device,
        shards: dist.ProcessGroup | None = None,
    ) -> None:
        self.parameters = trainable(module)
        self.adamw = adamw(module, train)
        self.max_norm = train.max_grad_norm or math.inf
        self.device = device
        self.shards = shards

    @torch.no_grad()
    def pull(self, name: str, towards: Tensor, strength: float) -> None:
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
        squared = nn.utils.get_total_norm(gradients).square().to(self.device)
        if self.shards is not None:
            dist.all_reduce(squared, group=self.shards)
        norm = math.sqrt(squared.item()) / scale
        if math.isfinite(norm):
            torch._foreach_mul_(gradients, min(1, self.max_norm / (norm + 1e-6)) / scale)
            for group in self.adamw.param_groups:
                group["lr"] = learning_rate
            self.adamw.step()
        self.adamw.zero_grad()
        return norm

    def tensor(self, name: str, part: Part) -> Tensor:
        parameter = self.parameters[name]
        return parameter.detach() if part == "weight" else self.adamw.state[parameter][part]

    def reset(self, step: int) -> None:
        for parameter in self.parameters.values():
            self.adamw.state[parameter] = {
                "step": torch.tensor(float(step), device=parameter.device),
                **{moment: torch.zeros_like(parameter) for moment in MOMENTS},
            }
