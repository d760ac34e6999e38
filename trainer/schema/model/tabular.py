"""`model=tabular`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Count, DataClues, Natural, Suitability
from trainer.schema.model.base import BaseModelSpec


class TabularSpec(BaseModelSpec):
    """Small networks on embedded columns, blended with boosted trees. `auto` goes by the table."""

    type: Literal["tabular"] = "tabular"

    members: Annotated[Count, Field(le=256)] | Auto = "auto"
    """The networks of each fold. Each adds as much work as the first."""

    width: Annotated[Count, Field(le=2**14)] | Auto = "auto"
    """Of each hidden layer."""

    depth: Annotated[Count, Field(le=32)] | Auto = "auto"
    """The number of hidden layers."""

    frequencies: Annotated[Natural, Field(le=24)] | Auto = "auto"
    """The waves that embed each number. More resolve finer detail; 0 feeds the number alone."""

    dropout: Annotated[float, Field(ge=0, lt=1)] | Auto = "auto"
    """The share of each hidden layer's outputs that is zeroed in training."""

    trees: Annotated[Natural, Field(le=5000)] | Auto = "auto"
    """The most boosted trees of each fold. They need `data.fold=all`; 0 leaves them out."""

    word_dropout: float = Field(default=0.4, ge=0, lt=1)
    """The share of a free text's terms that is left out in training."""

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        return Suitability.BEST if data.type == "table" else Suitability.NONE
