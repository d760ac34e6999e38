"""`task` and `objective`: what is learnt, and how it is judged."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from trainer.spec.base import Auto, Role, Spec, Text

# YAML reads the class `1` as a number.
_ClassName = Annotated[Text, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
ClassWeights = Literal["balanced"] | dict[_ClassName, Annotated[float, Field(ge=1e-6, le=1e6)]]


class TaskSpec(Spec):
    """What the model learns to do. `task: regression` is short for `task.type`."""

    type: Annotated[
        Literal["auto", "classification", "multilabel", "regression", "language_model"], Role.FIXED
    ] = "auto"
    """`auto` goes by the label column, and prints its choice and the reason."""

    loss: Literal["auto", "cross_entropy", "mse", "mae", "huber"] = "auto"
    """`auto` is `cross_entropy` for classes and `mse` for numbers."""

    class_weights: ClassWeights | None = None
    """Weights in the loss: `balanced`, or by class, as in `{fraud: 10}`, with 1 for the rest."""

    metrics: Annotated[list[Text] | Auto, Role.NEUTRAL] = "auto"
    """What each evaluation reports besides the loss. `auto` adds some that show a rare class."""

    positive_class: Annotated[_ClassName | None, Role.NEUTRAL] = None
    """Of two classes, the one that `precision`, `recall`, `f1` and `average_precision` are about.

    By default the larger number, the one that is not a "no", or a clearly rarer one.
    """


class ObjectiveSpec(Spec):
    """What `best` and early stopping go by."""

    metric: Text = "valid/loss"
    """A validation metric, as named in `metrics.jsonl`."""

    direction: Literal["auto", "minimize", "maximize"] = "auto"
    """`auto` asks the metric."""
