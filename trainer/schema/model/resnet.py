"""`model=resnet`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Count, DataClues, Suitability
from trainer.schema.model.base import BaseModelSpec
from trainer.schema.model.cnn import Channels

Blocks = Annotated[list[Annotated[Count, Field(le=256)]], Field(min_length=1, max_length=8)]


class ResnetSpec(BaseModelSpec):
    """A residual network of basic blocks with GroupNorm, for pictures of any size."""

    type: Literal["resnet"] = "resnet"

    blocks: Blocks | Auto = "auto"
    """Of each stage. `auto` is 2 each: in 3 stages up to 64 pixels a side, and in 4 above."""

    width: Channels = 32
    """Channels of the first stage. Each further one doubles them, and halves the picture."""

    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of the pooled features that is zeroed in training."""

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        is_plain_images = data.type == "images" and not data.masks
        return Suitability.GOOD if is_plain_images else Suitability.POSSIBLE
