"""`data._target_`: a user's dataset, which is read as training goes.

The start reads each example once, and keeps only its label, group, time and weight, and a hash of
its inputs. With a method `read_labels`, it reads the inputs of a sample alone.
"""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.cells import Column, Floats, Indices, evenly
from trainer.data.columns.array import ArraysFeatures
from trainer.data.columns.array_profiles import check_array_drift
from trainer.data.columns.array_scaling import fit_array
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.fields import FieldsFeatures
from trainer.data.copies import Values, chance_of_each
from trainer.data.examples import Examples, LabelCells, Selection, column_of_values, reader_of
from trainer.data.formats.stored_array import StoredArray
from trainer.data.memory import check_examples
from trainer.data.parsing.dates import CellReader
from trainer.data.readers.base import DataReader, ReadContext, label_fields
from trainer.data.readers.fields import named_label_fields
from trainer.data.readers.read_once import ReadOnceReader, as_arrays
from trainer.data.sources import Arrays, Source
from trainer.data.sources.arrays import ArraySource, InputRows
from trainer.data.sources.reader_pool import ReaderPool
from trainer.data.sources.streamed import StreamedSource
from trainer.data.sources.user_dataset import (
    EVALUATION,
    HAS_NAN,
    HASH,
    KEY,
    ExampleError,
    UserDataset,
    isolated,
)
from trainer.data.splits import TRAIN
from trainer.errors import InputError, refuse
from trainer.schema.data import ArraysSpec
from trainer.schema.data.custom import CustomDataSpec
from trainer.signature import INPUTS, Field
from trainer.wording import listing, quoted

AnyFeatures = ArraysFeatures | FieldsFeatures

_TRIED = 16
"""Examples that are read twice, to see that they come out the same."""
_HASHED = 64
"""Of each split, under `read_labels`: the examples whose inputs a resume compares."""
_PROFILED = 512
_VALUES_SAMPLED = 2**22
_MOST_BY_CHANCE = 4096
"""Examples of more numbers than this are not equal by chance."""
_SECONDS_IN_PLACE = 0.5
"""A start that takes less is not worth processes."""
_UNREPEATABLE = (
    "reads differently the second time, although Python's, numpy's and torch's global generators "
    "were seeded alike"
)


def open_reader(spec: CustomDataSpec, context: ReadContext) -> "StreamingReader | ReadOnceReader":
    """Stream the dataset, unless it has to be read once."""
    fitted = context.fitted
    if fitted and isinstance(fitted.features, ArraysFeatures) and not fitted.features.streamed:
        return ReadOnceReader(spec, context)
    try:
        started = time.perf_counter()
        dataset = UserDataset(spec)
        building = time.perf_counter() - started
        unrepeatable = None if fitted else _find_unrepeatable(dataset)
        if unrepeatable is None:
            return StreamingReader(dataset, context, building)
    except ExampleError as error:
        raise refuse(KEY, str(error)) from None
    way_out = "Draw from those, and keep nothing from one example to the next."
    label = dataset.first.get(dataset.label or "", np.zeros(()))
    if dataset.is_mapping or label.ndim or label.dtype.kind in "SU":
        raise refuse(KEY, f"Example {unrepeatable:,} {_UNREPEATABLE}. {way_out}")
    context.notices.append(
        f"Example {unrepeatable:,} of {spec.target} {_UNREPEATABLE}. So the dataset is read only "
        f"once, and every epoch has the same augmentation. {way_out}"
    )
    return ReadOnceReader(spec, context)


def _find_unrepeatable(dataset: UserDataset) -> int | None:
    """An example that differs in another instance, which has read other things before."""
    indices = evenly(np.arange(len(dataset)), _TRIED).tolist()
    fixed = [EVALUATION] * len(indices)
    with isolated():
        first, other = dataset.read("summary", indices, fixed), dataset.new_instance()
        if len(other) != len(dataset):
            return 0
        dataset.read("example", indices, [0] * len(indices), instance=other)
        second = dataset.read("summary", indices[::-1], fixed, instance=other)
    for at, index in enumerate(indices):
        if any(first[name][at].tobytes() != second[name][-1 - at].tobytes() for name in first):
            return int(index)
    return None


class DatasetExamples(Examples):
    """What the start has kept of every example."""

    def __init__(self, path: Path, count: int, kept: Arrays) -> None:
        self.path, self._count, self.kept = path, count, kept

    def __len__(self) -> int:
        return self._count

    def has_column(self, name: str) -> bool:
        return name in self.kept

    def column(self, name: str, key: str) -> tuple[Column, CellReader]:
        if self.kept[name].ndim > 1:
            raise refuse(
                key, "It names the label, which is an array. Each example needs one value."
            )
        column = column_of_values(self.path, name, self.kept[name])
        return column, reader_of(column)


