"""Checks the data of a `sequential` model that begins with an embedding."""

import math

import numpy as np
import torch

from trainer.data import Dataset
from trainer.errors import refuse
from trainer.models.id_embedding import are_ids, bad_id
from trainer.schema.data import ArraysSpec
from trainer.schema.model.layers import EmbeddingLayerSpec
from trainer.schema.model.sequential import SequentialSpec
from trainer.schema.run import RunSpec
from trainer.signature import INPUTS, ArrayInputs

_VALUES_IN_A_BLOCK = 2**22


def embedding_layer(spec: RunSpec) -> EmbeddingLayerSpec | None:
    """The model's first layer, if it is a `sequential`'s embedding."""
    first = spec.model.layers[:1] if isinstance(spec.model, SequentialSpec) else []
    return next((layer for layer in first if isinstance(layer, EmbeddingLayerSpec)), None)


def check_embedded_ids(spec: RunSpec, dataset: Dataset) -> None:
    """Refuse inputs that are not the layer's ids, which a compiled step could not say."""
    if (layer := embedding_layer(spec)) is None:
        return
    inputs = dataset.preprocessing.signature.inputs
    if not isinstance(inputs, ArrayInputs):
        reason = "An embedding layer takes arrays of ids. For a table's ids, use tabular or mlp."
        raise refuse("model.layers.0", reason)
    if not isinstance(spec.data, ArraysSpec):
        return  # a user's dataset may be too slow to go through
    if spec.data.normalize:
        reason = "The model's embedding needs its ids as they are. Set data.normalize=false."
        raise refuse("data.normalize", reason)
    size = max(1, _VALUES_IN_A_BLOCK // math.prod(inputs.shape))
    for source in filter(None, (dataset.train, dataset.valid, dataset.test)):
        for start in range(0, len(source), size):
            rows = np.arange(start, min(start + size, len(source)))
            values = torch.tensor(source.take(rows)[INPUTS]).flatten(1)
            for row, place in (~are_ids(values, layer.vocabulary)).nonzero()[:1].tolist():
                holder = f"The example at index {source.locate(rows).lines[row]:,}"
                raise bad_id(holder, values[row, place].item(), layer.vocabulary)
