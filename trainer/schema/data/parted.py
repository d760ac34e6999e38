"""What the kinds of data have that may come already divided."""

from typing import Annotated

from trainer.schema.base import PathText, Role
from trainer.schema.data.base import BaseDataSpec, Fraction

HeldOut = Annotated[Fraction | PathText | None, Role.NEUTRAL]


class PartedDataSpec(BaseDataSpec):
    valid: HeldOut = None  # type: ignore[assignment]
    """The validation set: a fraction (0 for none) or a path. By default the data's own, or 0.2."""

    test: HeldOut = None  # type: ignore[assignment]
    """The test set, scored once: a fraction or a path. By default the data's own, if it has one."""
