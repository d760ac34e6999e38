"""The keys of `data=images` that are for pictures with masks."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Spec, Text

MOST_MASK_CLASSES = 255

MaskValue = (
    Annotated[int, Field(ge=0, le=65_535)] | Annotated[str, Field(pattern=r"^#[0-9a-fA-F]{6}$")]
)
MaskValues = MaskValue | Annotated[list[MaskValue], Field(min_length=1)]
MaskClasses = Annotated[
    dict[Text, MaskValues | Literal["rest"]], Field(min_length=2, max_length=MOST_MASK_CLASSES)
]


class MaskKeys(Spec):
    """What the values of masks mean, and how a picture and its mask vary in training."""

    classes: MaskClasses | None = None
    """For masks: each class's value or values, as in `{sky: 0, road: [1, 2], car: '#ff0000'}`.

    `rest` is any other value. By default each value that the masks hold is a class.
    """

    ignore_index: Auto | MaskValues | None = "auto"
    """For masks: the values of pixels that have no label. `auto` is 255 beside small indices."""

    rotate: Annotated[float, Field(ge=0, le=180)] = 15.0
    """For masks: in training, a picture and its mask are turned by up to this many degrees."""

    zoom: Annotated[float, Field(ge=0, le=3)] = 0.2
    """For masks: in training, both are enlarged or reduced by a factor of up to 1 plus this."""

    jitter: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """For masks: in training, a picture's brightness and contrast change by up to this share."""

    def stated_mask_keys(self) -> list[str]:
        """The names of those that differ from their defaults."""
        return [name for name, value in MaskKeys() if getattr(self, name) != value]
