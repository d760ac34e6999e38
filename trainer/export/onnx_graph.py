"""The model as an ONNX graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import torch
from torch import nn

from trainer.checkpoint.encrypted_text import encrypt_text
from trainer.data import Preprocessing
from trainer.errors import refuse
from trainer.export.program import trace

INPUT, OUTPUT = "inputs", "outputs"
PREPROCESSING_PROPERTY = "preprocessing"
OPSET = 20
# Protocol Buffers stop at 2 GiB; the rest is room for the graph.
MAX_WEIGHT_BYTES = 2**31 - 2**26


def write_onnx(
    file: BinaryIO, model: nn.Module, preprocessing: Preprocessing, key_file: str | None
) -> None:
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size > MAX_WEIGHT_BYTES:
        reason = f"The weights take {size / 2**30:.1f} GiB; one ONNX file holds under 2. Use .pt2."
        raise refuse("output", reason)
    with _quiet_exporter():
        exported = torch.onnx.export(
            trace(model, preprocessing),
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert exported is not None
    stored = encrypt_text(preprocessing.model_dump_json(), key_file)
    exported.model.metadata_props[PREPROCESSING_PROPERTY] = stored
    file.write(exported.model_proto.SerializeToString())


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns of torch's own deprecations, and that torchvision is not installed."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
