"""The catalog's mixtures, and their experts as plain PEFT names them."""

import peft
import torch
from torch import nn

from tests.families.catalog import FAMILIES

MIXTURES = [name for name, family in FAMILIES.items() if family.experts]
KINDS = ["Qwen3-MoE", "gpt-oss", "Llama 4", "Nemotron 3", "DeepSeek-V4"]
"""Plain, transposed with biases, in equal shares, without a gate, and with clamps."""


def expert_parameters(model):
    return sorted(
        {
            ".".join(name.split(".")[-2:])
            for name, parameter in model.named_parameters()
            if parameter.ndim == 3 and ".experts." in name
        }
    )


def base(name, **settings):
    torch.manual_seed(0)
    family = FAMILIES[name]
    model = family.auto_class.from_config(family.config(**settings), attn_implementation="eager")
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point() and not tensor.any():
            tensor.normal_(0, 0.1)
    return model


def adapt(model, targets=None, **options):
    options = {"r": 3, "lora_alpha": 5, "target_modules": [], "init_lora_weights": False} | options
    targets = expert_parameters(model) if targets is None else targets
    return peft.get_peft_model(model, peft.LoraConfig(target_parameters=targets, **options))


class Unknown(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, width, width) / width**0.5)

    def forward(self, tokens, power):
        return torch.einsum("ti,eio->teo", tokens, self.weight).tanh().sum(1) ** power
