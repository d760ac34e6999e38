"""IDX files, as MNIST and its successors come."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import PIL
from PIL import Image

from trainer.data import cache
from trainer.data.cells import Indices
from trainer.data.examples import LabelCells
from trainer.data.formats.pictures.decode import MAX_PIXELS, Pixels, Shape, fitted_to
from trainer.data.formats.pictures.deep import Levels
from trainer.data.formats.pictures.files import Pictures
from trainer.data.formats.pictures.framing import Framing
from trainer.data.formats.stored_array import StoredArray
from trainer.data.formats.unpack import is_packed, open_unpacked, reading, unpacked_name
from trainer.data.memory import check_examples
from trainer.data.splits import SPLIT_WORDS, TRAIN
from trainer.errors import refuse
from trainer.wording import listing

_NAME = re.compile(r"(?i)(?P<stem>.*)images[-.]idx[34]-ubyte(\.(gz|bz2|xz|zst))?")
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: Path) -> bool:
    return unpacked_name(path.name).lower().endswith("-ubyte")


class IdxPictures(Pictures):
    """The pictures of one IDX file."""

    def __init__(self, pixels: StoredArray) -> None:
        self.path, self.pixels, self.labels = pixels.path, pixels, self._labels

    @cached_property
    def carried(self) -> dict[str, list[str]]:  # type: ignore[override]
        return {"index": [str(row) for row in range(len(self))]}

    @property
    def shape(self) -> Shape:
        _, height, width, channels, *_ = (*self.pixels.shape, 1)
        return channels, height, width

    def __len__(self) -> int:
        return self.pixels.shape[0]

    def has_labels(self) -> bool:
        return bool(self._label_files())

    def _label_files(self) -> list[Path]:
        if not (match := _NAME.fullmatch(self.path.name)):
            return []
        stem = re.escape(match["stem"])
        name = re.compile(rf"(?i){stem}labels[-.]idx1-ubyte(\.(gz|bz2|xz|zst))?")
        return sorted(file for file in self.path.parent.iterdir() if name.fullmatch(file.name))

    def _labels(self) -> LabelCells:
        if not (files := self._label_files()):
            raise refuse(
                str(self.path),
                "Its labels are missing. Beside NAME-images-idx3-ubyte there must be a "
                "NAME-labels-idx1-ubyte, gzipped or not.",
            )
        labels = _open(files[0])
        if labels.shape != (len(self),):
            reason = f"It has shape {list(labels.shape)}, for {len(self):,} pictures."
            raise refuse(str(labels), reason)
        return LabelCells.of_array(labels.path, labels.read(), "IDX labels are classes")

    def survey(self, rows: Indices) -> Indices:
        return np.broadcast_to(self.shape, (len(rows), 3))

    def store(
        self, rows: Indices, shape: Shape, levels: Levels | None, framing: Framing | None = None
    ) -> cache.HashedArray:
        def identity() -> object:
            return PIL.__version__, framing, self.pixels.digest, cache.rows_digest(rows)

        blocks = self._decoded(rows, shape, framing)
        return cache.store((len(rows), *shape), np.uint8, blocks, identity)

    def _decoded(self, rows: Indices, shape: Shape, framing: Framing | None) -> Iterator[Pixels]:
        for block in cache.in_blocks(rows, int(max(np.prod(shape), np.prod(self.shape)))):
            pictures = self.pixels.read(block)
            if shape != self.shape or framing:
                pictures = pictures.reshape(pictures.shape[: 3 if self.shape[0] == 1 else 4])
                yield np.stack(
                    [fitted_to(Image.fromarray(one), shape, framing) for one in pictures]
                )
            else:
                yield np.moveaxis(pictures.reshape(*pictures.shape[:3], -1), 3, 1)


def idx_pictures(path: Path) -> IdxPictures:
    """Open an IDX file of pictures."""
    pixels = _open(path)
    shape = pixels.shape
    if pixels.dtype != np.uint8 or len(shape) < 3 or shape[3:] not in ((), (1,), (3,)):
        raise refuse(
            str(path),
            f"It holds {pixels.dtype.name} of shape {list(shape)}, and no pictures. Name the file "
            "of images, or its folder.",
        )
    if not pixels.nbytes:
        raise refuse(str(path), "It holds no pictures.")
    if shape[1] * shape[2] > MAX_PIXELS:
        raise refuse(str(path), f"Its pictures have more than {MAX_PIXELS:,} pixels, the limit.")
    cache.check_size(pixels.nbytes, str(path))
    check_examples(shape[0], path)
    return IdxPictures(pixels)


def idx_parts(folder: Path) -> dict[str, IdxPictures]:
    """Open a folder's IDX pictures, by split. Empty if it has none."""
    found: dict[str, dict[str, Path]] = defaultdict(dict)
    with reading(str(folder)):
        files = sorted(folder.iterdir())
    for file in files:
        if (match := _NAME.fullmatch(file.name)) and file.name[0] != "." and file.is_file():
            words = re.split(r"[-_.]", match["stem"].lower())
            part = next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), TRAIN)
            found[part].setdefault(match["stem"], file)  # an unpacked copy sorts first
    for alike in found.values():
        if len(alike) > 1:
            names = listing([file.name for file in alike.values()])
            raise refuse(str(folder), f"It has several sets of pictures. Name one: {names}.")
    return {part: idx_pictures(file) for part, alike in found.items() for file in alike.values()}


def _open(path: Path) -> StoredArray:
    with reading(str(path)), open_unpacked(path) as stream:
        try:
            zero, kind, axes = struct.unpack(">HBB", stream.read(4))
            if zero or kind not in _TYPES:
                raise ValueError("it does not begin as an IDX file does")
            shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
        except struct.error:
            raise EOFError("it ends within its header") from None
        unpack = partial(open_unpacked, path) if is_packed(path) else None
        return StoredArray(path, shape, np.dtype(_TYPES[kind]), 4 + 4 * axes, unpack=unpack)
