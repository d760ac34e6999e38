"""`model=text_classifier`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Count, DataClues, Natural, Suitability
from trainer.schema.model.base import BaseModelSpec


class TextClassifierSpec(BaseModelSpec):
    """Token embeddings and convolutions, pooled over the text. It learns from your texts alone."""

    type: Literal["text_classifier"] = "text_classifier"

    width: Annotated[Count, Field(le=2**16)] = 128
    """The numbers that stand for each token."""

    layers: Annotated[Natural, Field(le=256)] = 1
    """Convolutions, each of which sees one token further to either side. 0 is a bag of words."""

    dropout: float = Field(default=0.3, ge=0, lt=1)
    """The share of embeddings and pooled features that is zeroed in training."""

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        if data.type == "text_pairs":
            return Suitability.BEST
        if data.type != "text":
            return Suitability.NONE
        return Suitability.BEST if data.labelled else Suitability.POSSIBLE
