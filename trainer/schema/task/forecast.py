"""The task of `data=series`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from trainer.schema.base import Conflict, Role, RunFacts
from trainer.schema.task.base import LabelRequest, SupervisedSpec


class ForecastSpec(SupervisedSpec):
    """The next `data.horizon` values of each series, from its history."""

    type: Annotated[Literal["forecast"], Role.FIXED] = "forecast"
    label = LabelRequest("forecast")

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if getattr(run.data, "type", None) != "series":
            reason = "forecast needs data=series. Say how many steps ahead: data.horizon=24."
            yield Conflict("task.type", reason, ("data.type",))
