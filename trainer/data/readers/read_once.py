"""A `data._target_` of pairs that is read once, in order, and then treated as arrays.

This is for a dataset whose examples depend on the order of reading, and for a run that began so.
"""

from collections.abc import Iterator, Sized
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.formats.arrays.files import Catalog
from trainer.data.formats.arrays.pairs import ArrayExamples
from trainer.data.formats.stored_array import StoredArray
from trainer.data.readers.arrays import ArraysReader
from trainer.data.readers.base import ReadContext
from trainer.data.sources.user_dataset import KEY, seed_generators
from trainer.data.splits import TRAIN
from trainer.errors import refuse
from trainer.plugins import Plugin, describe
from trainer.schema.data import ArraysSpec
from trainer.schema.data.base import SplitSpec
from trainer.schema.data.custom import CustomDataSpec


def as_arrays(spec: CustomDataSpec) -> ArraysSpec:
    """The dataset's keys for the pipeline, with its import path in place of a file's name."""
    keys = spec.model_dump(include={*SplitSpec.model_fields, "label"})
    keys["valid"] = None if spec.has_folds else spec.valid
    return ArraysSpec(path=spec.target, normalize=False, **keys)


class ReadOnceReader(ArraysReader):
    """Holds the examples in memory, or if they are many in a file that has no name."""

    def __init__(self, spec: CustomDataSpec, context: ReadContext) -> None:
        super().__init__(as_arrays(spec), context)
        self._plugin, self._seed = Plugin("data", spec), spec.split_seed

    def read(self, path: Path, key: str) -> dict[str, ArrayExamples]:
        seed_generators(*[self._seed] * 3)
        examples = self._plugin.create_a(Sized)
        if not len(examples):
            raise refuse(KEY, f"{path} has no examples.")
        labels: list[float] = []
        inputs = _inputs(examples, labels)
        first = next(inputs)
        with cache.confidential(True):
            shape = (len(examples), *first.shape)
            held = cache.store(shape, first.dtype, chain([first], inputs), str)
        catalog: Catalog = {"x": lambda: StoredArray.of(path, held.array, held.digest)}
        if labels:
            catalog["y"] = lambda: StoredArray.of(path, np.array(labels))
        return {TRAIN: ArrayExamples(catalog, "x", ["y"] if labels else [])}

    def has_label(self, examples: ArrayExamples) -> bool:
        return bool(examples.label_names)


def _inputs(examples: Any, labels: list[float]) -> Iterator[NDArray[Any]]:
    """Yield each example's input, and add its label to `labels`."""
    expected = None
    for index in range(len(examples)):
        try:
            example = examples[index]
            parts = example if isinstance(example, tuple | list) else [example]
            arrays = [np.asarray(part) for part in parts]
        except Exception as error:
            raise refuse(KEY, f"Example {index:,} raised {describe(error)}") from None
        numeric = all(each.dtype.kind in "biuf" for each in arrays)
        if not (numeric and arrays and [each.size for each in arrays[1:]] in ([], [1])):
            raise refuse(KEY, f"Example {index:,} is not a pair of an array and one number.")
        values, *label = arrays
        form = f"{values.dtype} {list(values.shape)}, with {'a' if label else 'no'} label"
        if form != (expected := expected or form):
            raise refuse(KEY, f"Example {index:,} is {form}, and the first one {expected}.")
        labels += [each.item() for each in label]
        yield values
