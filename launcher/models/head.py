"""Cross-entropy from hidden states, with only one chunk of the logits in memory at a time."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from launcher.models import dropout
from launcher.sizing.chunks import rows_in_a_chunk


@dataclass(frozen=True)
class Head:
    """A model's output layer, with what its config says happens to the logits afterwards."""

    layer: nn.Module
    vocabulary: int
    scale: float
    cap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head":
        config = model.config.get_text_config()
        scale = 1 / (getattr(config, "logits_scaling", None) or 1)
        for key in ("logit_scale", "lm_head_multiplier", "output_multiplier"):
            scale *= getattr(config, key, None) or 1
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(model.get_output_embeddings(), config.vocab_size, scale, cap)

    def at(self, temperature: float) -> "Head":
        """Whose logits are divided by that."""
        return replace(
            self, scale=self.scale / temperature, cap=self.cap and self.cap / temperature
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish(self.layer(hidden))

    def finish(self, raw: Tensor) -> Tensor:
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def losses(self, hidden: Tensor, labels: Tensor, most_labels: int) -> Tensor:
        """One loss per label. `most_labels` is the most that any rank has at this moment."""
        rows = rows_in_a_chunk(self.vocabulary)
        trained = any(parameter.requires_grad for parameter in self.layer.parameters())
        if type(self.layer) is nn.Linear and not trained:
            losses: Tensor = _FrozenHeadLoss.apply(hidden, labels, self, rows)
            return losses
        # Sharded ranks must call a module equally often.
        chunks = math.ceil(most_labels / rows)
        if chunks == 1:
            return self._losses(hidden, labels)
        start, pieces = 0, []
        for pair in zip(hidden.tensor_split(chunks), labels.tensor_split(chunks), strict=True):
            function = dropout.for_rows(self._losses, slice(start, start := start + len(pair[1])))
            pieces.append(checkpoint(function, *pair, use_reentrant=False))
        return torch.cat(pieces)

    def _losses(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(hidden), labels, reduction="none")


class _FrozenHeadLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so none is kept or recomputed."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, labels: Tensor, head: Head, rows: int) -> Tensor:
        layer: Any = head.layer
        weight, bias = layer.weight, layer.bias
        losses = hidden.new_empty(len(labels), dtype=torch.float32)
        gradient = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        # One for all chunks, because each new one would be faulted in page by page on a CPU.
        raw = weight.new_empty(min(rows, len(labels)), len(weight))
        for start in range(0, len(labels), rows):
            chunk = slice(start, start + rows)
            targets = labels[chunk, None]
            logits = torch.mm(hidden[chunk].to(weight.dtype), weight.T, out=raw[: len(targets)])
            logits = head.finish(logits if bias is None else logits.add_(bias))
            grad = None if head.cap is None else 1 - (logits / head.cap).square_()
            logits -= logits.amax(1, keepdim=True)
            chosen = logits.gather(1, targets)
            exp_logits = logits.exp_()
            total = exp_logits.sum(1, keepdim=True)
            losses[chunk] = (total.log() - chosen).squeeze(1)
            if gradient is not None:
                error = exp_logits.div_(total).scatter_add_(1, targets, -torch.ones_like(total))
                error = error if grad is None else error.mul_(grad)
                gradient[chunk] = error.to(weight.dtype) @ weight * head.scale
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient * outer[0][:, None]).to(gradient.dtype), None, None, None
