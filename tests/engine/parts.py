"""Tasks and models of a user's."""

import torch
from torch import nn
from torch.nn import functional

from trainer import Task


class FewTargets(Task):
    """Only the digits 0 and 1 count, so many a small batch has no target."""

    def __init__(self, shortcut: bool = False):
        self._shortcut = shortcut

    def losses(self, outputs, batch):
        counts = (batch["target"] < 2).float()
        if self._shortcut and not counts.any():
            return counts, counts
        return functional.cross_entropy(outputs, batch["target"], reduction="none") * counts, counts


class Autoencoder(nn.Module):
    """Returns its loss as one mean over the batch."""

    def __init__(self, in_features: int, out_features: int = 3):
        super().__init__()
        self.encode = nn.Linear(in_features, out_features)
        self.decode = nn.Linear(out_features, in_features)

    def forward(self, inputs):
        return functional.mse_loss(self.decode(self.encode(inputs)), inputs)


class Neighbours(Task):
    """Draws examples with one target together: every output is compared with every other."""

    compares_examples = True

    def losses(self, outputs, batch):
        targets = batch["target"].round()
        distances = (outputs[:, None] - outputs).square().sum(dim=2)
        alike = (targets[:, None] == targets).float()
        losses = ((-distances).log_softmax(dim=1) * alike).sum(dim=1) / -alike.sum(dim=1)
        return {"loss": losses, "spread": distances.mean(dim=1)}


class Jittery(nn.Module):
    """Has dropout, and with `jitter` noise from torch's generator too."""

    def __init__(self, in_features: int, jitter: float = 0.0):
        super().__init__()
        self.hidden, self.out, self.jitter = nn.Linear(in_features, 8), nn.Linear(8, 3), jitter

    def forward(self, inputs):
        hidden = functional.dropout(self.hidden(inputs).tanh(), 0.3, self.training)
        return self.out(hidden + self.jitter * torch.randn_like(hidden) if self.jitter else hidden)
