"""What the loop needs of an engine, and what engines have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.compat.deepspeed import whole_shape
from launcher.config.schema import TrainConfig
from launcher.models.full import is_full
from launcher.models.tensors import trainable

Part = Literal["weight", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Part, Part] = ("exp_avg", "exp_avg_sq")
Source = Callable[[str, Part], Tensor]
"""Gives a whole tensor for the name of a trainable parameter."""
_LORAPLUS_EMBEDDING_RATE = 1e-6


class ProximalTerm(NamedTuple):
    """A term of the loss: `strength / 2` times the squared distance from these weights."""

    weights: dict[str, Tensor]
    strength: float


class Shard(NamedTuple):
    """A range of a whole tensor, counted as if that were flat."""

    start: int
    values: Tensor


class Engine(Protocol):
    """Every rank makes every call, in the same order."""

    names: list[str]
    """Of the trainable parameters."""
    shards_model: bool

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Call the wrapped module."""

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Around one micro-batch's forward and backward. Only the last need exchange gradients."""

    def backward(self, loss: Tensor, scale: float) -> None:
        """Add this loss's gradients to the step's, which are summed over the ranks."""

    def add_proximal_gradient(self, proximal: ProximalTerm, scale: float) -> None:
        """After a step's last backward, add the gradient of the proximal term."""

    def step(self, learning_rate: float, scale: float) -> float:
        """Clip, update and return the gradients' norm. If that is not finite, change nothing."""

    def read(self, name: str, part: Part) -> Tensor:
        """A whole float32 tensor, valid until the next call."""

    def shard(self, name: str, part: Part) -> Shard:
        """What this rank itself holds of that tensor, without padding.

        It is what `read` is checked against, so it must not communicate or share code with that.
        """

    def set_weights(self, source: Callable[[str], Tensor]) -> None:
        """The trainable weights that a forward pass uses. A step must find the trained ones."""

    def restore(self, source: Source, step: int) -> None:
        """Set all trainable weights, and the optimizer's state after so many steps."""


def adamw(module: nn.Module, train: TrainConfig) -> torch.optim.AdamW:
    """A model's own norms and biases do not decay, as in transformers' Trainer."""
    alike: dict[tuple[float, float], list[nn.Parameter]] = {}
    full = is_full(module)
    for name, parameter in trainable(module).items():
        dimensions = len(whole_shape(parameter))
        decay = 0.0 if full and dimensions < 2 else train.weight_decay
        alike.setdefault((decay, _rate_factor(name, dimensions, train)), []).append(parameter)
    groups = [
        {"params": members, "weight_decay": decay, "rate_factor": factor}
        for (decay, factor), members in alike.items()
    ]
    first, second = train.adam_betas
    return torch.optim.AdamW(
        groups, lr=train.learning_rate, betas=(first, second), eps=train.adam_epsilon, fused=True
    )


def _rate_factor(name: str, dimensions: int, train: TrainConfig) -> float:
    """LoRA+, with the groups of PEFT's `create_loraplus_optimizer`."""
    if not train.loraplus_ratio:
        return 1.0
    if "lora_embedding_" in name:
        return _LORAPLUS_EMBEDDING_RATE / train.learning_rate
    return train.loraplus_ratio if "lora_B" in name or dimensions == 1 else 1.0


def set_rate(groups: list[dict[str, Any]], learning_rate: float) -> None:
    """ZeRO replaces the parameters of `adamw`'s groups with flat ones, and keeps the other keys."""
    for group in groups:
        group["lr"] = learning_rate * group["rate_factor"]


def blocks(module: nn.Module) -> list[nn.Module]:
    """A model's layers, which are the units of sharding."""
    if isinstance(module, nn.ModuleList):
        return [layer for layer in module if any(True for _ in layer.parameters())]
    return [block for child in module.children() for block in blocks(child)]


def language_model(module: nn.Module) -> PreTrainedModel | None:
    return next((one for one in module.modules() if isinstance(one, PreTrainedModel)), None)


def share(size: int, rank: int, ranks: int, row: int = 1) -> slice:
    """A rank's part of so many values, cut into equal parts of whole rows, the last ones short."""
    each = -(-size // (ranks * row)) * row
    return slice(rank * each, (rank + 1) * each)


def move_buffers(module: nn.Module, device: torch.device) -> None:
    for buffer in module.buffers():
        buffer.data = buffer.data.to(device)
