"""From files to arrays. Imports no torch, so the supervisor can prepare data and then fork.

The package named after a `data.type` has a module `source` with the three functions below, and a
module `features` with what it fits and saves.
"""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainer.data.dataset import Dataset, Split
from trainer.data.inheritance import inherited
from trainer.data.memory import within_memory
from trainer.data.preprocessing import Preprocessing
from trainer.schema.data import DataSpec

__all__ = [
    "Dataset",
    "Preprocessing",
    "Split",
    "prepare",
    "prepare_like",
    "read_examples",
    "read_inputs",
]

_MOST_COUNTED_TOKENS = 2**23


def _source(kind: str) -> ModuleType:
    return import_module(f"{__name__}.{kind}.source")


def prepare(spec: DataSpec, task_type: str, fitted: Preprocessing | None = None) -> Dataset:
    """Read, split and encode the data. `task_type` may be `auto`.

    With `fitted`, as on resume, nothing is fitted again, and data that differs is refused.
    """
    with within_memory("data.path"):
        dataset: Dataset = _source(spec.type).prepare(spec, task_type, fitted)
    # Arrow would keep the memory of the parsed text for as long as the run lasts.
    pa.default_memory_pool().release_unused()
    return dataset if fitted else _with_class_counts(dataset)


def prepare_like(earlier: Preprocessing, spec: DataSpec, dataset: Dataset) -> Dataset:
    """`dataset`, encoded again with what it can take over from the preprocessing of another run."""
    fitted = inherited(earlier, dataset.preprocessing, spec)
    if fitted == dataset.preprocessing:
        return dataset
    again = prepare(spec, fitted.task_type, fitted.model_copy(update={"digests": {}}))
    notices = list(dict.fromkeys(dataset.notices + again.notices))
    return _with_class_counts(replace(again, notices=notices))


def _with_class_counts(dataset: Dataset) -> Dataset:
    classes, targets = dataset.preprocessing.classes, dataset.train.targets
    if vocabulary := dataset.preprocessing.vocabulary:
        # Even pieces of a long text tell its tokens' frequencies well enough.
        tokens = targets[:: 1 + targets.size // _MOST_COUNTED_TOKENS]
        counts = np.bincount(tokens[tokens >= 0], minlength=vocabulary)
    elif not classes:
        return dataset
    elif targets.ndim == 2:
        counts = targets.sum(axis=0)
    else:
        counts = np.bincount(targets, minlength=len(classes))
    counted = dataset.preprocessing.model_copy(update={"class_counts": list(map(int, counts))})
    return replace(dataset, preprocessing=counted)


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Split:
    """The labelled examples at `path`, which config `key` names.

    For a model with no run, such as an ONNX file, `spec` may be of another type than `fitted`.
    """
    with within_memory(key):
        split: Split = _source(fitted.features.type).read_examples(spec, path, key, fitted, notices)
    return split


def read_inputs(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> tuple[NDArray[Any], dict[str, list[str]]]:
    """The inputs of every example at `path`, and columns of text to carry into predictions."""
    source = _source(fitted.features.type)
    with within_memory(key):
        inputs, carried = source.read_inputs(spec, path, key, fitted, notices)
    return inputs, carried
