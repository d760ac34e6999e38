"""What the tasks on scored and on positive pairs share."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trainer.errors import Problems, did_you_mean
from trainer.runtime.calling import Forward, Inputs, Outputs
from trainer.schema.task.similarity import SimilaritySpec
from trainer.signature import INPUTS, DataInfo
from trainer.tasks.base import Answers, Batch, Task
from trainer.tasks.losses import LOSS, OutputShapeError

_COMPARISONS_AT_ONCE = 2**22


class Similarity(Task):
    """Embeds each text by itself. Tokens are `[examples, T, texts]`."""

    has_user_code = False
    answers_ignore_padding = True
    works_untrained = True
    score_dtype = torch.float64
    trivial_predictor = "one vector for all"

    pairs: str
    """What the pairs are called in messages."""
    own_losses: Sequence[str]
    """The default comes first."""
    default_metrics: Sequence[str]
    known_metrics: Sequence[str]

    def __init__(self, spec: SimilaritySpec, data: DataInfo) -> None:
        self.spec, self.data = spec, data
        self.loss = self.own_losses[0] if spec.loss == "auto" else spec.loss
        self.compares_examples = self.loss != "mse"
        wanted = self.default_metrics if spec.metrics == "auto" else spec.metrics
        problems, names = Problems(), [name for name in wanted if isinstance(name, str)]
        if self.loss not in self.own_losses:
            problems.add("task.loss", f"Those of {self.pairs}: {', '.join(self.own_losses)}.")
        for name in wanted:
            if name != LOSS and not (isinstance(name, str) and self.knows(name)):
                hint = did_you_mean(name, self.known_metrics) if isinstance(name, str) else ""
                known = ", ".join(self.known_metrics)
                problems.add("task.metrics", f"Those of {self.pairs}: {known}.{hint}")
        for key in sorted(spec.stated().keys() - {"loss", "metrics"}):
            problems.add(f"task.{key}", "It has no use for similarity. Leave it out.")
        if self.loss == "mse" and spec.scale != SimilaritySpec().scale:
            problems.add("task.scale", "task.loss=mse has no use for it. Leave it out.")
        problems.raise_if_any()
        self.metric_names = [name for name in dict.fromkeys(names) if name != LOSS]

    def knows(self, metric: str) -> bool:
        return metric in self.known_metrics

    def feed(self, batch: Batch) -> Inputs:
        # An example's texts lie next to each other, as its noise is then that of all of them.
        return batch[INPUTS].transpose(1, 2).flatten(0, 1)

    def vectors(self, outputs: Outputs, batch: Batch) -> Tensor:
        """The model's outputs as `[examples, texts, width]`."""
        examples, _, texts = batch[INPUTS].shape
        shape = list(outputs.shape) if isinstance(outputs, Tensor) else []
        if len(shape) != 2 or shape[0] != examples * texts or shape[1] < 2:
            raise OutputShapeError(
                f"For {examples * texts} texts it must return a vector each, as [texts, width], "
                f"and not {shape or type(outputs).__name__}. Use huggingface or text_classifier."
            )
        vectors: Tensor = outputs.unflatten(0, (examples, texts))
        return vectors

    def weights(self, batch: Batch, like: Tensor) -> Tensor:
        """Each example's weight, in the type of `like`."""
        weights = batch.get(self.data.weight or "")
        return like.new_ones(len(like)) if weights is None else weights.to(like.dtype)

    def answer(self, model: Forward, batch: Batch) -> Answers:
        batch = {INPUTS: batch[INPUTS][..., :2]}
        vectors = self.vectors(model(self.feed(batch)), batch).float()
        if vectors.shape[1] == 1:
            return {"vector": vectors[:, 0]}
        first, second = vectors.unbind(dim=1)
        return {"similarity": cosines(vectors), "first_vector": first, "second_vector": second}

    def higher_is_better(self, metric: str) -> bool | None:
        return metric != LOSS

    def perfect_score(self, metric: str) -> float | None:
        return None if metric == LOSS else 1.0

    def meaning(self, metric: str) -> str:
        scale = f", scale {self.spec.scale:g}" if self.compares_examples else ""
        return f"{self.loss}{scale}" if metric == LOSS else ""


def cosines(vectors: Tensor) -> Tensor:
    """The cosine of each example's first two vectors. That of a zero vector is 0."""
    first, second = functional.normalize(vectors[:, :2], dim=2).unbind(dim=1)
    return (first * second).sum(dim=1)


def blocks(rows: int, columns: int) -> Iterator[slice]:
    """Cut the rows of a comparison of all with all, so that a whole split fits in memory."""
    size = max(1, _COMPARISONS_AT_ONCE // columns)
    return (slice(start, start + size) for start in range(0, rows, size))