class StreamingReader(DataReader[ArraysSpec, DatasetExamples, AnyFeatures]):
    """Splits a dataset by what it keeps of each example, and gives sources that read it again.

    Pairs get the features of `data=arrays`, so that their later files are such arrays.
    """

    def __init__(self, dataset: UserDataset, context: ReadContext, building: float) -> None:
        """`building` is the seconds that the dataset's constructor took."""
        super().__init__(as_arrays(dataset.spec), context)
        self._dataset, self._building = dataset, building
        self._pool = ReaderPool(dataset, dataset.spec.readers)
        self._path = Path(dataset.spec.target)

    def close(self) -> None:
        self._pool.close()

    def read(self, path: Path, key: str) -> dict[str, DatasetExamples]:
        dataset, indices = self._dataset, np.arange(len(self._dataset))
        needs_label = bool(self.fitted.label) if self.fitted else self.context.request.required
        if needs_label and dataset.is_mapping and not dataset.label:
            fields = listing([*dataset.first, *dataset.unused])
            raise refuse("data.label", f"Name the field to predict. The examples have: {fields}")
        if needs_label and not dataset.label:
            reason = "Example 0 is not a pair of an input and a label, nor a mapping."
            raise refuse(KEY, f"{reason} To train with no label, set task=from_model.")
        self.refuse_label_in_other_role(lambda name: name == dataset.label)
        check_examples(len(dataset), path)
        if dataset.unused:
            self.notices.append(f"Left out, as they are no numbers: {listing(dataset.unused)}.")

        tried, started = evenly(indices, _TRIED), time.perf_counter()
        whole = self._pool.read("summary", tried)
        seconds = (time.perf_counter() - started) * len(indices) / len(tried)
        if dataset.has_read_labels and dataset.columns:
            self._check_read_labels(tried, whole)
        if seconds > _SECONDS_IN_PLACE + 2 * self._building:
            self._pool.start()
        if not dataset.has_read_labels:
            kept = self._pool.read("summary", indices)
        else:
            kept = self._pool.read("labels", indices) if dataset.columns else {}
        return {TRAIN: DatasetExamples(path, len(indices), kept)}

    def _check_read_labels(self, indices: Indices, whole: Arrays) -> None:
        for name, alone in self._pool.read("labels", indices).items():
            for index, one, other in zip(indices.tolist(), alone, whole[name], strict=True):
                if not np.array_equal(one, other, equal_nan=one.dtype.kind == "f"):
                    title = self._dataset.title(name)
                    raise refuse(KEY, f"In example {index:,}, read_labels differs on {title}.")

    def has_label(self, examples: DatasetExamples) -> bool:
        return self._dataset.label is not None

    def label_cells(self, examples: DatasetExamples) -> LabelCells:
        values = examples.kept[self._dataset.label or ""]
        if self._dataset.label_places:
            return _array_cells(self._path, values)
        return LabelCells.of_array(self._path, values)

    def fit_label(self, examples: DatasetExamples) -> tuple[LabelEncoder | None, str]:
        label, reason = super().fit_label(examples)
        dataset = self._dataset
        if label and dataset.is_mapping and "column" in type(label).model_fields:
            # Only now, as the rules for arrays go by the usual names.
            reason = reason.replace(quoted(label.column_names[0]), quoted(str(dataset.label)))
            label = label.model_copy(update={"column": dataset.label})
        if label and dataset.label and dataset.label_places:
            label = label.model_copy(update={"shape": list(dataset.first[dataset.label].shape)})
        return label, reason

    def select(
        self, examples: DatasetExamples, label: LabelEncoder | None
    ) -> Selection[DatasetExamples]:
        if label and (places := self._dataset.label_places):
            label = label.model_copy(update={"shape": [places]})
        return super().select(examples, label)

    def compared(
        self, chosen: Selection[DatasetExamples], features: AnyFeatures | None
    ) -> Iterator[Values]:
        if HASH in chosen.examples.kept:
            yield chosen.examples.kept[HASH][chosen.rows]

    def chances(self, whole: Selection[DatasetExamples]) -> Iterator[Floats]:
        dataset = self._dataset
        width = sum(dataset.first[name].size for name in dataset.inputs)
        if width > _MOST_BY_CHANCE:
            yield np.zeros(1)
            return
        sample = evenly(whole.rows, _VALUES_SAMPLED // width)
        arrays = self._pool.read("example", sample)
        for name in dataset.inputs:
            yield from map(chance_of_each, arrays[name].astype(float).reshape(len(sample), -1).T)

    def fit(self, train: Selection[DatasetExamples]) -> AnyFeatures:
        dataset, integers = self._dataset, self.context.keep_integers
        if dataset.is_mapping:
            # Built-in models, which take one input, compute on float32.
            arrays = {
                name: {
                    "shape": list(array.shape),
                    "dtype": array.dtype.name if integers else "float32",
                }
                for name, array in dataset.first.items()
                if name in dataset.inputs
            }
            names = {"label_name": dataset.label, "weight_name": self.spec.weight}
            return FieldsFeatures.model_validate({"arrays": arrays, **names})
        # The mean stands in for a NaN, and so is then measured as it is for arrays.
        has_nan = HAS_NAN in train.examples.kept and train.examples.kept[HAS_NAN].any()
        array, rows = self._sample(train.rows if has_nan else evenly(train.rows, _PROFILED))
        later_names = "x", "y" if dataset.label else None
        features = fit_array(array, rows, False, integers, later_names, self.notices)
        return features.model_copy(update={"streamed": True})

    def _sample(self, rows: Indices) -> tuple[StoredArray, Indices]:
        """The inputs of as many of these pairs as fit in memory, and all of their rows."""
        rows = cache.sample_of(rows, self._dataset.first[INPUTS].size)
        inputs = self._pool.read("example", rows)[INPUTS]
        return StoredArray.of(self._path, inputs), np.arange(len(rows))

    def encode(
        self,
        chosen: Selection[DatasetExamples],
        key: str,
        features: AnyFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        dataset, kept = self._dataset, chosen.examples.kept
        shapes = {name: dataset.first[name].shape for name in dataset.inputs}
        if shapes != {name: field.shape for name, field in features.fields.items()}:
            raise refuse(KEY, "Its inputs have other names or shapes than the model's.")
        known = named_label_fields(chosen, features, label)
        if HASH in kept:
            hashes = kept[HASH][chosen.rows]
        else:
            hashes = self._pool.read("summary", evenly(chosen.rows, _HASHED))[HASH]
        digest = hashlib.sha256(repr(sorted(shapes.items())).encode())
        for array in (chosen.rows, hashes, *known.values()):
            digest.update(np.ascontiguousarray(array).data)

        fields = features.fields | {n: Field(a.shape[1:], a.dtype.name) for n, a in known.items()}
        target = features.target_field
        if label and dataset.label_places:
            fields[target] = Field(dataset.first[target].shape, known.pop(target).dtype.name)
        seen = None
        if label and target in known:
            seen = kept[target][chosen.rows], known[target]
        encode = partial(_encode, self._path, chosen.rows, features, label, seen)
        return StreamedSource(self._pool, chosen.rows, fields, known, encode), digest.hexdigest()

    def count_classes(
        self, train: Selection[DatasetExamples], source: Source, label: LabelEncoder
    ) -> list[int]:
        return label.count(ArraySource(label_fields(train, label), train.rows))

    def check_drift(
        self, chosen: Selection[DatasetExamples], source: Source, features: AnyFeatures
    ) -> None:
        if isinstance(features, ArraysFeatures):
            array, rows = self._sample(evenly(chosen.rows, _PROFILED))
            check_array_drift(array, rows, features, self.spec.allow_drift, self.notices)

    def open_rows(self, path: Path, key: str, features: AnyFeatures) -> InputRows:
        raise AssertionError("later files go to the reader that the features name")


def _encode(
    path: Path,
    indices: Indices,
    features: AnyFeatures,
    label: LabelEncoder | None,
    seen: tuple[NDArray[Any], NDArray[Any]] | None,
    read: Arrays,
    rows: Indices,
) -> Arrays:
    """Encode examples of a split. `seen` are its labels and targets as they were at the start."""
    encoded = {name: read[name].astype(f.dtype, copy=False) for name, f in features.fields.items()}
    if isinstance(features, ArraysFeatures) and features.dtype == "float32":
        mean = np.array(features.mean, np.float32)
        np.copyto(encoded[INPUTS], mean, where=np.isnan(encoded[INPUTS]))
    if label:
        # Augmentation may change a label, as it does a mask. Most stay, and need no parsing.
        values = read[name := features.target_field]
        if seen and np.array_equal(values, seen[0][rows]):
            encoded[name] = seen[1][rows]
        else:
            encoded[name] = _targets(path, label, values, indices[rows])
    return encoded


def _targets(
    path: Path, label: LabelEncoder, values: NDArray[Any], indices: Indices
) -> NDArray[Any]:
    try:
        cells = _array_cells if getattr(label, "shape", None) else LabelCells.of_array
        parsed, present = label.read(cells(path, values))
        if present.all():
            return label.encode(parsed)
        reason = "It is missing."
    except InputError as error:
        reason = error.problems[0].reason
    for at in range(len(values) if len(values) > 1 else 0):  # to find the example at fault
        _targets(path, label, values[at : at + 1], indices[at : at + 1])
    raise ExampleError(
        f"The label of example {indices[0]:,} is unlike those at the start. {reason}"
    )


def _array_cells(path: Path, values: NDArray[Any]) -> LabelCells:
    """Labels with a number for each place, even if all happen to be 0 or 1."""
    return replace(LabelCells.of_array(path, np.zeros(len(values))), array=values)
