"""A table's column of paths to pictures, whose pixels are inputs beside the other columns'."""

import math
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.cells import Column, evenly
from trainer.data.columns.base import EMPTY, Encoded, Encoder, Fitting, LeftOut
from trainer.data.columns.image import ImagesFeatures, measure_pixels, usual_size
from trainer.data.columns.image_levels import fit_levels, fit_profile, range_mismatch
from trainer.data.formats.pictures.listed import pictures_in_column
from trainer.data.parsing.dates import CellReader
from trainer.signature import Block

_LONGEST_AUTO_SIDE = 64
_PICTURES_FITTED = 500


class PicturesEncoder(Encoder):
    """A picture's standardized pixels, channel after channel, and then a flag for "missing"."""

    title: ClassVar[str] = "image"
    type: Literal["image"] = "image"
    column: str
    pictures: ImagesFeatures

    @property
    def blocks(self) -> list[Block]:
        shape = self.pictures.inputs.shape
        return [Block("image", math.prod(shape), shape=shape), Block("flag", 1)]

    def read(self, column: Column, reader: CellReader) -> NDArray[Any] | None:
        """Decode every row's picture. A row that has none gets another's, which is not used."""
        if column.values is not None or not (present := column.present()).any():
            return column.values
        shape = self.pictures.inputs.shape
        cache.check_size(4 * len(present) * math.prod(shape), "data.image_size")
        rows = np.where(present, np.arange(len(present)), present.argmax())
        return pictures_in_column(column, reader).store(rows, shape, self.pictures.levels).array

    def encode(self, column: Column, reader: CellReader, out: Encoded) -> str | None:
        pixels, present = self.read(column, reader), column.present()
        mean, deviation = np.array([self.pictures.mean, self.pictures.deviation])[..., None, None]
        for rows in cache.in_blocks(np.flatnonzero(present), 8 * self.width):
            assert pixels is not None
            out[:-1, rows] = ((pixels[rows] / 255 - mean) / deviation).reshape(len(rows), -1).T
        out[-1] = ~present
        return None

    def mismatch(self, column: Column, reader: CellReader, series: bool) -> str | None:
        if not len(rows := evenly(np.flatnonzero(column.present()), _PICTURES_FITTED)):
            return None
        files, fitted = pictures_in_column(column, reader), self.pictures
        pixels = files.store(rows, fitted.inputs.shape, fitted.levels).array
        return range_mismatch(files, rows, pixels, fitted)

    def show(self, inputs: Encoded) -> str:
        return "" if inputs[-1] else "(picture)"

    def detail(self) -> str:
        return f" ({' × '.join(map(str, self.pictures.inputs.shape))})"

    def leak_views(self, inputs: Encoded) -> list[NDArray[Any]]:
        return [inputs[:, -1]]


def suits(column: Column, fitting: Fitting) -> bool:
    """Suits no column unless declared: pictures slow a run, and are needed again to predict."""
    return False


def fit(column: Column, fitting: Fitting, declared: bool) -> PicturesEncoder | LeftOut:
    rows = evenly(fitting.rows[column.present()[fitting.rows]], _PICTURES_FITTED)
    if not len(rows):
        return EMPTY
    files = pictures_in_column(column, fitting.reader)
    found, levels, side = files.survey(rows), fit_levels(files, rows), fitting.image_size
    height, width = (side, side) if side else usual_size(found, _LONGEST_AUTO_SIDE)
    pixels = files.store(rows, (int(found[:, 0].max()), height, width), levels).array
    mean, deviation = measure_pixels(pixels)
    pictures = ImagesFeatures(
        height=height,
        width=width,
        mean=mean,
        deviation=deviation,
        levels=levels,
        peaks=fit_profile(pixels),
    )
    return PicturesEncoder(column=column.name, pictures=pictures)
