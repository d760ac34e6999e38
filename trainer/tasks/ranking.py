"""How well scores order examples."""

import torch
from torch import Tensor


def auc(scores: Tensor, positive: Tensor) -> Tensor:
    """The chance that a positive outscores a negative, with a tie counted as half."""
    positives, negatives = scores[positive], scores[~positive].sort().values
    below = torch.searchsorted(negatives, positives)
    not_above = torch.searchsorted(negatives, positives, right=True)
    return (below + not_above).sum().double() / (2 * len(positives) * len(negatives))
