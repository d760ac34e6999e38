"""The next token, at every place of a text."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trainer.errors import Problems, did_you_mean
from trainer.rundir.files import finite_or_none
from trainer.spec.task import TaskSpec
from trainer.tasks.weights import ClassCounts

_HIGHER_IS_BETTER = {"loss": False, "perplexity": False, "accuracy": True}
_TEXTS_AT_ONCE = 1024


class LanguageModel:
    """Outputs are logits by place. A negative target is padding; all others weigh the same."""

    positive_class = None

    def __init__(self, vocabulary: int, metrics: Sequence[str], counts: ClassCounts) -> None:
        self.output_width = vocabulary
        self.trivial_predictor = (
            "each token by its frequency" if counts.by_class else "all tokens alike"
        )
        self._counts = counts
        self._names = list(dict.fromkeys(["loss", *metrics]))

    def losses(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        real = targets >= 0
        losses = functional.cross_entropy(
            outputs.float().flatten(0, 1), targets.clamp(min=0).long().flatten(), reduction="none"
        )
        return torch.where(real, losses.view(real.shape), 0).sum(dim=1), real.sum(dim=1).float()

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        hits = (outputs.argmax(dim=2) == targets).sum(dim=1)
        return torch.stack([part.double() for part in (*self.losses(outputs, targets), hits)], 1)

    def metrics(self, scores: Tensor) -> dict[str, Any]:
        total, tokens, hits = scores.sum(dim=0)
        if total.isnan():
            return dict.fromkeys(self._names)
        loss = total / tokens
        values = {"loss": loss, "perplexity": loss.exp(), "accuracy": hits / tokens}
        return {name: finite_or_none(values[name].item()) for name in self._names}

    def diagnose(self, scores: Tensor) -> dict[str, Any]:
        return {}

    def directions(self) -> dict[str, bool]:
        return {name: _HIGHER_IS_BETTER[name] for name in self._names}

    def meaning(self, metric: str) -> str:
        return ""

    def trivial_metrics(self, targets: NDArray[Any]) -> dict[str, Any]:
        seen = torch.zeros(self.output_width, dtype=torch.float64)
        for start in range(0, len(targets), _TEXTS_AT_ONCE):
            tokens = torch.tensor(targets[start : start + _TEXTS_AT_ONCE])
            seen += tokens[tokens >= 0].bincount(minlength=self.output_width)
        shares = self._counts.log_shares(self.output_width)
        return self.metrics(torch.stack([-seen @ shares, seen.sum(), seen[shares.argmax()]])[None])


def build_language_model(spec: TaskSpec, vocabulary: int, counts: ClassCounts) -> LanguageModel:
    problems = Problems()
    if spec.loss not in ("auto", "cross_entropy"):
        problems.add("task.loss", f"{spec.loss} does not suit a language model. Use cross_entropy.")
    if spec.class_weights is not None:
        problems.add("task.class_weights", "A language model has no classes to weigh.")
    metrics = ["perplexity"] if spec.metrics == "auto" else spec.metrics
    for name in metrics:
        if name not in _HIGHER_IS_BETTER:
            problems.add(
                "task.metrics",
                f'A language model has no metric "{name}".{did_you_mean(name, _HIGHER_IS_BETTER)}'
                f"\nIts metrics: {', '.join(_HIGHER_IS_BETTER)}",
            )
    problems.raise_if_any()
    return LanguageModel(vocabulary, metrics, counts)
