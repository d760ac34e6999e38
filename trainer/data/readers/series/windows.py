"""Cuts series into examples: a history, and the horizon that follows it."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from trainer.data.cells import Floats, Indices
from trainer.data.columns.series import Scale, SeriesFeatures
from trainer.data.readers.series.panel import Series
from trainer.data.sources import Arrays, Rows, Source
from trainer.signature import INPUTS, SCALE, TARGET, Field

_DIGITS = 6


class Stretch(NamedTuple):
    """The part of a series that a split may see."""

    series: Series
    scale: Scale
    values: Floats
    """From the series' start. Nothing later can reach an example."""
    origins: Indices
    """The places in `values` at which a horizon begins."""


def usable(values: Floats, origins: range, features: SeriesFeatures) -> Indices:
    """Those of `origins` that have a value in their history, and one in their horizon."""
    seen = np.concatenate([[0], np.cumsum(~np.isnan(values))])
    places = np.arange(max(origins.start, 1), min(origins.stop, len(values)))
    before = seen[np.maximum(places - features.context, 0)]
    after = seen[np.minimum(places + features.horizon, len(values))]
    return places[(before < seen[places]) & (seen[places] < after)]


class Windows(Source):
    """Overlapping examples, with each value held once. Their `origins` are steps."""

    def __init__(self, stretches: Sequence[Stretch], features: SeriesFeatures) -> None:
        self.stretches, self.features, self.rows_per_answer = stretches, features, features.horizon
        # No window reaches across the margin into another series.
        margin = np.full(max(features.context, features.horizon), np.nan, np.float32)
        scaled = [
            ((each.values - each.scale.mean) / each.scale.deviation).astype(np.float32)
            for each in stretches
        ]
        self._values = np.concatenate([margin, *(p for own in scaled for p in (own, margin))])
        starts = np.cumsum([len(margin), *(len(own) + len(margin) for own in scaled[:-1])])
        self._owners = np.repeat(np.arange(len(scaled)), [len(e.origins) for e in stretches])
        places = np.concatenate([each.origins for each in stretches])
        self._places = places + starts[self._owners]
        self.origins = places + np.array([each.series.start for each in stretches])[self._owners]
        self._scales = np.array([each.scale for each in stretches])
        names = zip(*(each.series.name for each in stretches), strict=True)
        self.spread_texts = dict(zip([*features.groups, "series"], names, strict=True))

    @cached_property
    def fields(self) -> dict[str, Field]:
        target = Field((self.features.horizon,), "float32")
        return self.features.fields | {TARGET: target, SCALE: Field((3,), "float32")}

    @property
    def arrays(self) -> Arrays:
        return {}

    @property
    def digest(self) -> str:
        content = hashlib.sha256(repr([each.series.name for each in self.stretches]).encode())
        for array in (np.nan_to_num(self._values, nan=np.inf), self._places, self.origins):
            content.update(array.data)
        return content.hexdigest()

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        context, places = self.features.context, self._places[rows]
        histories = sliding_window_view(self._values, context)[places - context]
        known = ~np.isnan(histories)
        if len(gappy := np.flatnonzero(~known.all(axis=1))):
            latest = np.maximum.accumulate(known[gappy] * np.arange(context), axis=1)
            histories[gappy] = np.nan_to_num(np.take_along_axis(histories[gappy], latest, 1))
        return {
            INPUTS: np.stack([histories, known], axis=1, dtype=np.float32),
            TARGET: sliding_window_view(self._values, self.features.horizon)[places],
            SCALE: self._scales[self._owners[rows]].astype(np.float32),
        }

    def in_own_units(self, rows: Indices, standardized: NDArray[Any]) -> Floats:
        """Undo the scaling of some examples' numbers, and keep the digits that float32 held."""
        mean, deviation, _ = self._scales[self._owners[rows]].T[..., None]
        power = 10.0 ** np.maximum(_DIGITS - np.floor(np.log10(deviation)), 0)
        return np.asarray(((standardized * deviation + mean) * power).round() / power + 0.0)

    def stretch_of(self, row: int) -> Stretch:
        return self.stretches[int(self._owners[row])]

    def last_rows(self) -> Indices:
        """Each series' latest example."""
        return np.flatnonzero(np.diff(self._owners, append=-1))


class ForecastRows:
    """Turns the answers of `Windows` into a row for each step, with its series and its time."""

    def __init__(
        self, windows: Windows, with_truth: bool, kinds: Sequence[pa.DataType] = ()
    ) -> None:
        """`kinds` are the types of the groups and the time, if the rows came with types."""
        self._windows, self._with_truth, self._kinds = windows, with_truth, kinds

    def __call__(self, rows: Indices, answers: Mapping[str, Any]) -> dict[str, Any]:
        windows, features = self._windows, self._windows.features
        ahead = np.arange(features.horizon)
        series = [windows.stretch_of(row).series for row in rows.tolist()]
        own: dict[str, Any] = {"step": np.tile(ahead + 1, len(rows))}
        truth = {"true": windows.take(rows)[TARGET]} if self._with_truth else {}
        for name, numbers in {**truth, **answers}.items():
            values = windows.in_own_units(rows, numbers).ravel()
            own[name] = pa.array(values, from_pandas=True).to_pylist()  # None for NaN
        columns: dict[str, list[Any]] = {name: [] for name in features.answer_keys(own)}
        for each, origin in zip(series, windows.origins[rows].tolist(), strict=True):
            cells = [
                *([part] * len(ahead) for part in each.name),
                each.calendar.spell(origin + ahead),
            ]
            for column, more in zip(columns.values(), cells, strict=True):
                column += more
        *groups, _, time = columns
        for name, kind in zip([*groups, time], self._kinds, strict=False):
            # Text will do where a type cannot hold the value, as a date's cannot hold a month.
            with suppress(pa.ArrowException, OverflowError):
                columns[name] = pa.array(columns[name]).cast(kind).to_pylist()
        return columns | own
