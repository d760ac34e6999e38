"""Writes weights alone, under the names that they have."""

from typing import BinaryIO

from trainer.errors import refuse
from trainer.interchange.mindspore.writer import write_ckpt
from trainer.interchange.sources import WeightSource

_METADATA = "__metadata__"
# Readers act on these entries, so another file's strings must not pass for them.
_RESERVED = ("format", "train.sha256", "train.tied")


def write_safetensors(file: BinaryIO, source: WeightSource) -> None:
    if _METADATA in source.tensors:
        raise refuse("output", f"A safetensors file cannot hold a tensor named {_METADATA}.")
    metadata = {
        f"source.{name}" if name in _RESERVED else name: text
        for name, text in source.metadata.items()
    }
    weights = source.whole_weights()
    file.writelines(weights.parts(weights.header(metadata)))


def write_mindspore(file: BinaryIO, source: WeightSource) -> None:
    write_ckpt(file, source.tensors, source.metadata)
