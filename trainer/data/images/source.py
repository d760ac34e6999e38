"""`data.type=images`: from the config to the splits."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.copies import Values, hash_rows
from trainer.data.dataset import Dataset, Split
from trainer.data.drift import refuse_drift
from trainer.data.images.decode import SUFFIXES, Pixels, Shape
from trainer.data.images.features import WHOLE_RANGES, ImagesFeatures, Levels
from trainer.data.images.files import PictureFiles
from trainer.data.images.fitting import choose_shape, measure_pixels
from trainer.data.images.folders import Layout, all_pictures, parts_of_folder
from trainer.data.images.idx import IdxPictures, idx_parts, idx_pictures, is_idx
from trainer.data.images.levels import fit_levels, fit_profile, range_mismatch
from trainer.data.images.listed import listed_pictures
from trainer.data.labelled import Portion, divide, label_of, labelled
from trainer.data.parts import TRAIN, held_out_part
from trainer.data.preprocessing import Preprocessing
from trainer.data.table.cells import Indices
from trainer.errors import Problems, refuse
from trainer.schema.data import DataSpec, ImagesSpec

Pictures = PictureFiles | IdxPictures
_Decoded = Mapping[str, tuple[Portion[Pictures], cache.Stored]]
Result = TypeVar("Result")


def prepare(spec: ImagesSpec, task_type: str, fitted: Preprocessing | None) -> Dataset:
    notices: list[str] = []

    def find(path: Path, key: str) -> Mapping[str, Pictures]:
        return _find(spec, path, key, spec.image, spec.label, fitted, notices)

    divided = divide(spec, find, task_type, fitted, notices)
    portions = divided.portions
    column = portions[TRAIN].source.column
    if column is None and not any(portion.source.column for portion in portions.values()):
        _refuse_columns(spec)
    if spec.layout != "auto" and not any(each.source.path.is_dir() for each in portions.values()):
        raise refuse("data.layout", "It is for folders of pictures, and data.path is none.")
    found = _for_each(portions, lambda portion: portion.source.survey(portion.rows))
    shape = _features(fitted).inputs.shape if fitted else choose_shape(spec, found[TRAIN], notices)
    _check_size(sum(map(len, found.values())), shape, "data.size")
    levels = _features(fitted).levels if fitted else _fit_levels(portions[TRAIN])
    inputs = _for_each(portions, lambda each: _store(each.source, each.rows, shape, levels))
    decoded = {key: (portions[key], stored) for key, stored in inputs.items()}
    divided = divided.around_copies(partial(_compared, decoded), fitted, notices)
    if divided.copies_together:
        for key in inputs.keys() - divided.draw.chosen:
            inputs[key] = _gather(decoded, divided.portions[key])
    features = _features(fitted) if fitted else _fit(spec, inputs[TRAIN].array, levels, column)
    for key, portion in divided.unchecked(fitted).items():
        _check_range(spec, portion.source, portion.rows, inputs[key], features, notices)
    return divided.dataset(features, inputs, fitted, notices)


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Split:
    pictures = held_out_part(_find_for(spec, path, key, fitted, notices), key, notices)
    portion = labelled(pictures, pictures.labels(), label_of(fitted), notices)
    portion.check_labels(label_of(fitted), spec.allow_drift, notices)
    return portion.split(
        _decode(spec, pictures, portion.rows, key, fitted, notices), label_of(fitted)
    )


def read_inputs(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> tuple[NDArray[Any], dict[str, list[str]]]:
    pictures: Pictures
    if path.is_dir() and not idx_parts(path):
        pictures = all_pictures(path, key, notices)
    else:
        pictures = held_out_part(_find_for(spec, path, key, fitted, notices), key, notices)
    stored = _decode(spec, pictures, np.arange(len(pictures)), key, fitted, notices)
    return stored.array, pictures.carried


def _fit_levels(training: Portion[Pictures]) -> Levels:
    pictures = training.source
    return (
        fit_levels(pictures, training.rows) if isinstance(pictures, PictureFiles) else WHOLE_RANGES
    )


def _fit(
    spec: ImagesSpec, pixels: Pixels, levels: Levels | None, column: str | None
) -> ImagesFeatures:
    mean, deviation = measure_pixels(pixels)
    return ImagesFeatures(
        height=pixels.shape[2],
        width=pixels.shape[3],
        mean=mean,
        deviation=deviation,
        crop=spec.crop,
        flip=spec.flip,
        column=column,
        levels=levels,
        peaks=fit_profile(pixels),
    )


def _layout(spec: DataSpec, fitted: Preprocessing | None) -> Layout:
    if fitted and fitted.format == 1:
        return "format 1"
    return spec.layout if isinstance(spec, ImagesSpec) else "auto"


def _find(
    spec: DataSpec,
    path: Path,
    key: str,
    image: str | None,
    label: str | None,
    fitted: Preprocessing | None,
    notices: list[str],
) -> Mapping[str, Pictures]:
    if path.is_dir():
        classes = (fitted.classes if fitted else None) or []
        return idx_parts(path) or parts_of_folder(
            path, key, _layout(spec, fitted), classes, notices
        )
    if is_idx(path):
        return {TRAIN: idx_pictures(path)}
    if path.suffix.lower() in SUFFIXES:
        return {TRAIN: all_pictures(path, key, notices)}
    if path.suffix.lower() in (".npy", ".npz", ".safetensors"):
        raise refuse(key, f"{path} holds arrays, and no picture files. Those take data=arrays.")
    return {TRAIN: listed_pictures(spec, path, key, image, label, notices)}


def _find_for(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Mapping[str, Pictures]:
    column = _features(fitted).column
    label = label_of(fitted).column if column else getattr(spec, "label", None)
    return _find(spec, path, key, column, label, fitted, notices)


def _decoded_blocks(decoded: _Decoded, wanted: Portion[Pictures]) -> Iterator[Pixels]:
    """The pictures of `wanted`, from whichever of its source's portions holds each."""
    held = [each for each in decoded.values() if each[0].source is wanted.source]
    shape = held[0][1].array.shape[1:]
    for rows in cache.in_blocks(wanted.rows, math.prod(shape)):
        block = np.empty((len(rows), *shape), np.uint8)
        for portion, stored in held:
            places = np.searchsorted(portion.rows, rows).clip(max=len(portion.rows) - 1)
            here = portion.rows[places] == rows
            block[here] = stored.array[places[here]]
        yield block


