"""`task=segmentation`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from trainer.schema.base import Conflict, Role, RunFacts
from trainer.schema.task.base import ClassName, LabelRequest, SupervisedSpec


class SegmentationSpec(SupervisedSpec):
    """A class for each pixel of a picture, learnt from masks."""

    type: Annotated[Literal["segmentation"], Role.FIXED] = "segmentation"
    label = LabelRequest("segmentation")

    background: Annotated[Literal["auto", False] | ClassName, Role.NEUTRAL] = "auto"
    """The class that the metrics' means leave out. With `false`, every class counts.

    `auto` is the class named `background`, or else that of the value 0.
    """

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if getattr(run.data, "type", None) != "images":
            reason = (
                "It is for data=images, with masks as files. For a class at each place of an "
                "array, use task=classification."
            )
            yield Conflict("task.type", reason, ("data.type",))
