"""`model=gpt`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.schema.base import Count, DataClues, Suitability
from trainer.schema.model.base import BaseModelSpec


class GptSpec(BaseModelSpec):
    """A language model in the style of GPT-2. Its vocabulary and context come from the data."""

    type: Literal["gpt"] = "gpt"

    layers: Annotated[Count, Field(le=256)] = 4
    """Blocks of attention and a dense network."""

    heads: Annotated[Count, Field(le=1024)] = 4
    """Attention heads in each block. They divide `width` among them."""

    width: Annotated[Count, Field(le=2**16)] = 128
    """The numbers that stand for each token."""

    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of embeddings, attention weights and block outputs that is zeroed in training."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}.")
        return self

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        if data.type != "text":
            return Suitability.NONE
        return Suitability.POSSIBLE if data.labelled else Suitability.BEST
