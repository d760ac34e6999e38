"""`model=forecaster`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import DataClues, Natural, Suitability
from trainer.schema.model.base import BaseModelSpec


class ForecasterSpec(BaseModelSpec):
    """A mix of naive forecasts, a linear layer and a small network, shared by all series."""

    type: Literal["forecaster"] = "forecaster"

    width: Annotated[Natural, Field(le=2**14)] = 128
    """Of the network's hidden layer. 0 leaves the network out."""

    dropout: float = Field(default=0.3, ge=0, lt=1)
    """The share of the hidden layer's outputs that is zeroed in training."""

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        return Suitability.BEST if data.type == "series" else Suitability.NONE
