"""The forward pass of each trainer that is counted. All get the same model and the same rows.

No trainer recomputes a layer or shares a prefix, and each makes logits only for the labelled half
of a row. transformers would make all of them unless asked, so this is in plain PEFT's favour.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from benchmarks.counting.cases import DTYPE, Case
from benchmarks.counting.counter import always_compiled
from launcher.compat.patching import replaced
from launcher.engines.engine import blocks
from launcher.models import dropout
from launcher.models.attention import flex
from launcher.models.attention.flash import FLASH
from launcher.models.head import Head
from launcher.models.kernels.table import fuse
from launcher.tasks.causal import CausalLoss, MicroBatch

Pass = Callable[[], Tensor]
"""Gives the loss. What a trainer does once, or on the host, is done by then."""
_WITH_FLASH = "counted_attention"


def launcher(model: Any, rows: int, length: int) -> Pass:
    """The built-in kernels and packed rows, which is what a run gets if its trials pass."""
    dropout.install(model)
    for layer in blocks(model):
        fuse(layer)
    loss = CausalLoss(model, DTYPE).train()
    loss.batcher.use("packed")
    loss.batcher.attention.assume(FLASH, flex.FLEX)
    examples = [(np.full(length, row), np.arange(length) >= length // 2) for row in range(rows)]
    batch = MicroBatch.of(examples, 0, torch.device("cpu"))

    def forward() -> Any:
        with replaced(flex, "compiled_kernel", lambda _: lambda *given: _FLEX(*given[-3:])[0]):
            return loss(batch).sum()

    return forward


def plain_peft(model: Any, rows: int, length: int) -> Pass:
    """transformers' and PEFT's own forward and loss, under autocast as in their Trainer."""
    model.set_attn_implementation(_WITH_FLASH)
    ids, half = torch.zeros(rows, length, dtype=torch.int64), length // 2
    labels = torch.zeros(rows, half, dtype=torch.int64)

    def forward() -> Any:
        with torch.autocast("cpu", DTYPE):
            return model(
                ids, labels=labels, shift_labels=labels, logits_to_keep=half, use_cache=False
            ).loss

    return forward


def fused_peft(model: Any, rows: int, length: int) -> Pass:
    """Like TRL with Liger: PEFT's LoRA, with the norms, RoPE, the gate and the loss fused.

    Liger's kernels need a GPU, so these are transformers' formulas as Inductor fuses them. The
    loss is the launcher's own chunked one.
    """
    model.set_attn_implementation(_WITH_FLASH)
    base = model.get_base_model()
    source: Any = sys.modules[type(base).__module__]
    for module in base.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(_fused_norm, module)
        elif hasattr(module, "act_fn"):
            module.forward = partial(_fused_mlp, module)
    ids, half = torch.zeros(rows, length, dtype=torch.int64), length // 2
    labels = torch.zeros(rows * half, dtype=torch.int64)

    def forward() -> Tensor:
        with torch.autocast("cpu", DTYPE), replaced(source, "apply_rotary_pos_emb", _fused_rope):
            hidden = base.model(ids, use_cache=False)[0][:, half:].flatten(0, 1)
            return Head.of(base).losses(hidden, labels, len(labels)).mean()

    return forward


TRAINERS = {"launcher": launcher, "plain_peft": plain_peft, "fused_peft": fused_peft}


def adapter_dtype(trainer: str, case: Case) -> torch.dtype:
    """PEFT and the launcher keep float32. On a quantized base, TRL casts it to bfloat16."""
    return DTYPE if case.nf4 and trainer == "fused_peft" else torch.float32


def _attention_kernel(name: str) -> Any:
    """A library's kernel or Inductor's template, of which only the tensors that it keeps matter."""

    def forward(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return query.new_empty(query.shape), query.new_empty(query.shape[:-1], dtype=torch.float32)

    def backward(grad: Tensor, kept: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (torch.empty_like(one) for one in kept[:3])
        return query, key, value

    attend = torch.library.custom_op(f"counting::{name}", forward, mutates_args=())
    gradients = torch.library.custom_op(f"counting::{name}_backward", backward, mutates_args=())
    attend.register_fake(forward)
    gradients.register_fake(backward)
    attend.register_autograd(
        lambda ctx, grad, _: gradients(grad, list(ctx.saved_tensors)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
    )
    return attend


_FLASH, _FLEX = _attention_kernel("flash"), _attention_kernel("flex")


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> Any:
    """flash-attn takes shared key heads, windows and soft-capping at no further cost."""
    return _FLASH(*(one.transpose(1, 2).to(value.dtype) for one in (query, key, value)))[0], None


AttentionInterface.register(_WITH_FLASH, _attend)


class _Fused(torch.autograd.Function):
    """A compiled function each way. The first `varied` inputs get gradients."""

    @staticmethod
    def forward(ctx: Any, formula: Any, varied: int, *inputs: Tensor) -> Any:
        ctx.formula, ctx.varied = formula, varied
        # A rotation's gradient does not depend on what is rotated.
        ctx.save_for_backward(*inputs[formula is _rotated :])
        return always_compiled(formula)(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        inputs = (grads if ctx.formula is _rotated else ()) + ctx.saved_tensors
        found = always_compiled(_gradient_of(ctx.formula, ctx.varied))(grads[0], *inputs)
        return None, None, *found, *[None] * (len(inputs) - ctx.varied)


@cache
def _gradient_of(formula: Any, varied: int) -> Any:
    def gradient(grad: Tensor, *inputs: Tensor) -> Any:
        if not torch.compiler.is_compiling():  # Only the shapes are needed.
            return [torch.empty_like(one) for one in inputs[:varied]]
        return torch.func.vjp(lambda *some: formula(*some, *inputs[varied:]), *inputs[:varied])[1](
            grad
        )

    return gradient


def _normalized(rows: Tensor, weight: Tensor) -> Tensor:
    wide = rows.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(rows.dtype)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    """GELU moves the same bytes."""
    return functional.silu(gate) * up


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


def _fused_norm(module: Any, inputs: Tensor) -> Tensor:
    turned = inputs.ndim == 4 and not inputs.is_contiguous()  # Gemma's heads.
    own = inputs.transpose(1, 2) if turned else inputs
    outputs: Tensor = _Fused.apply(_normalized, 1, own.flatten(0, -2), module.weight).view_as(own)
    return outputs.transpose(1, 2) if turned else outputs


def _fused_mlp(module: Any, inputs: Tensor) -> Any:
    gate, up = module.gate_proj(inputs), module.up_proj(inputs)
    return module.down_proj(
        _Fused.apply(_gated, 2, gate.flatten(0, 1), up.flatten(0, 1)).view_as(up)
    )


def _fused_rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(_Fused.apply(_rotated, 1, heads, cos[0], sin[0]) for heads in (query, key))
