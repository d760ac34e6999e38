"""`data=images`: a folder of pictures for each class, a table of paths, or IDX files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from trainer.data import cache
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.image import ImagesFeatures, choose_shape, measure_pixels
from trainer.data.columns.image_levels import fit_levels, fit_profile, range_mismatch
from trainer.data.copies import Values, hash_rows
from trainer.data.examples import LabelCells, Selection
from trainer.data.formats.pictures.decode import SUFFIXES, Pixels, Shape
from trainer.data.formats.pictures.files import Pictures
from trainer.data.formats.pictures.folders import (
    Layout,
    all_pictures,
    parts_of_folder,
    unlabelled_parts,
)
from trainer.data.formats.pictures.idx import idx_parts, idx_pictures, is_idx
from trainer.data.formats.pictures.listed import listed_pictures
from trainer.data.readers.base import DataReader, ReadContext, hashed_source
from trainer.data.readers.masks import MasksReader, has_masks
from trainer.data.sources import Source
from trainer.data.sources.arrays import InputRows
from trainer.data.splits import SPLIT_NAMES, TRAIN, held_out_split
from trainer.data.statistics.drift import refuse_drift
from trainer.errors import Problems, refuse
from trainer.schema.data import ImagesSpec
from trainer.signature import INPUTS

_Chosen = Selection[Pictures]


class ImagesReader(DataReader[ImagesSpec, Pictures, ImagesFeatures]):
    """Decodes each picture once. Copies are found by their pixels, so that comes before the fit."""

    def __init__(self, spec: ImagesSpec, context: ReadContext) -> None:
        super().__init__(spec, context)
        self._features = cast(ImagesFeatures, self.fitted.features) if self.fitted else None
        self._levels = self._features.levels if self._features else None
        self._framing = self._features.framing if self._features else context.framing
        self._decoded: dict[_Chosen, cache.HashedArray] = {}
        self._gathered: dict[_Chosen, cache.HashedArray] = {}
        self._unlabelled = self.fitted is not None and self.fitted.label is None

    def read(self, path: Path, key: str) -> Mapping[str, Pictures]:
        if path.is_dir():
            return idx_parts(path) or self._read_folder(path, key)
        if is_idx(path):
            return {TRAIN: idx_pictures(path)}
        if path.suffix.lower() in SUFFIXES:
            return {TRAIN: all_pictures(path, key, self.notices)}
        if path.suffix.lower() in (".npy", ".npz", ".safetensors"):
            raise refuse(key, f"{path} holds arrays, and no picture files. Those take data=arrays.")
        return {TRAIN: self._read_listed(path, key)}

    def label_cells(self, examples: Pictures) -> LabelCells:
        return examples.labels()

    def has_label(self, examples: Pictures) -> bool:
        return self.spec.label is not None or examples.has_labels()

    def preview(self, splits: Mapping[str, _Chosen]) -> None:
        self._refuse_idle_keys([each.examples for each in splits.values()])
        problems, found = Problems(), {}
        for key, each in splits.items():
            with problems.collect():
                found[key] = each.examples.survey(each.rows)
        problems.raise_if_any()
        if self._features:
            shape = self._features.inputs.shape
        else:
            shape = choose_shape(self.spec, found[TRAIN], self.notices)
        _check_size(sum(map(len, found.values())), shape, "data.size")
        if not self._features:
            self._levels = fit_levels(splits[TRAIN].examples, splits[TRAIN].rows)
        for each in splits.values():
            with problems.collect():
                self._decoded[each] = each.examples.store(
                    each.rows, shape, self._levels, self._framing
                )
        problems.raise_if_any()

    def compared(self, chosen: _Chosen, features: ImagesFeatures | None) -> Iterator[Values]:
        """The pixels, so that a copy is one under any name and in any lossless format."""
        yield hash_rows(self._blocks(chosen))

    def fit(self, train: _Chosen) -> ImagesFeatures:
        pixels = self._pixels(train).array
        mean, deviation = measure_pixels(pixels)
        return ImagesFeatures(
            height=pixels.shape[2],
            width=pixels.shape[3],
            mean=mean,
            deviation=deviation,
            crop=self.spec.crop,
            flip=self.spec.flip,
            column=train.examples.path_column,
            levels=self._levels,
            framing=self._framing,
            peaks=fit_profile(pixels),
        )

    def encode(
        self, chosen: _Chosen, key: str, features: ImagesFeatures, label: LabelEncoder | None
    ) -> tuple[Source, str]:
        if not self._decoded:  # a later file, which has no preview
            pictures, shape = chosen.examples, features.inputs.shape
            _check_size(len(chosen.rows), shape, key)
            pictures.survey(chosen.rows)
            self._decoded[chosen] = pictures.store(
                chosen.rows, shape, features.levels, features.framing
            )
        return hashed_source(self._pixels(chosen), chosen, label)

    def check_drift(self, chosen: _Chosen, source: Source, features: ImagesFeatures) -> None:
        mismatch = range_mismatch(chosen.examples, chosen.rows, source.arrays[INPUTS], features)
        refuse_drift(str(chosen.examples.path), mismatch, self.spec.allow_drift, self.notices)

    def open_rows(self, path: Path, key: str, features: ImagesFeatures) -> InputRows:
        pictures: Pictures
        if path.is_dir() and not idx_parts(path):
            pictures = all_pictures(path, key, self.notices)
        else:
            pictures = held_out_split(self.read(path, key), key, self.notices)
        chosen = Selection.all_of(pictures)
        source, _ = self.encode(chosen, key, features, None)
        self.check_drift(chosen, source, features)
        return InputRows(source.fields, source.take, source.origins, pictures.carried)

    def _read_folder(self, path: Path, key: str) -> Mapping[str, Pictures]:
        optional = not (self.fitted or self.context.request.required or self.spec.label)
        if (self._unlabelled or (optional and key == TRAIN)) and (
            found := unlabelled_parts(path, key, self.notices)
        ):
            self._unlabelled = True
            return found
        layout: Layout = (
            self.spec.layout if self.file_rules(key).infer_picture_layout else "plain names"
        )
        classes = (self.fitted.classes if self.fitted else None) or []
        return parts_of_folder(path, key, layout, classes, self.notices)

    def _read_listed(self, path: Path, key: str) -> Pictures:
        image, label, own = self.spec.image, self.spec.label, key in SPLIT_NAMES
        if self._features and not own:
            image = self._features.column
            label = next(iter(self.label_names), None) if image else label
        rows = self.read_table(path, key, [name for name in (image, label) if name])
        if key == TRAIN and label and (labels := rows.table.find(label)):
            self.refuse_label_in_other_role(lambda name: rows.table.find(name) is labels)
        others, rules = self.other_roles.values(), self.file_rules(key)
        return listed_pictures(rows, image, label, others=others, strict=own, rules=rules)

    def _refuse_idle_keys(self, sets: Sequence[Pictures]) -> None:
        spec, problems = self.spec, Problems()
        if not any(pictures.path_column for pictures in sets):
            for key, name in {"data.image": spec.image, "data.label": spec.label}.items():
                if name is not None:
                    problems.add(
                        key, "It names a column of a table of paths, and data.path is no table."
                    )
            problems.raise_if_any()
            self.refuse_cell_keys()
        if spec.layout != "auto" and not any(pictures.path.is_dir() for pictures in sets):
            raise refuse("data.layout", "It is for folders of pictures, and data.path is none.")

    def _pixels(self, chosen: _Chosen) -> cache.HashedArray:
        """The pictures of a split, gathered anew if copies have changed it since the preview."""

        def identity() -> object:
            held = [
                (cache.rows_digest(own.rows), each.digest) for own, each in self._decoded.items()
            ]
            return held, cache.rows_digest(chosen.rows)

        if chosen not in self._decoded and chosen not in self._gathered:
            shape = len(chosen.rows), *next(iter(self._decoded.values())).array.shape[1:]
            self._gathered[chosen] = cache.store(shape, np.uint8, self._blocks(chosen), identity)
        return (self._decoded | self._gathered)[chosen]

    def _blocks(self, wanted: _Chosen) -> Iterator[Pixels]:
        """The pictures of `wanted`, from whichever split of the preview holds each."""
        held = {own: each for own, each in self._decoded.items() if own.examples is wanted.examples}
        shape = next(iter(held.values())).array.shape[1:]
        for rows in cache.in_blocks(wanted.rows, math.prod(shape)):
            block = np.empty((len(rows), *shape), np.uint8)
            for own, stored in held.items():
                places = np.searchsorted(own.rows, rows).clip(max=len(own.rows) - 1)
                here = own.rows[places] == rows
                block[here] = stored.array[places[here]]
            yield block


def open_reader(spec: ImagesSpec, context: ReadContext) -> ImagesReader | MasksReader:
    if has_masks(spec, context):
        return MasksReader(spec, context, ImagesReader)
    for name in spec.stated_mask_keys():
        raise refuse(f"data.{name}", "It is for pictures with masks, under task=segmentation.")
    return ImagesReader(spec, context)


def _check_size(count: int, shape: Shape, key: str) -> None:
    way_out = f" There are {count:,} pictures of {' × '.join(map(str, shape))}."
    cache.check_size(count * math.prod(shape), key, way_out)
