"""`data=images`."""

from typing import Literal

from trainer.spec.data.base import BaseDataSpec


class ImagesSpec(BaseDataSpec):
    """Pictures with a class each."""

    type: Literal["images"] = "images"
