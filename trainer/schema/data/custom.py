"""`data._target_`."""

from typing import Annotated

from trainer.schema.base import Role
from trainer.schema.custom import CustomSpec
from trainer.schema.data.base import Fraction, SplitSpec


class CustomDataSpec(SplitSpec, CustomSpec):
    """A third-party dataset of (input, label) pairs, named by `data._target_`."""

    valid: Annotated[Fraction, Role.NEUTRAL] = 0.2
    """The share of the examples that is the validation set."""

    test: Annotated[Fraction, Role.NEUTRAL] = 0.0
    """The share of the examples that is the test set."""

    @property
    def path(self) -> None:
        """Not a key: a `path` in the config is the class's own argument."""
