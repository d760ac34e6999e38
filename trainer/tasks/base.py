"""The contract between a task and the engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.runtime.calling import Forward, Inputs, Outputs, call
from trainer.signature import DataInfo

Batch = Mapping[str, Tensor]
"""Some examples, as a tensor for each field with an example along the first axis."""
Losses = Tensor | tuple[Tensor, Tensor] | Mapping[str, Tensor]
Answers = Mapping[str, Tensor | Sequence[Any]]

_HIGHER_IS_BETTER = ("_score", "accuracy")
_LOWER_IS_BETTER = ("loss", "error", "deviance")


class Task:
    """What a model is trained to do: its loss, its metrics and its answers.

    A subclass needs only `losses`. The engine calls the model, masks padding, applies weights and
    divides by the count, so a task never takes a mean over a batch and keeps no state.
    """

    data: DataInfo
    """The data's fields and label. It is set before `setup` is called."""

    # What the engine has found out about the task and its model, before training.
    fed: tuple[str, ...] | Mapping[str, str] | None = None
    """The fields that `forward` takes: by position, or by the name of each argument."""
    logged_terms: Sequence[str] = ()
    """What `losses` gives in training besides the loss."""
    metric_names: Sequence[str] = ()
    """What an evaluation gives besides the loss."""

    # What only some built-in tasks change.
    score_dtype = torch.float32
    """Outputs are converted to it in evaluation."""
    averages = False
    """Whether its loss is one mean over a pass, which must then hold no padding."""

    def setup(self) -> None:
        """Prepare anything that depends on `self.data`."""

    def feed(self, batch: Batch) -> Inputs:
        """The model's arguments: a tensor, a tuple, or a mapping by name.

        By default, the fields that `forward` names. A lone input is passed by position.
        """
        fed = self.fed
        if fed is None:  # no `forward` was seen, as for an exported graph
            names = tuple(self.data.inputs)
            fed = names if len(names) == 1 else {name: name for name in names}
        if isinstance(fed, Mapping):
            return {argument: batch[name] for argument, name in fed.items() if name in batch}
        present = tuple(batch[name] for name in fed if name in batch)
        return present[0] if len(present) == 1 else present

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        """The loss of each example, as a tensor with one number for each.

        A pair of such tensors is a sum and the count that it stands for, such as tokens. A mapping
        has `loss`, may have `count`, and its other entries are logged under their names.
        """
        raise NotImplementedError(f"{type(self).__name__} has no method losses(outputs, batch)")

    def score(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        """A row of numbers for each example, with all that `metrics` needs of it."""
        return None

    def metrics(self, rows: Tensor) -> Mapping[str, Any]:
        """Metrics by name, from the float64 rows of all the examples of a split."""
        return {}

    def higher_is_better(self, metric: str) -> bool | None:
        """Which way a metric is better. None leaves it to `objective.direction`."""
        if metric.endswith(_HIGHER_IS_BETTER):
            return True
        return False if metric.endswith(_LOWER_IS_BETTER) else None

    def answer(self, model: Forward, batch: Batch) -> Answers:
        """The columns of `mode=predict`: a tensor or list each, with an item for each example.

        By default, the model's outputs as they are. The batch has no target.
        """
        outputs, size = call(model, self.feed(batch)), len(next(iter(batch.values())))
        if isinstance(outputs, Tensor):
            outputs = {"prediction": outputs}
        elif not isinstance(outputs, Mapping):
            outputs = {f"output{at}": output for at, output in enumerate(outputs)}
        return {
            name: value
            for name, value in outputs.items()
            if isinstance(value, Tensor) and value.shape[:1] == (size,)
        }

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        """Where the model errs, for the report, from the rows of `score`."""
        return {}

    def meaning(self, metric: str) -> str:
        """What a metric depends on besides its name. Only values of one meaning are compared."""
        return ""