def _compared(decoded: _Decoded, portion: Portion[Pictures]) -> Iterator[Values]:
    """By their pixels, so that a copy is one under any name and in any lossless format."""
    yield hash_rows(_decoded_blocks(decoded, portion))


def _gather(decoded: _Decoded, portion: Portion[Pictures]) -> cache.Stored:
    def identity() -> object:
        held = [(cache.rows_digest(own.rows), stored.digest) for own, stored in decoded.values()]
        return held, cache.rows_digest(portion.rows)

    shape = len(portion.rows), *decoded[TRAIN][1].array.shape[1:]
    return cache.store(shape, np.uint8, _decoded_blocks(decoded, portion), identity)


def _decode(
    spec: DataSpec,
    pictures: Pictures,
    rows: Indices,
    key: str,
    fitted: Preprocessing,
    notices: list[str],
) -> cache.Stored:
    features = _features(fitted)
    _check_size(len(rows), features.inputs.shape, key)
    pictures.survey(rows)
    stored = _store(pictures, rows, features.inputs.shape, features.levels)
    _check_range(spec, pictures, rows, stored, features, notices)
    return stored


def _store(pictures: Pictures, rows: Indices, shape: Shape, levels: Levels | None) -> cache.Stored:
    if isinstance(pictures, PictureFiles):
        return pictures.store(rows, shape, levels)
    return pictures.store(rows, shape)


def _check_range(
    spec: DataSpec,
    pictures: Pictures,
    rows: Indices,
    stored: cache.Stored,
    features: ImagesFeatures,
    notices: list[str],
) -> None:
    mismatch = range_mismatch(pictures, rows, stored.array, features)
    refuse_drift(str(pictures.path), mismatch, spec.allow_drift, notices)


def _features(fitted: Preprocessing) -> ImagesFeatures:
    return cast(ImagesFeatures, fitted.features)


def _for_each(
    portions: Mapping[str, Portion[Pictures]], work: Callable[[Portion[Pictures]], Result]
) -> dict[str, Result]:
    results, problems = {}, Problems()
    for key, portion in portions.items():
        with problems.collect():
            results[key] = work(portion)
    problems.raise_if_any()
    return results


def _check_size(count: int, shape: Shape, key: str) -> None:
    way_out = f" There are {count:,} pictures of {' × '.join(map(str, shape))}."
    cache.check_size(count * math.prod(shape), key, way_out)


def _refuse_columns(spec: ImagesSpec) -> None:
    problems = Problems()
    for key, name in {"data.image": spec.image, "data.label": spec.label}.items():
        if name is not None:
            problems.add(key, "It names a column of a table of paths, and data.path is no table.")
    problems.raise_if_any()
