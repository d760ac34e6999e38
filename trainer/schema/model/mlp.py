"""`model=mlp`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Count
from trainer.schema.model.base import BaseModelSpec


class MlpSpec(BaseModelSpec):
    """Dense layers `fc1`, `fc2`, ... The first and last widths come from the data."""

    type: Literal["mlp"] = "mlp"

    hidden: list[Annotated[Count, Field(le=2**20)]] = Field(default=[256, 128], max_length=1000)
    """The width of each hidden layer. `[]` is a linear model."""

    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of each hidden layer's outputs that is zeroed in training."""

    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"
    """Applied after each hidden layer."""

    norm: Literal["none", "layer", "batch"] = "none"
    """Normalization before each activation. `batch` sees one micro-batch at a time."""

    embedding_width: Annotated[Count, Field(le=2**12)] = 16
    """The numbers in the vector of each id of an `embedding` column."""

    id_dropout: float = Field(default=0.1, ge=0, lt=1)
    """The share of the ids that is read as unknown in training."""
