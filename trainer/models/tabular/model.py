"""The model for tables: a few small networks for each fold, blended with boosted trees."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.models.fitted import FITTED, FoldedExamples
from trainer.models.tabular.columns import ID_WIDTH, Columns, periodic_gains
from trainer.models.tabular.ensemble import Ensemble, mean_of
from trainer.models.tabular.inputs import table_of
from trainer.models.tabular.labelled import Labelled
from trainer.models.tabular.pictures import PICTURE_WIDTH, Pictures, picture_columns
from trainer.models.tabular.repeats import Repeats
from trainer.models.tabular.stacking import stacking_weights
from trainer.models.tabular.trees import Trees, fill
from trainer.runtime.calling import Forward
from trainer.signature import MEMBERS, Signature

_LEAST_GAIN, _RELEVANCE_POWER = 0.03, 0.25
_MIXTURES = "columns.numbers.mixtures"
_BLEND_WEIGHTS = f"{FITTED}weights"
"""Every blend stores this tensor, and no other model does."""


class Tabular(nn.Module):
    """In training it gives each network's outputs, for a loss of its own. Otherwise it joins them.

    A bag's outputs have an axis of folds after that of the examples, unless one is asked for.
    """

    def __init__(
        self, signature: Signature, blueprint: dict[str, Any], word_dropout: float
    ) -> None:
        super().__init__()
        self._signature, folds = signature, signature.folds or 1
        self.columns = Columns(table_of(signature), folds, blueprint, word_dropout)
        pictures = picture_columns(table_of(signature))
        self.pictures = nn.ModuleList(Pictures(folds, *column) for column in pictures)
        seen = PICTURE_WIDTH * len(pictures)
        self.ensemble = Ensemble(
            (folds, blueprint["members"]),
            [self.columns.width + seen, *[blueprint["width"]] * blueprint["depth"]],
            signature.outputs,
            active=self.columns.active + seen,
            dropout=blueprint["dropout"],
        )
        self.fitted = Blend(signature, blueprint) if blueprint["blend"] else None

    def forward(
        self,
        inputs: Tensor,
        fold: Tensor | None = None,
        fold_member: int | None = None,
        apart: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        """Run all folds, or `fold_member` alone.

        With `apart`, it gives what a blend adds up: `[folds, models, examples, outputs]`.
        """
        is_bag = self._signature.folds and fold_member is None
        folds = slice(None) if fold_member is None else slice(fold_member, fold_member + 1)
        outputs: Tensor = self.ensemble(self._embedded(inputs, folds), folds)
        if self.training:
            outputs = outputs.permute(2, 0, 1, 3)
            return {MEMBERS: outputs if is_bag else outputs[:, 0]}
        if self.fitted is None:
            outputs = self._mean(outputs)
        else:
            outputs = self.fitted.with_trees(inputs, outputs, fold_member)
            if apart:
                return outputs
            outputs = self.fitted(inputs, outputs, fold_member)
        return outputs.transpose(0, 1) if is_bag else outputs[0]

    def _embedded(self, inputs: Tensor, folds: slice) -> Tensor:
        columns: Tensor = self.columns(inputs, folds)
        members = (-1, columns.shape[1], -1, -1)
        seen = [network(inputs, folds)[:, None].expand(members) for network in self.pictures]
        return torch.cat([columns, *seen], dim=3) if seen else columns

    def _mean(self, outputs: Tensor) -> Tensor:
        signature = self._signature
        heads = signature.heads or ((signature.task, signature.outputs),)
        parts = outputs.split([width for _, width in heads], dim=3)
        means = [mean_of(kind, part) for (kind, _), part in zip(heads, parts, strict=True)]
        return torch.cat(means, dim=2)

    def fit_to(self, examples: FoldedExamples, seed: int) -> None:
        """Grow the trees, and have the networks look most at the inputs that those gained by."""
        if self.fitted is None or self.fitted.trees is None:
            return
        labelled = self._labelled(examples)
        scored, gains = self.fitted.trees.fit(labelled, np.random.default_rng(seed))
        # That one patient's equal rows agree says little about another patient with such a row.
        if self.fitted.repeats is not None and not examples.grouped:
            self.fitted.repeats.fit(labelled, scored)
        if self.columns.relevance is not None:
            gains /= gains.mean(axis=1, keepdims=True) + 1e-9
            scales = (gains + _LEAST_GAIN) ** _RELEVANCE_POWER
            scales /= np.sqrt(np.square(scales).mean(axis=1, keepdims=True))
            fill(self.columns.relevance, scales)

    def calibration(
        self, forward: Forward, examples: FoldedExamples, device: torch.device
    ) -> dict[str, Tensor]:
        """Weigh the networks and trees by what they give out of fold, when run by `forward`."""
        if self.fitted is None:
            return {}
        folds, models = self.fitted.weights.shape
        outputs = np.zeros((models, self._signature.outputs, len(examples.folds)), np.float32)
        for fold, rows in examples.chunks():
            inputs = torch.from_numpy(examples.inputs[rows]).to(device)
            found = forward(inputs, fold_member=fold, apart=True)
            assert isinstance(found, Tensor)
            outputs[:, :, rows] = found[0].transpose(1, 2).cpu().numpy()
        weights = stacking_weights(outputs, self._labelled(examples), folds)
        return {_BLEND_WEIGHTS: torch.tensor(weights, dtype=torch.float32, device=device)}

    def taken_over(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A warm start's tensors for this number of folds. Fold k takes the source's fold k."""
        own, folds = self.state_dict(), torch.arange(self._signature.folds or 1)

        def for_folds(name: str, tensor: Tensor) -> Tensor:
            if name not in own or tensor.ndim != own[name].ndim:
                return tensor
            if not name.startswith("columns.ids."):
                return tensor[folds % len(tensor)]
            if tensor.shape == own[name].shape or tensor.shape[1] % ID_WIDTH:
                return tensor
            vectors = torch.unflatten(tensor, 1, (-1, ID_WIDTH))
            return vectors[:, folds % vectors.shape[1]].flatten(1)

        taken = {n: for_folds(n, t) for n, t in tensors.items() if not n.startswith(FITTED)}
        mixtures = taken.get(_MIXTURES)
        if mixtures is not None and mixtures.ndim == 5:
            # The waves have other gains in a blend, which must not change what a network computes.
            then, now = (
                torch.tensor(periodic_gains(mixtures.shape[1], in_blend))
                for in_blend in (_BLEND_WEIGHTS in tensors, self.fitted is not None)
            )
            taken[_MIXTURES] = mixtures * (then / now)[:, None, None, None]
        return taken

    def _labelled(self, examples: FoldedExamples) -> Labelled:
        task, targets = self._signature.task, examples.targets
        if task == "classification":
            targets = targets[:, None] == np.arange(self._signature.outputs)
        targets = np.ascontiguousarray(targets.reshape(len(targets), -1).T, np.float32)
        weights = examples.weights / (examples.weights.mean() or 1)
        return Labelled(task, examples.inputs, targets, weights, examples.folds.astype(np.int64))


class Blend(nn.Module):
    """Adds up each fold's networks and trees, with weights that every evaluation fits anew."""

    weights: Tensor

    def __init__(self, signature: Signature, blueprint: dict[str, Any]) -> None:
        super().__init__()
        trees = blueprint["trees"]
        models = blueprint["members"] + bool(trees)
        self.register_buffer("weights", torch.full((signature.folds, models), 1 / models))
        self.trees = Trees(signature, trees) if trees else None
        self.repeats = Repeats(signature) if trees and blueprint["repeats"] else None

    def with_trees(self, inputs: Tensor, networks: Tensor, fold: int | None) -> Tensor:
        if self.trees is None:
            return networks
        trees = (
            self.trees.of_all_folds(inputs)
            if fold is None
            else self.trees(inputs, fold, False)[None]
        )
        return torch.cat([networks, trees[:, None]], dim=1)

    def forward(self, inputs: Tensor, outputs: Tensor, fold: int | None) -> Tensor:
        weights = self.weights if fold is None else self.weights[fold : fold + 1]
        outputs = (outputs * weights[..., None, None]).sum(dim=1)
        if fold is None and self.repeats is not None:
            outputs = self.repeats(inputs, outputs)
        return outputs
