"""`model=tagger`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Count, DataClues, Suitability
from trainer.schema.model.base import BaseModelSpec


class TaggerSpec(BaseModelSpec):
    """Token embeddings and convolutions that tag each word. It learns from your sentences alone."""

    type: Literal["tagger"] = "tagger"

    width: Annotated[Count, Field(le=2**16)] = 96
    """The numbers that stand for each token."""

    layers: Annotated[Count, Field(le=256)] = 3
    """Convolutions. The first joins a word's tokens, and each further one sees more neighbours."""

    dropout: float = Field(default=0.3, ge=0, lt=1)
    """The share of embeddings and features that is zeroed in training."""

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        return Suitability.BEST if data.type == "tagged" else Suitability.NONE
