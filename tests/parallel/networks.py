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


class Skipping(Residual):
    """Its last block serves only in training."""

    def forward(self, inputs):
        states = self.first(inputs)
        for block in self.blocks if self.training else self.blocks[:-1]:
            states = block(states)
        return self.last(states)


class Heads(nn.Module):
    """Its hidden values are four heads, and `between` says what is done with them."""

    def __init__(self, in_features: int, num_classes: int, between: str):
        super().__init__()
        self.up, self.down = nn.Linear(in_features, 12), nn.Linear(12, num_classes)
        self.gate = nn.Linear(in_features, 3)
        self.between = between

    def forward(self, inputs):
        heads, gate = self.up(inputs).view(len(inputs), -1, 3), self.gate(inputs).unsqueeze(1)
        steps = {
            "within": lambda: heads.softmax(-1).type_as(gate) * (gate > 0),
            "across": lambda: heads.softmax(1),
            "summed": lambda: torch.cumsum(heads, dim=-2),
            "gated": lambda: heads * gate,
        }
        return self.down(steps[self.between]().flatten(1))


class Encoder(nn.Module):
    """Torch's own layers, whose attention reads the weight of `out_proj` and never calls it."""

    def __init__(self, num_classes: int):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.encoder, self.last = nn.TransformerEncoder(layer, 2), nn.Linear(64, num_classes)

    def forward(self, inputs):
        return self.last(self.encoder(inputs.view(-1, 8, 8)).flatten(1))
