"""`task=segmentation`: a class for each pixel of a picture."""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainer.errors import Problems, refuse
from trainer.extras import require
from trainer.runtime.calling import Forward, Outputs, call
from trainer.schema.task.base import SupervisedSpec
from trainer.signature import INPUTS, OWN_MASK, SIZE, UNLABELLED, DataInfo
from trainer.tasks.base import Answers, Batch, Losses, Task
from trainer.tasks.metrics.masks import DISTANCES, NAMES, Classes, MaskScores, mask_columns
from trainer.tasks.scoring import as_json
from trainer.tasks.segmentation.drawing import class_colours, mask_url, overlays
from trainer.tasks.supervised import SupervisedTask
from trainer.tasks.supervised.classes import as_tensor, example_weights, no_such_class
from trainer.tasks.supervised.cross_entropy import cross_entropy
from trainer.wording import quoted

_TORCH_IGNORED = -100
_WORST_SHOWN = 4


class Segmentation(SupervisedTask):
    """Takes logits of `[classes, height, width]`. Each picture's loss is a mean over its pixels.

    The loss is taken at the model's size. Metrics and answers are at each picture's own.
    """

    name = "segmentation"
    own_losses = ("dice_cross_entropy", "dice", "cross_entropy", "focal")
    lower_is_better = DISTANCES
    trivial_predictor = "the commonest class, at every pixel"

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        super().__init__(spec, data)
        assert self.target.masks is not None
        self._style, classes = self.target.masks, self.target.classes
        self.score_dtype = torch.float32  # an output for each pixel and class is large
        if spec.class_weights:
            self.class_weights = example_weights(spec.class_weights, classes, self.counts)
        self._background = self._find_background(getattr(spec, "background", "auto"))
        self._counted = [at for at in range(len(classes)) if at != self._background]
        distances = [name for name in self.own_metrics if name.startswith(DISTANCES)]
        if distances:
            require("task.metrics", "distances", "scipy")
        of_each = any(name.endswith("_per_class") for name in distances)
        self._measured = range(len(classes)) if of_each else self._counted * bool(distances)
        but = "" if self._background is None else f" but {quoted(classes[self._background])}"
        self.scoring_note = (
            "Masks are scored at each picture's own size, and distances are in its pixels. A mean "
            f"is over all classes{but} (task.background)."
        )

    def _find_background(self, wanted: str | bool) -> int | None:
        classes = self.target.classes
        if wanted == "auto" or not isinstance(wanted, str):
            return self._style.background if wanted else None
        if wanted not in classes:
            raise refuse("task.background", no_such_class(wanted, classes))
        return classes.index(wanted)

    def known_metrics(self) -> tuple[str, ...]:
        return NAMES

    def default_metrics(self) -> list[str]:
        return ["dice", "iou"]

    def _check_metrics(self, problems: Problems) -> None:
        super()._check_metrics(problems)
        for at in self._user_specs:
            reason = "Segmentation keeps no split's pixels for a function of your own."
            problems.add(f"task.metrics.{at}", f"{reason} Score the masks of mode=predict.")

    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        """Take logits at the size of the inputs, and enlarge those of a model that gives fewer."""
        classes, shape = self.target.width, self.target.shape
        if outputs.ndim != 4 or outputs.shape[1] != classes:
            wanted = f"logits of {[classes, *shape]}"
            raise self.wrong_shape(outputs, wanted, "model=unet gives them.")
        return outputs if outputs.shape[2:] == shape else _resized(outputs, shape)

    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        logits, true = outputs.flatten(2).movedim(1, 2), targets.flatten(1).long()
        labelled = true != UNLABELLED
        pixels = labelled.sum(dim=1)
        weights = None if self.class_weights is None else as_tensor(self.class_weights, logits)
        loss = logits.new_zeros(len(logits))
        if self.loss != "dice":
            each = cross_entropy(
                logits.flatten(0, 1), (true * labelled).flatten(), self.spec, weights
            )
            each = torch.where(labelled, each.view(true.shape), 0)
            loss = loss + each.sum(dim=1) / pixels.clamp(min=1)
        if self.loss in ("dice", "dice_cross_entropy"):
            loss = loss + _dice_loss(outputs.flatten(2), true, weights)
        return loss, pixels > 0

    def loss_targets(self, targets: Tensor) -> Tensor:
        return torch.where(targets == UNLABELLED, _TORCH_IGNORED, targets.long())

    def mean_outputs(self, members: Tensor) -> Tensor:
        return members.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(members))

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits = self.shaped(self._main(outputs), None)
        pairs = zip(logits, self._true_masks(batch), strict=True)
        columns = torch.stack([self.columns(own, torch.tensor(true)) for own, true in pairs])
        columns = columns.flatten(1).to(logits.device)
        weights = batch.get(self.data.weight or "", columns.new_ones(len(columns)))
        return torch.cat([weights.double()[:, None], columns], dim=1)

    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compare one picture's logits with its mask of any size."""
        predicted, classes = _classes(outputs, targets.shape), self.target.width
        found = torch.from_numpy(mask_columns(predicted, targets.numpy(), classes, self._measured))
        return found if outputs.isfinite().all() else found * torch.nan

    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        scores = self._scores(columns, weights)
        return {name: scores.measure(name) for name in self.own_metrics}

    def answer(self, model: Forward, batch: Batch) -> Answers:
        logits = self.shaped(self._main(call(model, self.feed(batch))), None)
        return self.decode(logits, batch.get(SIZE))

    def decode(self, outputs: Tensor, sizes: Tensor | None = None) -> Answers:
        """Give each mask as the data URL of a PNG, and each class's share of its pixels."""
        names, masks = self.target.classes, list[str]()
        shares = torch.zeros(len(outputs), len(names), dtype=torch.float64)
        for at, logits in enumerate(outputs):
            classes = _classes(logits, logits.shape[1:] if sizes is None else sizes[at].tolist())
            masks.append(mask_url(classes, self._style))
            found = np.bincount(classes.ravel(), minlength=len(names)) / classes.size
            shares[at] = torch.from_numpy(found) if logits.isfinite().all() else torch.nan
        by_class = zip(names, shares.unbind(dim=1), strict=True)
        return {"prediction": masks, **{f"share_{name}": share for name, share in by_class}}

    def trivial_outputs(self, for_loss: bool) -> Tensor:
        logits = self.counts.log_shares(self.target.width, self.class_weights if for_loss else None)
        return logits[:, None, None].expand(-1, *self.target.shape)

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        if rows.isnan().any():
            return {}
        scores = self._scores(rows[:, 1:], rows[:, 0])
        dice = scores.by_picture("dice")
        # A picture with no class in either mask has no Dice, and nothing to show.
        order = dice.argsort(stable=True)[: int(dice.isfinite().sum())].tolist()
        ranks = {
            *range(min(_WORST_SHOWN, len(order))),
            *[len(order) // 2, len(order) - 1][: len(order)],
        }
        measured = ["dice", "iou", *(name for name in DISTANCES if name in self.own_metrics)]
        return {
            "masks": {
                "colours": class_colours(self.target.width, self._counted),
                "shares": as_json(scores.totals[:, 1] / scores.totals[:, 1].sum()),
                "scores": {name: as_json(self._by_class(scores, name)) for name in measured},
                "ranked": len(order),
            },
            "worst": [
                {"row": order[rank], "rank": rank + 1, "dice": float(dice[order[rank]])}
                for rank in sorted(ranks)
            ],
        }

    def _by_class(self, scores: MaskScores, name: str) -> list[float | None]:
        found = enumerate(scores.by_class(name).tolist())
        return [v if name not in DISTANCES or at in self._measured else None for at, v in found]

    def illustrate(self, model: Forward, batch: Batch) -> dict[str, Any]:
        (logits,) = self.shaped(self._main(call(model, self.feed(batch))), None)
        (true,), colours = self._true_masks(batch), class_colours(len(logits), self._counted)
        pixels = batch[INPUTS][0].numpy(force=True)
        return {"views": overlays(pixels, true, _classes(logits, true.shape), colours)}

    def meaning(self, metric: str) -> str:
        if metric in self.own_metrics and metric != "accuracy":
            return f"without class {self._background}"
        return super().meaning(metric)

    def _scores(self, columns: Tensor, weights: Tensor | None) -> MaskScores:
        return MaskScores(columns.unflatten(1, (self.target.width, -1)), weights, self._counted)

    def _true_masks(self, batch: Batch) -> Iterator[Classes]:
        """Each picture's classes, one at a time. A training example has only its target's."""
        if OWN_MASK not in batch:
            yield from batch[self.target.field].byte().numpy(force=True)
            return
        for packed, size in zip(
            batch[OWN_MASK].numpy(force=True), batch[SIZE].tolist(), strict=True
        ):
            content = zlib.decompressobj().decompress(packed.tobytes())
            yield np.frombuffer(content, np.uint8).reshape(size)


def _dice_loss(logits: Tensor, true: Tensor, class_weights: Tensor | None) -> Tensor:
    """One minus the soft Dice of `[examples, classes, pixels]`, over the classes in each mask.

    A class that a mask lacks has no Dice to gain. Predicting it costs the others theirs.
    """
    is_true = true[:, None] == torch.arange(logits.shape[1], device=true.device)[:, None]
    probabilities = logits.softmax(dim=1) * (true != UNLABELLED)[:, None]
    areas = is_true.sum(dim=2)
    dice = (
        2 * (probabilities * is_true).sum(dim=2) / (probabilities.sum(dim=2) + areas).clamp(min=1)
    )
    weights = (areas > 0).to(dice.dtype)
    weights = weights if class_weights is None else weights * class_weights
    return ((1 - dice) * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1e-12)


def _resized(logits: Tensor, size: Any) -> Tensor:
    return functional.interpolate(logits, tuple(size), mode="bilinear")


def _classes(logits: Tensor, size: Any) -> Classes:
    """Resize one picture's logits and choose a class for each pixel, of those that win anywhere.

    It takes a class at a time, as all of them at a photo's size might not fit in memory.
    """
    chosen = logits.argmax(dim=0).byte()
    if chosen.shape != tuple(size):
        candidates, chosen = chosen.unique().tolist(), chosen.new_zeros(tuple(size))
        best = logits.new_full(tuple(size), -torch.inf)
        for at in candidates:
            own = _resized(logits[None, at, None].contiguous(), size)[0, 0]
            chosen.masked_fill_(own > best, at)
            best = torch.maximum(best, own)
    return chosen.numpy(force=True)


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    return Segmentation(spec, data)
