"""What every kind of data has."""

from typing import Annotated

from pydantic import Field

from trainer.schema.base import PathText, Role, Seed, Spec

Fraction = Annotated[float, Field(ge=0, lt=1)]


class BaseDataSpec(Spec):
    path: Annotated[PathText | None, Role.NEUTRAL] = None
    """The file or folder. A run knows it by content, so it may move."""

    valid: Annotated[Fraction | PathText, Role.NEUTRAL] = 0.2
    """The validation set: a fraction of the examples (0 for none), or a path."""

    test: Annotated[Fraction | PathText, Role.NEUTRAL] = 0.0
    """The test set, on which the result is scored once: a fraction of the examples, or a path."""

    split_seed: Seed = 0
    """Chooses the held-out examples. Apart from `seed`, so that runs are scored on the same."""

    allow_drift: Annotated[bool, Role.NEUTRAL] = False
    """Use later data (held-out files, `input`) even if its values are far from the training
    data's, as those in another unit are. By default it is refused."""
