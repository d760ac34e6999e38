"""`data=images`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Count, DataClues, Natural, Role, Suitability, Text
from trainer.schema.data.base import PresplitDataSpec
from trainer.schema.data.masks import MaskKeys
from trainer.schema.data.reading import ReadingSpec

MAX_SIDE = 2048

Side = Annotated[Count, Field(le=MAX_SIDE)]


class ImagesSpec(MaskKeys, ReadingSpec, PresplitDataSpec):
    """Pictures: a folder per class, pictures beside masks, a table of paths, or IDX files."""

    type: Literal["images"] = "images"

    label: Text | None = None
    """For a table of paths: the column to predict. In a folder: the masks' subfolder or ending."""

    image: Text | None = None
    """For a table of paths: their column. By default, the one that holds names of pictures.

    In a folder with masks: the pictures' subfolder, or the ending of their names.
    """

    layout: Annotated[Literal["auto", "classes"], Role.NEUTRAL] = "auto"
    """`classes`: each subfolder is a class, even one that looks like masks, or like `train`."""

    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | Auto = "auto"
    """A side, or `[height, width]`. `auto`: the model's own, or the median, at most 128."""

    resize: Literal["auto", "stretch"] = "auto"
    """`auto` crops the centre if a pretrained model does. `stretch` cuts nothing off."""

    channels: Literal["auto", 1, 3] = "auto"
    """1 is grey and 3 is colour. `auto` is grey if every picture is stored so."""

    crop: Annotated[Natural, Field(lt=MAX_SIDE)] = 0
    """In training, each picture is cropped at a random shift of up to this many pixels."""

    flip: bool = False
    """In training, half of the pictures are mirrored left to right."""

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        if data.masks:
            return Suitability.BEST
        named = not data.folder and data.name.endswith(("-ubyte", ".npy", ".npz", ".safetensors"))
        likely = named or data.folder in ("arrays", "other")
        return Suitability.GOOD if likely else Suitability.POSSIBLE
