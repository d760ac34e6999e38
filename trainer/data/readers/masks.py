"""`data=images` where the label of a picture is its mask."""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from trainer.data import cache
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.image import ImagesFeatures, check_crop, choose_size
from trainer.data.columns.mask import MaskLabel
from trainer.data.columns.mask_fitting import fit_masks, tally_mask
from trainer.data.copies import Values, join_groups
from trainer.data.examples import LabelCells, Selection
from trainer.data.formats.pictures.decode import SUFFIXES, Pixels
from trainer.data.formats.pictures.files import Pictures
from trainer.data.formats.pictures.folders import all_pictures
from trainer.data.formats.pictures.layout import AS_CLASSES
from trainer.data.formats.pictures.listed import listed_pictures
from trainer.data.formats.pictures.mask_pairs import (
    MaskedPictures,
    holds_masks,
    pairs_in_folder,
    pairs_in_table,
    pictures_column,
    without_masks,
)
from trainer.data.formats.pictures.mask_placing import MaskPlacer, resized
from trainer.data.holdout import Shares
from trainer.data.readers.base import DataReader, ReadContext
from trainer.data.sources import Arrays, Source
from trainer.data.sources.arrays import ArraySource, InputRows
from trainer.data.sources.augmented import Augmentation, AugmentedSource
from trainer.data.splits import SPLIT_NAMES, TRAIN
from trainer.errors import InputError, refuse
from trainer.schema.data import ImagesSpec
from trainer.signature import OWN_MASK, SIZE, TARGET
from trainer.wording import listing

_LONGEST_AUTO_SIDE = 256
_KIND = "segmentation"
_FEWEST_CASES = 10
"""Fewer folders are more likely kinds of pictures, or their sources, than patients or videos."""

_Chosen = Selection[MaskedPictures]
_OpenPictures = Callable[[ImagesSpec, ReadContext], DataReader[ImagesSpec, Any, ImagesFeatures]]


def has_masks(spec: ImagesSpec, context: ReadContext) -> bool:
    """Whether the run is one of segmentation: a trained one, or by its task, keys or files."""
    request = context.request
    if context.fitted:
        return context.fitted.label_kind == _KIND
    if request.kind != "auto" or not request.required or spec.layout != "auto":
        return request.kind == _KIND
    return spec.path is not None and holds_masks(Path(spec.path), spec.image, spec.label, spec)


