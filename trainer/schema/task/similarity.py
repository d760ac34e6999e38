"""`task=similarity`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Conflict, Role, RunFacts
from trainer.schema.task.base import LabelRequest, SupervisedSpec


class SimilaritySpec(SupervisedSpec):
    """A vector for each text, so that the cosine of two says how well they match."""

    type: Annotated[Literal["similarity"], Role.FIXED] = "similarity"
    label = LabelRequest("similarity")

    loss: Literal["auto", "contrastive", "cosent", "mse"] = "auto"  # type: ignore[assignment]
    """`auto` is `contrastive` for positive pairs and `cosent` for scored ones, or set `mse`."""

    scale: Annotated[float, Field(gt=0, le=100)] = 20.0
    """For `contrastive` and `cosent`: cosines are multiplied by it. It is 1 over a temperature."""

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if getattr(run.data, "type", None) != "text_pairs":
            yield Conflict("task.type", "similarity needs data=text_pairs.", ("data.type",))
