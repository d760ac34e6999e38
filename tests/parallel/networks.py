"""Third-party models."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width, mixes):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.mixes = mixes

    def forward(self, states):
        hidden = self.up(states)
        return states + self.down(hidden.softmax(-1) if self.mixes else hidden.tanh())


class Residual(nn.Module):
    """With a scalar, an unused layer, and a buffer that is not saved."""

    def __init__(self, in_features: int, num_classes: int, mixes: bool = False, skip: bool = False):
        super().__init__()
        self.first, self.last = nn.Linear(in_features, 6), nn.Linear(6, num_classes)
        self.blocks = nn.ModuleList(Block(6, mixes) for _ in range(3))
        self.unused = nn.Linear(3, 1)
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("offset", torch.linspace(0, 1, 6), persistent=False)
        self.skip = skip

    def forward(self, inputs):
        states = first = self.first(inputs) + self.offset
        for block in self.blocks:
            states = block(states)
        return self.last(states + first if self.skip else states) * self.gain
