"""The contract between a task and the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from trainer.errors import refuse
from trainer.runtime.calling import Forward, Inputs, Outputs, call, map_tensors
from trainer.signature import POSITIONS, DataInfo
from trainer.tasks.folds import plain_mean

Batch = Mapping[str, Tensor]
"""Some examples, as a tensor for each field with an example along the first axis."""
Losses = Tensor | tuple[Tensor, Tensor] | Mapping[str, Tensor]
Answers = Mapping[str, Tensor | Sequence[Any]]
"""Columns by name, each with an item for each example."""

_HIGHER_IS_BETTER = ("_score", "accuracy")
_LOWER_IS_BETTER = ("loss", "error", "deviance")


def batch_size(batch: Batch) -> int:
    """The number of examples in a batch, padding included."""
    return len(next(iter(batch.values())))


@dataclass(frozen=True)
class Wiring:
    """Which field of a batch each argument of a model's `forward` gets."""

    fields: Mapping[str, str]
    """By the argument's name."""
    positional: int = 0
    """How many of them lead the signature. A call with no others passes them by position."""
    needs_label: bool = False
    """Whether `forward` cannot be called without the label."""

    def arguments(self, batch: Batch) -> Inputs:
        given = {argument: batch[name] for argument, name in self.fields.items() if name in batch}
        if len(given) > self.positional:
            return given
        return next(iter(given.values())) if len(given) == 1 else tuple(given.values())


class Task:
    """What a model is trained to do: its loss, its metrics and its answers.

    A subclass needs only `losses`. The engine calls the model, masks padding, applies weights and
    divides by the count, so a task never takes a mean over a batch, and keeps no state.
    """

    data: DataInfo
    """The data's fields and label. It is set before `setup` is called."""

    compares_examples = False
    """Whether an example's loss depends on the outputs of others, as a contrastive one does.

    In training, `losses` then gets the whole batch, whatever the micro-batches and workers, and no
    padding. In evaluation it gets chunks of a fixed size, and `metrics` may replace the `loss`.
    """

    def setup(self) -> None:
        """Prepare anything that depends on `self.data`."""

    def feed(self, batch: Batch) -> Inputs:
        """Return the model's arguments: a tensor, a tuple, or a mapping by name.

        By default they are the inputs that `forward` names, and a lone input goes by position.
        """
        names = self.data.inputs
        wiring = self.wiring or Wiring({name: name for name in names}, int(len(names) == 1))
        return wiring.arguments(batch)

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        """Return the loss of each example, as a tensor with one number for each.

        A pair of such tensors is a sum and the count that it stands for, such as tokens. A mapping
        has `loss`, may have `count`, and its other entries are logged under their names.
        """
        raise NotImplementedError(f"{type(self).__name__} has no method losses(outputs, batch)")

    def score(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        """Return a row of numbers for each example, with all that `metrics` needs of it."""
        return None

    def metrics(self, rows: Tensor) -> Mapping[str, Any]:
        """Compute metrics by name, from the float64 rows of all the examples of a split."""
        return {}

    def higher_is_better(self, metric: str) -> bool | None:
        """Say which way a metric is better. None leaves it to `objective.direction`."""
        if metric.endswith(_HIGHER_IS_BETTER):
            return True
        return False if metric.endswith(_LOWER_IS_BETTER) else None

    def answer(self, model: Forward, batch: Batch) -> Answers:
        """Return the columns of `mode=predict`, for a batch that has no target.

        By default they are those of the model's outputs that have an item for each example.
        """
        outputs, size = call(model, self.feed(batch)), batch_size(batch)
        if isinstance(outputs, Tensor):
            outputs = {"prediction": outputs}
        elif not isinstance(outputs, Mapping):
            outputs = {f"output{at}": output for at, output in enumerate(outputs)}
        return {
            name: value
            for name, value in outputs.items()
            if isinstance(value, Tensor) and value.shape[:1] == (size,)
        }

    def mean_of_members(self, members: Outputs) -> Outputs:
        """Average the models of `data.fold=all`. Each output has them along a new first axis."""
        return map_tensors(plain_mean, members)

    # The rest is not public. First, what is found out about the task and its model before training.

    wiring: Wiring | None = None
    """None if the task has its own `feed`."""
    logged_terms: Sequence[str] = ()
    """What `losses` gives in training besides the loss."""
    metric_names: Sequence[str] = ()
    """The metrics of one number each that an evaluation gives, besides the loss."""
    unreached_parameters: Sequence[str] = ()
    """The names of the model's trained parameters that got no gradient in the trial pass."""
    averages = False
    """Whether its loss is one mean over a pass, which must then hold no padding."""

    # Then, what built-in tasks say of themselves.

    has_user_code = True
    """Whether its loss or a metric is the user's, and so is tried before training."""
    losses_are_independent = False
    """Whether an example's loss is known not to depend on the others in its batch."""
    loss_key = "task"
    """The config key that is at fault if the loss is."""
    model_sees_label = False
    """Whether `forward` may take the label, as a model that computes its own loss does."""
    answers_ignore_padding = False
    """Whether padded inputs may be cut short without changing the shape of an answer."""
    works_untrained = False
    """Whether a pretrained model needs no new head for it, so that its start is worth scoring."""
    score_dtype = torch.float32
    """Outputs are converted to it in evaluation."""
    positive_class: int | None = None
    """Of two classes, the one that `f1` and its like are about, if such a metric is in use."""
    trivial_predictor = ""
    """In words, the one answer that the baseline gives to all examples. Empty without one."""
    scoring_note = ""
    """What a reader must know of how its metrics are taken. It is shown beside them."""

    @property
    def generates(self) -> bool:
        """Whether `mode=predict` continues a prompt, and does not answer rows."""
        return bool(self.data.target and self.data.target.vocabulary)

    def next_logits(self, model: Forward, tokens: Tensor) -> Tensor:
        """Return the logits of the token that follows each text, if the task `generates`."""
        batch = dict.fromkeys(self.data.inputs, tokens)
        if POSITIONS in batch:
            batch[POSITIONS] = torch.ones_like(tokens).cumsum(dim=1, dtype=tokens.dtype) - 1
        outputs = call(model, self.feed(batch))
        if isinstance(outputs, Mapping):
            outputs = outputs.get("logits", outputs.get("prediction"))
        if not isinstance(outputs, Tensor) or outputs.ndim != 3:
            reason = "To continue a text, it must return logits of [texts, tokens, vocabulary]"
            raise refuse("model", f"{reason} when it gets no label, alone or as the entry logits.")
        return outputs[:, -1]

    @property
    def naive_predictors(self) -> Mapping[str, Forward]:
        """Baselines that read the inputs: each is called as the model is, and named in words."""
        return {}

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        """Score the trivial predictor on a split's targets and weights."""
        return {}

    def perfect_score(self, metric: str) -> float | None:
        """Return the value that a faultless model would get, if it is known."""
        return None

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        """Say where the model errs, for the report, from the rows of `score`."""
        return {}

    def illustrate(self, model: Forward, batch: Batch) -> dict[str, Any]:
        """Say more of one of the `worst` examples of `diagnose`, which is all of `batch`."""
        return {}

    def after_validation(self, metrics: Mapping[str, Any]) -> Self:
        """Return the task for other splits, with whatever a validation's `metrics` have chosen."""
        return self

    def meaning(self, metric: str) -> str:
        """Name what a metric depends on besides its name. Only values of one meaning compare."""
        return ""
