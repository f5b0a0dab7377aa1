"""A model of a few values, with layers that a step may leave unused."""

import torch
from torch import nn

from launcher.config.schema import TrainConfig

TRAIN = TrainConfig(weight_decay=0.1, max_grad_norm=0)
WIDTH = 7


class Routed(nn.Module):
    """A layer with experts as modules, which get no gradient unless they are chosen."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gain = nn.Parameter(torch.ones(1))  # Fewer values than ranks.

    def forward(self, hidden, expert):
        return self.gain * self.experts[expert](self.frozen(hidden))


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([Routed(), Routed()])

    def forward(self, expert):
        hidden = torch.ones(2, WIDTH)
        for layer in self.layers:
            hidden = layer(hidden, expert)
        return hidden.square().sum()