class MasksReader(DataReader[ImagesSpec, MaskedPictures, ImagesFeatures]):
    """Reads the masks, and leaves their pictures to the reader of any pictures."""

    def __init__(self, spec: ImagesSpec, context: ReadContext, pictures: _OpenPictures) -> None:
        super().__init__(spec, context)
        self._open_pictures, self._size = pictures, spec.size
        self._placers: dict[MaskedPictures, MaskPlacer] = {}
        self._plain: dict[_Chosen, Source] = {}

    def read(self, path: Path, key: str) -> Mapping[str, MaskedPictures]:
        spec, own = self.spec, key in SPLIT_NAMES
        if spec.layout != "auto":
            raise refuse("data.layout", "It is for folders of classes, and these are of masks.")
        if self.context.framing:
            reason = "A pretrained model cannot predict masks. Leave it out, to train a unet."
            raise refuse("model.name", reason)
        if path.is_dir():
            names = spec.image, spec.label
            if key != TRAIN and not (any(names) and holds_masks(path, *names)):
                names = None, None
            with self._unless_classes(key):
                return pairs_in_folder(path, key, *names, self.notices)
        if path.suffix.lower() in SUFFIXES:
            raise refuse(key, f"{path} is one picture. Name the folder that has its mask too.")
        image, label = spec.image, spec.label
        if self.fitted and not own:
            image = cast(ImagesFeatures, self.fitted.features).column
            label = cast(MaskLabel, self.fitted.label).column
        rows = self.read_table(path, key, [name for name in (image, label) if name])
        image, label = (n if n and (own or rows.has_column(n)) else None for n in (image, label))
        return {TRAIN: pairs_in_table(rows, image, label)}

    @contextmanager
    def _unless_classes(self, key: str) -> Iterator[None]:
        """Add the way out to a refusal, if only its files made a folder one of masks."""
        try:
            yield
        except InputError as error:
            spec, is_inferred = self.spec, self.context.request.kind == "auto" and not self.fitted
            is_stated = spec.label or spec.stated_mask_keys()
            if key != TRAIN or not is_inferred or is_stated or not Path(str(spec.path)).is_dir():
                raise
            *others, last = error.problems
            reason = f"{last.reason}\ndata.path was taken for pictures with masks. {AS_CLASSES}"
            raise InputError(*others, replace(last, reason=reason)) from None

    def label_cells(self, examples: MaskedPictures) -> LabelCells:
        raise NotImplementedError("a mask is no cell")

    def fit_label(self, examples: MaskedPictures) -> tuple[LabelEncoder, str]:
        if (name := examples.mask_column) and examples.listed_in:
            find = examples.listed_in.table.find
            self.refuse_label_in_other_role(lambda other: find(other) is find(name))
        tallies = examples.read_masks(lambda _, path: tally_mask(path), examples.with_mask)
        with self._unless_classes(TRAIN):
            label = fit_masks(tallies, self.spec, self.notices)
        return label.model_copy(update={"column": examples.mask_column}), examples.reason

    def select(self, examples: MaskedPictures, label: LabelEncoder | None) -> _Chosen:
        if examples.listed_in and len(examples.with_mask) < len(examples):
            column, _ = examples.column(str(examples.mask_column), "data.label")
            self.report_unlabelled(column, np.flatnonzero(~column.present()))
        with self._unless_classes(TRAIN):
            self._placers[examples] = MaskPlacer(examples, self.notices)
        return Selection(examples, examples.with_mask)

    def hold_out(
        self, whole: _Chosen, label: LabelEncoder | None, shares: Shares
    ) -> dict[str, _Chosen]:
        """Hold out whole folders if there are many, as a scan's slices are near copies."""
        folders = [str(whole.examples.files[row].parent) for row in whole.rows]
        names, cases = np.unique(folders, return_inverse=True)
        if (
            any(shares)
            and not whole.examples.listed_in
            and _FEWEST_CASES <= len(names) < len(cases)
        ):
            if whole.copies is None:  # the first of two calls, if there are copies
                self.notices.append(
                    f"The pictures of each of the {len(names):,} folders stay in one split, as "
                    "they may be of one case. To split otherwise, list them in a table."
                )
            copies = cases if whole.copies is None else join_groups(cases, whole.copies)
            whole = replace(whole, copies=copies)
        return super().hold_out(whole, label, shares)

    @cached_property
    def _pictures(self) -> DataReader[ImagesSpec, Any, ImagesFeatures]:
        # The model would shift and mirror the picture alone.
        own = {"size": self._size, "crop": 0, "flip": False, "image": None, "label": None}
        return self._open_pictures(self.spec.model_copy(update=own), self.context)

    def preview(self, splits: Mapping[str, _Chosen]) -> None:
        if self._size == "auto" and not self.fitted:
            found = splits[TRAIN].examples.survey(splits[TRAIN].rows)
            self._size = list(choose_size(found, _LONGEST_AUTO_SIDE, self.notices))
        self._pictures.preview(splits)

    def compared(self, chosen: _Chosen, features: ImagesFeatures | None) -> Iterator[Values]:
        return self._pictures.compared(chosen, features)

    def fit(self, train: _Chosen) -> ImagesFeatures:
        features = self._pictures.fit(train)
        check_crop(self.spec.crop, features.height, features.width)
        return features

    def encode(
        self, chosen: _Chosen, key: str, features: ImagesFeatures, label: LabelEncoder | None
    ) -> tuple[Source, str]:
        assert isinstance(label, MaskLabel)
        if features.framing:
            raise refuse("data.resize", "The source run crops its pictures. Set it to stretch.")
        pictures, digest = self._pictures.encode(chosen, key, features, None)
        is_scored = key != TRAIN or chosen.folds is not None
        with self._unless_classes(key):
            masks, own = self._masks(chosen, label, (features.height, features.width), is_scored)
        source: Source = ArraySource(pictures.arrays | masks, chosen.origins)
        source.files = np.array(chosen.examples.names(chosen.rows), object)
        self._plain[chosen], spec = source, self.spec
        augmentation = Augmentation(spec.crop, spec.flip, spec.rotate, spec.zoom, spec.jitter)
        if key == TRAIN and any(astuple(augmentation)):
            source = AugmentedSource(source, augmentation)
        return source, hashlib.sha256(digest.encode() + own).hexdigest()

    def _masks(
        self, chosen: _Chosen, label: MaskLabel, shape: tuple[int, int], is_scored: bool
    ) -> tuple[Arrays, bytes]:
        """The fields that come from masks, and a hash of their classes."""
        placer, count = self._placers[chosen.examples], len(chosen.rows)

        def read(row: int, path: Path) -> tuple[bytes, bytes]:
            classes = placer.placed(row, label.classes_in(path)).tobytes()
            return zlib.compress(classes), hashlib.sha256(classes).digest()

        packed, hashes = zip(*chosen.examples.read_masks(read, chosen.rows), strict=True)
        sizes = placer.sizes(chosen.rows)
        digest = hashlib.sha256(b"".join([sizes.astype("<i8").tobytes(), *hashes])).digest()

        def stored(name: str, each: tuple[int, ...], make: Callable[[int], Pixels]) -> Pixels:
            cache.check_size(count * math.prod(each), "data.size")
            identity = name, digest, zlib.ZLIB_RUNTIME_VERSION
            rows = map(make, range(count))
            return cache.store((count, *each), np.uint8, rows, lambda: identity).array

        def target(at: int) -> Pixels:
            classes = np.frombuffer(zlib.decompress(packed[at]), np.uint8)
            return resized(classes.reshape(sizes[at]), shape)

        def padded(at: int) -> Pixels:
            return np.frombuffer(packed[at].ljust(longest, b"\0"), np.uint8)

        longest = max(map(len, packed))
        fields: Arrays = {TARGET: stored(TARGET, shape, target), SIZE: sizes}
        if is_scored:
            fields[OWN_MASK] = stored(OWN_MASK, (longest,), padded)
        return fields, digest

    def count_classes(self, train: _Chosen, source: Source, label: LabelEncoder) -> list[int]:
        names = cast(MaskLabel, label).classes
        tallies = (np.bincount(mask.ravel(), minlength=256) for mask in source.arrays[TARGET])
        counts: list[int] = sum(tallies, np.zeros(256, np.int64))[: len(names)].tolist()
        if absent := [name for name, count in zip(names, counts, strict=True) if not count]:
            self.notices.append(f"No training pixel, at data.size, is of: {listing(absent)}.")
        return counts

    def check_drift(self, chosen: _Chosen, source: Source, features: ImagesFeatures) -> None:
        self._pictures.check_drift(chosen, self._plain[chosen], features)

    def open_rows(self, path: Path, key: str, features: ImagesFeatures) -> InputRows:
        pictures = self._to_predict(path, key, features.column)
        chosen = Selection.all_of(pictures)
        pixels, _ = self._pictures.encode(chosen, key, features, None)
        self._pictures.check_drift(chosen, pixels, features)
        sizes = {SIZE: pictures.survey(chosen.rows)[:, 1:]}
        source = ArraySource(pixels.arrays | sizes, chosen.origins)
        rows = InputRows(source.fields, source.take, source.origins, pictures.carried)
        rows.files = np.array(pictures.carried[pictures.path_column or "path"], object)
        return rows

    def _to_predict(self, path: Path, key: str, column: str | None) -> Pictures:
        if self.context.records is None:
            if path.is_dir():
                return without_masks(path, key, self.spec.image, self.spec.label, self.notices)
            if path.suffix.lower() in SUFFIXES:
                return all_pictures(path, key, self.notices)
        rows = self.read_table(path, key, [column] if column else [])
        if not (column and rows.has_column(column)):
            column = pictures_column(rows.table)
        return listed_pictures(
            rows, column, None, others=(), strict=False, rules=self.file_rules(key)
        )
