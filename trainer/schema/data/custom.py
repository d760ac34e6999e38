"""`data._target_`."""

from typing import Annotated

from pydantic import Field

from trainer.schema.base import Natural, Role, Text
from trainer.schema.custom import CustomSpec
from trainer.schema.data.base import Fraction, SplitSpec


class CustomDataSpec(SplitSpec, CustomSpec):
    """A dataset of yours, named by `data._target_`, which is read as training goes.

    An example is an (input, label) pair, or a mapping of arrays. `group`, `time` and `weight`
    name fields of a mapping.
    """

    label: Annotated[Text | None, Role.FIXED] = None
    """The field of a mapping to predict: a class's number or name, a number, or an array."""

    readers: Annotated[Natural, Field(le=256), Role.NEUTRAL] = 2
    """Processes that read examples for each worker, as a `DataLoader`'s `num_workers` do. Each
    builds the dataset anew. With 0, the worker reads them itself."""

    valid: Annotated[Fraction, Role.NEUTRAL] = 0.2
    """The share of the examples that is the validation set."""

    test: Annotated[Fraction, Role.NEUTRAL] = 0.0
    """The share of the examples that is the test set."""

    @property
    def path(self) -> None:
        """Not a key: a `path` in the config is the class's own argument."""
