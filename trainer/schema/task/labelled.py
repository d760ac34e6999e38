"""The tasks that predict classes or numbers for each example."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Role, Text
from trainer.schema.task.base import LabelRequest, SupervisedSpec


class AutoTaskSpec(SupervisedSpec):
    """Goes by the label, and prints its choice and the reason."""

    type: Annotated[Literal["auto"], Role.FIXED] = "auto"


class ClassificationSpec(SupervisedSpec):
    """One class out of several, for each example or for each place of its target."""

    type: Annotated[Literal["classification"], Role.FIXED] = "classification"
    label = LabelRequest("classification")


class MultilabelSpec(SupervisedSpec):
    """Any number of classes for each example."""

    type: Annotated[Literal["multilabel"], Role.FIXED] = "multilabel"
    label = LabelRequest("multilabel")


class RegressionSpec(SupervisedSpec):
    """A number, or an array of numbers, for each example."""

    type: Annotated[Literal["regression"], Role.FIXED] = "regression"
    label = LabelRequest("regression")


class HeadSpec(SupervisedSpec):
    """One of several labels. A key that is set here replaces the one of `task`."""

    kind: Annotated[Literal["auto", "classification", "multilabel", "regression"], Role.FIXED] = (
        "auto"
    )
    """`auto` goes by the column, as for a single label."""

    weight: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """Its weight in the loss, which is a mean over the labels."""

    @property
    def label_request(self) -> LabelRequest:
        return super().label_request._replace(kind=self.kind)


class MultiSpec(SupervisedSpec):
    """Several labels of any kinds, one model. A key applies to each label that it suits."""

    type: Annotated[Literal["multi"], Role.FIXED] = "multi"
    label = LabelRequest("multi")

    labels: dict[Text, HeadSpec] = Field(default_factory=dict)
    """Settings of single labels, by name: `task.labels.price.loss=quantile`."""

    @property
    def label_request(self) -> LabelRequest:
        heads = (
            (name, head.model_copy(update=self.stated() | head.stated()).label_request)
            for name, head in self.labels.items()
        )
        return super().label_request._replace(heads=tuple(heads))
