"""Tasks and models of a user's."""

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
