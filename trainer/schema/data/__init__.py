"""`data`: what to train on."""

from typing import Annotated

from pydantic import Field

from trainer.schema.data.arrays import ArraysSpec
from trainer.schema.data.custom import CustomDataSpec
from trainer.schema.data.images import ImagesSpec
from trainer.schema.data.table import TableSpec
from trainer.schema.data.text import TextSpec

__all__ = ["ArraysSpec", "DataSpec", "ImagesSpec", "TableSpec", "TextSpec"]

DataSpec = Annotated[
    TableSpec | ImagesSpec | TextSpec | ArraysSpec | CustomDataSpec, Field(discriminator="type")
]
