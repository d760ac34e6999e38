"""`model=cnn`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Count, DataClues, Suitability
from trainer.schema.model.base import BaseModelSpec

Channels = Annotated[Count, Field(le=2**14)]
Stages = Annotated[list[Channels], Field(min_length=1, max_length=16)]


class CnnSpec(BaseModelSpec):
    """Stages of 3×3 convolutions with GroupNorm, each halving the picture, then a dense layer."""

    type: Literal["cnn"] = "cnn"

    channels: Stages | Auto = "auto"
    """Of each stage. `auto` is 32, 32, 64, 128, 256, ... until 4×4 pixels or fewer are left."""

    convolutions: Annotated[Count, Field(le=16)] = 2
    """In each stage but the first, which works on the whole picture and has one."""

    width: Annotated[Count, Field(le=2**20)] = 128
    """Of the dense layer."""

    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The share of the dense layer's outputs that is zeroed in training."""

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        is_plain_images = data.type == "images" and not data.masks
        return Suitability.BEST if is_plain_images else Suitability.POSSIBLE
