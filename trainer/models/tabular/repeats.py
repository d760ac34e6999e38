"""Remembers the labels of whole rows, for a table whose rows recur.

Folds keep the copies of a row together, so they reward no model for learning a row by heart. Yet
where copies are common, the best guess for a further one is what the others say.
"""

import numpy as np
import torch
from torch import Tensor, nn

from trainer.models.tabular.labelled import Array, Labelled, means_of
from trainer.models.tabular.trees import fill, frozen
from trainer.runtime.device import is_readable
from trainer.signature import Signature

_RESOLUTION = 2**16
_MODULUS = 2**31 - 1
_PRIORS = 2 ** np.arange(-2, 6.5, 0.5)
"""The examples that the model's own answer may count as."""
_LEAST_EVIDENCE = 5.0
"""In log likelihood, that copies tell more than the model does."""


class Repeats(nn.Module):
    """Moves the outputs for a row that training had towards the labels that it had there."""

    factors: Tensor

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self._task, self._steps = signature.task, signature.examples.bit_length()
        factors = np.random.default_rng(0).integers(_MODULUS, size=(signature.inputs.shape[0], 2))
        self.register_buffer("factors", torch.tensor(factors.tolist()), persistent=False)
        self.keys = frozen(2**self._steps, dtype=torch.int64)
        """The rows' hashes, ascending."""
        self.shares = frozen(2**self._steps, 1)
        """Of the answer, what comes from `means`."""
        self.means = frozen(2**self._steps, signature.outputs)

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        if (readable := is_readable(inputs)) and not self.keys[-1]:  # nothing was stored
            return outputs
        keys = self._hash(inputs)
        if readable:
            at = (torch.searchsorted(self.keys, keys, right=True) - 1).clamp(min=0)
        else:
            at = torch.zeros_like(keys)
            for step in reversed(range(self._steps)):  # ONNX has no binary search
                at = torch.where(self.keys[at + 2**step] <= keys, at + 2**step, at)
        shares, means = self.shares[at] * (self.keys[at] == keys)[:, None], self.means[at]
        if self._task == "regression":
            return outputs + shares * (means - outputs)

        def mixed(own: Tensor, seen: Tensor) -> Tensor:
            return (own + shares * (seen - own)).clamp(min=1e-30).log()

        if self._task == "classification":
            moved = mixed(outputs.softmax(dim=-1), means)
        else:
            moved = mixed(outputs.sigmoid(), means) - mixed((-outputs).sigmoid(), 1 - means)
        return torch.where(shares > 0, moved, outputs)

    def fit(self, examples: Labelled, scored: Array) -> None:
        """Store the labels, if the others among a row's copies improve on its `scored` outputs."""
        pieces = torch.from_numpy(examples.inputs).split(max(1, 2**20 // len(self.factors)))
        hashes = np.concatenate([self._hash(piece).numpy() for piece in pieces])
        keys, groups = np.unique(hashes, return_inverse=True)
        weights, targets = examples.weights, examples.targets
        counts = np.bincount(groups, weights)
        sums = np.array([np.bincount(groups, each * weights) for each in targets])
        others, of_others = counts[groups] - weights, sums[:, groups] - targets * weights
        means = means_of(self._task, scored)
        guesses = ((of_others + prior * means) / (others + prior) for prior in _PRIORS)
        likelihoods = [self._likelihood(examples, guess) for guess in guesses]
        if max(likelihoods) < self._likelihood(examples, means) + _LEAST_EVIDENCE:
            return
        fill(self.keys, np.pad(keys, (0, len(self.keys) - len(keys)), constant_values=2**62))
        shares = counts / (counts + _PRIORS[np.argmax(likelihoods)])
        fill(self.shares[: len(keys), 0], shares)
        fill(self.means[: len(keys)], (sums / (counts + 1e-12)).T)

    def _hash(self, inputs: Tensor) -> Tensor:
        """Hash each row in integers, which every runtime computes alike."""
        whole = inputs.floor()
        fraction = ((inputs - whole) * _RESOLUTION).long()
        codes = (whole.clamp(-(2**24), 2**24).long() * _RESOLUTION + fraction) % _MODULUS
        halves = (codes[..., None] * self.factors % _MODULUS).sum(dim=1) % _MODULUS
        return halves[:, 0] * _MODULUS + halves[:, 1]

    def _likelihood(self, examples: Labelled, means: Array) -> float:
        targets, weights = examples.targets, examples.weights
        if self._task == "regression":
            squares = (np.square(means - targets) * weights).sum()
            return float(-targets.size / 2 * np.log(squares + 1e-12))
        each = targets * np.log(means.clip(1e-12))
        if self._task == "multilabel":
            each += (1 - targets) * np.log((1 - means).clip(1e-12))
        return float((each * weights).sum())
