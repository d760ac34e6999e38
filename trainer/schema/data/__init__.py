"""`data`: what to train on."""

from typing import TYPE_CHECKING

from trainer.schema.base import Spec, union_of
from trainer.schema.data.arrays import ArraysSpec
from trainer.schema.data.custom import CustomDataSpec
from trainer.schema.data.images import ImagesSpec
from trainer.schema.data.table import TableSpec
from trainer.schema.data.text import TextSpec

__all__ = ["ArraysSpec", "DataSpec", "ImagesSpec", "TableSpec", "TextSpec"]

if TYPE_CHECKING:
    DataSpec = TableSpec | ImagesSpec | TextSpec | ArraysSpec | CustomDataSpec
else:
    DataSpec = union_of(Spec, __name__, default=TableSpec)
