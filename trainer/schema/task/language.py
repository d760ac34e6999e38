"""The tasks of a causal language model."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Role
from trainer.schema.task.base import LabelRequest, SupervisedSpec


class LanguageModelSpec(SupervisedSpec):
    """The next token, at every place of a text."""

    type: Annotated[Literal["language_model"], Role.FIXED] = "language_model"
    label = LabelRequest("language_model")


class PreferenceSpec(SupervisedSpec):
    """The chosen answer of a pair over the rejected one, by direct preference optimization."""

    type: Annotated[Literal["preference"], Role.FIXED] = "preference"
    label = LabelRequest("preference")

    beta: Annotated[float, Field(gt=0, le=100)] = 0.1
    """The larger it is, the closer the model stays to the one that the run starts from."""
