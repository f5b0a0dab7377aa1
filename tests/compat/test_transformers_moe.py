"""transformers' experts still do what launcher/compat/transformers_moe.py relies on."""

import pytest
import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.integrations import use_experts_implementation

from launcher.compat.transformers_moe import interface


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("unusual", [True, False])
def test_the_interface_describes_what_transformers_computes(gated, unusual):
    @use_experts_implementation(
        has_gate=gated, is_transposed=unusual, has_bias=unusual, has_post_expert_norm=unusual
    )
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 2, torch.tanh
            widths = {"gate_up_proj": 16, "down_proj": 8} if gated else {"up_proj": 8}
            for name, width in (widths | {"down_proj": 8}).items():
                weight = torch.randn(2, 8, width) if unusual else torch.randn(2, width, 8)
                setattr(self, name, weight)
                setattr(self, f"{name}_bias", torch.randn(2, width))

        def _apply_post_expert_norm(self, rows, experts):
            return rows.sin() + experts[:, None]

    experts = Experts(PreTrainedConfig(experts_implementation="grouped_mm"))
    found = interface(experts)

    def by_expert_1(rows, name):
        weight, bias = getattr(experts, name)[1], getattr(experts, f"{name}_bias")[1]
        return rows @ (weight if found.transposed else weight.T) + found.biased * bias

    tokens, choices = torch.randn(3, 8), torch.ones(3, 1, dtype=torch.long)
    rows = by_expert_1(found.activation(by_expert_1(tokens, found.up)), "down_proj")
    rows = found.norm(rows, choices[:, 0]) if found.norm else rows
    torch.testing.assert_close(experts(tokens, choices, torch.ones(3, 1)), rows)
    assert experts._is_expert_parallel is False and interface(nn.Linear(2, 2)) is None
