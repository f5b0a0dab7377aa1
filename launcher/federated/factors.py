"""LoRA's two factors: where they are in a model, and as batches of matrices in a file."""

from dataclasses import dataclass

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn


@dataclass(frozen=True)
class Factors:
    """One layer's update is `scale * B @ A`. Fused experts have such a product each."""

    a: str
    b: str
    """Their keys in PEFT's file."""
    scale: float
    experts: int = 1

    def matrices(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """As (experts, rank, inputs) and (experts, outputs, rank)."""
        rank = len(a) // self.experts
        return (
            a.reshape(self.experts, rank, -1),
            b.reshape(-1, rank, self.experts).permute(2, 0, 1),
        )

    def stored(self, a: Tensor, b: Tensor, like: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {
            self.a: a.reshape(like[0].shape),
            self.b: b.permute(1, 2, 0).reshape(like[1].shape),
        }


def factors_of(module: nn.Module, keys: dict[str, str]) -> list[Factors]:
    """`keys` has the file's key for each trainable parameter. A rotation adapter has none."""
    found = {}
    for name, key in keys.items():
        path, is_lora, _ = name.rpartition(".lora_")
        layer = module.get_submodule(path) if is_lora else None
        if isinstance(layer, LoraLayer):
            form = "{}.lora_embedding_{}" if layer.lora_embedding_A else "{}.lora_{}.weight"
            a, b = (form.format(key.rpartition(".lora_")[0], factor) for factor in "AB")
            (scale,) = layer.scaling.values()
            found[a] = Factors(a, b, scale, getattr(layer, "num_experts", 1))
    return list(found.values())


def cut(tensors: dict[str, Tensor], layers: list[Factors], rank: int) -> dict[str, Tensor]:
    """An adapter's first `rank` components."""
    smaller = dict(tensors)
    for layer in layers:
        smaller[layer.a] = tensors[layer.a][:rank].contiguous()
        smaller[layer.b] = tensors[layer.b][:, :rank].contiguous()
    return smaller


def silence(tensors: dict[str, Tensor], layers: list[Factors], rank: int) -> None:
    """Make an adapter train as one of a lower rank.

    A component that is zero in both factors gets no gradient in either, so it stays zero.
    """
    for layer in layers:
        tensors[layer.a][rank:] = 0
        tensors[layer.b][:, rank:] = 0
