"""`data`: what to train on."""

from typing import Annotated

from pydantic import Field

from trainer.spec.data.arrays import ArraysSpec
from trainer.spec.data.custom import CustomDataSpec
from trainer.spec.data.images import ImagesSpec
from trainer.spec.data.table import TableSpec
from trainer.spec.data.text import TextSpec

__all__ = ["ArraysSpec", "DataSpec", "ImagesSpec", "TableSpec", "TextSpec"]

DataSpec = Annotated[
    TableSpec | ImagesSpec | TextSpec | ArraysSpec | CustomDataSpec, Field(discriminator="type")
]
