"""`model=sequential`."""

from typing import Literal

from pydantic import Field

from trainer.schema.model.base import BaseModelSpec
from trainer.schema.model.layers import LayerSpec


class SequentialSpec(BaseModelSpec):
    """Layers of your choice, one after another. What each takes in is inferred."""

    type: Literal["sequential"] = "sequential"

    layers: list[LayerSpec] = Field(default_factory=list, max_length=1000)
    """In order. `relu` is short for `{type: relu}`."""

    def place_of(self, kind: str) -> str | None:
        """The key of the first layer of this type, if there is one."""
        places = (place for place, layer in enumerate(self.layers) if layer.type == kind)
        return next((f"model.layers.{place}" for place in places), None)
