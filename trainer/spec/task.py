"""`task` and `objective`: what is learnt, and how it is judged."""

from typing import Annotated, Literal

from trainer.spec.base import Auto, Role, Spec, Text


class TaskSpec(Spec):
    """What the model learns to do. `task: regression` is short for `task.type`."""

    type: Annotated[
        Literal["auto", "classification", "regression", "language_model"], Role.FIXED
    ] = "auto"
    """`auto` goes by the label column, and prints its choice and the reason."""

    loss: Literal["auto", "cross_entropy", "mse", "mae", "huber"] = "auto"
    """`auto` is `cross_entropy` for classes and `mse` for numbers."""

    metrics: Annotated[list[Text] | Auto, Role.NEUTRAL] = "auto"
    """What each evaluation reports besides the loss."""


class ObjectiveSpec(Spec):
    """What `best` and early stopping go by."""

    metric: Text = "valid/loss"
    """A validation metric, as named in `metrics.jsonl`."""

    direction: Literal["auto", "minimize", "maximize"] = "auto"
    """`auto` asks the metric."""
