"""`data.type=arrays`: from the config to the splits."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from trainer.data.arrays import scaling
from trainer.data.arrays.features import ArraysFeatures
from trainer.data.arrays.formats import npy_name
from trainer.data.arrays.pairs import Pair, find_pairs
from trainer.data.arrays.profiles import check_drift, with_profiles
from trainer.data.cache import Stored, in_blocks
from trainer.data.copies import Values, chance_of_each, comparable_numbers, hash_rows
from trainer.data.dataset import Dataset, Split
from trainer.data.labelled import Portion, divide, label_of, labelled
from trainer.data.parts import TRAIN, held_out_part
from trainer.data.preprocessing import Preprocessing
from trainer.data.stored_array import StoredArray
from trainer.data.table.cells import Floats, Indices, evenly
from trainer.errors import Problems, refuse
from trainer.schema.data import ArraysSpec, DataSpec

_FIRST_COLUMNS = 32
_VALUES_SAMPLED = 2**22
_MOST_COLUMNS = 4096
"""Examples of more numbers than this are not equal by chance."""


def prepare(spec: ArraysSpec, task_type: str, fitted: Preprocessing | None) -> Dataset:
    notices: list[str] = []
    if fitted is None:
        _check_beside(spec)

    @cache
    def find(path: Path, key: str) -> dict[str, Pair]:
        if key == TRAIN:
            parts = find_pairs(path, key, spec.inputs, spec.label, strict=True)
            return _without_unlabelled(parts, notices)
        train = find(Path(str(spec.path)), TRAIN).get(TRAIN)
        inputs = train.inputs_name if train else spec.inputs
        return find_pairs(path, key, inputs, spec.label, strict=False)

    divided = divide(spec, find, task_type, fitted, notices)
    divided = divided.around_copies(_compared, fitted, notices, _chances(divided.draw.whole))
    features = _features(fitted) if fitted else _fit(spec, divided.portions[TRAIN], notices)
    inputs, problems = {}, Problems()
    for key, portion in divided.portions.items():
        with problems.collect():
            inputs[key] = scaling.store(portion.source.inputs, portion.rows, features)
    problems.raise_if_any()
    for portion in divided.unchecked(fitted).values():
        check_drift(portion.source.inputs, portion.rows, features, spec.allow_drift, notices)
    return divided.dataset(features, inputs, fitted, notices)


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Split:
    pair, label = _pair_at(path, key, fitted, notices), label_of(fitted)
    portion = labelled(pair, pair.labels(), label, notices)
    portion.check_labels(label, spec.allow_drift, notices)
    return portion.split(_store_later(spec, pair.inputs, portion.rows, fitted, notices), label)


def read_inputs(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> tuple[NDArray[Any], dict[str, list[str]]]:
    array = _pair_at(path, key, fitted, notices).inputs
    rows = np.arange(array.shape[0])
    inputs = _store_later(spec, array, rows, fitted, notices).array
    return inputs, {"index": [str(row) for row in rows.tolist()]}


def _store_later(
    spec: DataSpec, array: StoredArray, rows: Indices, fitted: Preprocessing, notices: list[str]
) -> Stored:
    stored = scaling.store(array, rows, _features(fitted))
    check_drift(array, rows, _features(fitted), spec.allow_drift, notices)
    return stored


def _compared(portion: Portion[Pair]) -> Iterator[Values]:
    array = portion.source.inputs
    width = math.prod(array.shape[1:])

    def numbers(places: Indices | slice) -> Iterator[Floats]:
        for rows in in_blocks(portion.rows, 8 * width):
            values = array.read(rows).reshape(len(rows), width)[:, places]
            yield comparable_numbers(values.astype(np.float64))

    # A few numbers tell most examples apart, and then the rest need not be hashed.
    if width > _FIRST_COLUMNS:
        yield hash_rows(numbers(evenly(np.arange(width), _FIRST_COLUMNS)))
    yield hash_rows(numbers(slice(None)))


def _chances(whole: Portion[Pair]) -> Iterator[Floats]:
    array = whole.source.inputs
    width = math.prod(array.shape[1:])
    if width > _MOST_COLUMNS:
        yield np.zeros(1)
    else:
        sample = evenly(whole.rows, _VALUES_SAMPLED // width)
        columns = np.asarray(array.read(sample), np.float64).reshape(len(sample), -1).T
        yield from map(chance_of_each, columns)


def _pair_at(path: Path, key: str, fitted: Preprocessing, notices: list[str]) -> Pair:
    features = _features(fitted)
    parts = find_pairs(path, key, features.inputs_name, features.label_name, strict=False)
    return held_out_part(parts, key, notices)


def _features(fitted: Preprocessing) -> ArraysFeatures:
    return cast(ArraysFeatures, fitted.features)


def _fit(spec: ArraysSpec, train: Portion[Pair], notices: list[str]) -> ArraysFeatures:
    pair = train.source
    mean, scale = scaling.measure(pair.inputs, train.rows, spec.normalize, notices)
    codes_below, encoders = scaling.fit_far_values(pair.inputs, train.rows, scale, notices)
    features = ArraysFeatures(
        shape=scaling.example_shape(pair.inputs),
        mean=mean,
        scale=scale,
        codes_below=codes_below,
        encoders=encoders,
        inputs_name=pair.inputs_name,
        label_name=pair.label_names[0],
    )
    return with_profiles(features, pair.inputs, train.rows)


def _without_unlabelled(parts: dict[str, Pair], notices: list[str]) -> dict[str, Pair]:
    """A competition's x_test comes with no y_test."""
    kept = {part: pair for part, pair in parts.items() if part == TRAIN or pair.label_names}
    for part in sorted(parts.keys() - kept.keys()):
        notices.append(f"{parts[part].inputs} has no labels, and is left out.")
    return kept


def _check_beside(spec: ArraysSpec) -> None:
    """Only the name of a label's file is used, so a path must not lead elsewhere."""
    if spec.path and spec.label and npy_name(spec.label) and "/" in spec.label:
        folder = Path(spec.path) if Path(spec.path).is_dir() else Path(spec.path).parent
        if Path(spec.label).expanduser().parent.resolve() != folder.resolve():
            raise refuse("data.label", f"The file must lie beside the inputs, in {folder}.")
