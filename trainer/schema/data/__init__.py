"""`data`: what to train on."""

from typing import TYPE_CHECKING, get_args

from trainer.schema.base import Spec, union_of
from trainer.schema.data.arrays import ArraysSpec
from trainer.schema.data.chat import ChatSpec
from trainer.schema.data.custom import CustomDataSpec
from trainer.schema.data.images import ImagesSpec
from trainer.schema.data.reading import ReadingSpec
from trainer.schema.data.series import SeriesSpec
from trainer.schema.data.table import TableSpec
from trainer.schema.data.tagged import TaggedSpec
from trainer.schema.data.text import TextSpec
from trainer.schema.data.text_pairs import TextPairsSpec

__all__ = [
    "ArraysSpec",
    "ChatSpec",
    "DataSpec",
    "ImagesSpec",
    "SeriesSpec",
    "TableSpec",
    "TextSpec",
    "as_type",
]

if TYPE_CHECKING:
    DataSpec = (
        TableSpec
        | ImagesSpec
        | TextSpec
        | TaggedSpec
        | TextPairsSpec
        | ChatSpec
        | ArraysSpec
        | SeriesSpec
        | CustomDataSpec
    )
else:
    DataSpec = union_of(Spec, __name__, default=TableSpec)


def as_type(spec: DataSpec, data_type: str) -> DataSpec:
    """A spec of `data_type`, with those keys of `spec` that say how to read a later file.

    An ONNX file, or a run on a third-party dataset, has no config of the type that it reads.
    """
    if spec.type == data_type:
        return spec
    kinds = {kind.model_fields["type"].default: kind for kind in get_args(get_args(DataSpec)[0])}
    kind, given = kinds[data_type], dict(spec)
    keys = {name: given[name] for name in ReadingSpec.model_fields if name in given}
    keys["allow_drift"] = spec.allow_drift
    if isinstance(given.get("label"), str):
        keys["label"] = given["label"]
    adopted: DataSpec = kind(**{name: keys[name] for name in keys.keys() & kind.model_fields})
    return adopted
