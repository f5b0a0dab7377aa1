"""What changes in a base and its adapter when it is not used as a language model."""

from typing import Any

import peft
import transformers
from torch import nn
from transformers import PreTrainedModel

from launcher.artifacts import kinds
from launcher.artifacts.kinds import Kind


def auto_class(kind: Kind) -> Any:
    return getattr(transformers, kinds.CLASSES[kind])


def expendable(base: PreTrainedModel, kind: Kind) -> list[str]:
    """The modules that a checkpoint may lack: a classifier trains them, a bi-encoder skips them."""
    if kind == "CAUSAL_LM":
        return []
    body = base.base_model
    parts = [getattr(body, "pooler", None)]
    if body is not base:
        parts += [child for child in base.children() if child is not body]
    return [
        name for name, module in base.named_modules() if module in parts and [*module.parameters()]
    ]


def fit(adapter: peft.PeftConfig, base: PreTrainedModel, kind: Kind, has_init_from: bool) -> None:
    """Change the adapter's config in place."""
    adapter.task_type, names = kind, expendable(base, kind)
    if kind == "SEQ_CLS":
        adapter.modules_to_save = list(dict.fromkeys([*(adapter.modules_to_save or ()), *names]))
    elif names and not has_init_from and getattr(adapter, "exclude_modules", True) is None:
        inner = (name for name, _ in base.named_modules() if name.partition(".")[0] in names)
        adapter.exclude_modules = set(inner)


def freeze_offset(model: nn.Module, kind: Kind) -> None:
    """A bias on the score cancels within each group, so its gradient is rounding error alone.

    Adam would turn that into full steps, which differ with the engine and the number of ranks.
    """
    for module in model.modules() if kind == "SEQ_CLS" else ():
        if isinstance(module, nn.Linear) and module.out_features == 1 and module.bias is not None:
            module.bias.requires_grad_(False)


def train_offset(model: nn.Module) -> None:
    """Labels do give that bias a gradient."""
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.out_features == 1 and module.bias is not None:
            module.bias.requires_grad_(module.weight.requires_grad)
