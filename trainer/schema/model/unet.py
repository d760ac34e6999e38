"""`model=unet`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Count, DataClues, Suitability
from trainer.schema.model.base import BaseModelSpec
from trainer.schema.model.cnn import Stages


class UnetSpec(BaseModelSpec):
    """A U-Net with GroupNorm, which gives a class for each pixel."""

    type: Literal["unet"] = "unet"

    channels: Stages | Auto = "auto"
    """Of each level. `auto` is 8, 16, 32, 64, 128, 128, ... until 8×8 pixels or fewer are left.

    With over four classes, the first levels have 16, and with over eight 32.
    """

    convolutions: Annotated[Count, Field(le=16)] = 2
    """In each level on the way down. The first level, and each on the way up, has one fewer."""

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        return Suitability.BEST if data.type == "images" and data.masks else Suitability.NONE
