"""Encodes a few rows of a table in microseconds, where the calls into Arrow take milliseconds.

It gives the bits and notices of `TableReader.open_rows`. A shortcut takes only the cells whose
meaning is beyond doubt. A column with any other goes to its own encoder, and a table that is
refused or has an unusual shape goes to that reader whole.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from trainer.data.cells import MISSING, Column, Table, missing_spellings, shortened
from trainer.data.columns.base import Encoded, Encoder
from trainer.data.columns.boolean import BooleanEncoder
from trainer.data.columns.category import CategoryEncoder
from trainer.data.columns.date import DateEncoder
from trainer.data.columns.embedding import EmbeddingEncoder
from trainer.data.columns.number import NumberEncoder
from trainer.data.columns.table import TableFeatures
from trainer.data.columns.vector import VectorEncoder
from trainer.data.columns.words import WordsEncoder, weigh
from trainer.data.examples import reader_of
from trainer.data.formats.tables.parquet import as_text
from trainer.data.formats.tables.reading import read_records
from trainer.data.formats.tables.records import RECORDS, Columns, as_array
from trainer.data.parsing.dates import CellReader
from trainer.data.parsing.numbers import LARGEST
from trainer.data.preprocessing import Preprocessing
from trainer.data.sources.arrays import InputRows
from trainer.errors import InputError
from trainer.schema.data import TableSpec
from trainer.schema.data.reading import DecimalMark
from trainer.signature import INPUTS

MOST_ROWS = 4
"""Too few to show drift in a column that has a shortcut, but for one of lists."""

_PATH = Path(RECORDS)
_NUMBER = r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,3})?"
_PLAIN_NUMBER = re.compile(_NUMBER)
_PLAIN_LIST = re.compile(rf"\[{_NUMBER}(?:, ?{_NUMBER})*\]")
_PLAIN_ID = re.compile(r"[!-\-/-~]+")
_ASCII_WORD = re.compile(r"[a-z0-9]+|[^ ]")
_ISO_DATE = re.compile(
    r"([0-9]{4}-[0-9]{2}-[0-9]{2})(?:[T ]([01][0-9]|2[0-3]):([0-5][0-9])"
    r"(?::([0-5][0-9](?:\.[0-9]{1,9})?))?(Z|([-+])(0[0-9]|1[0-4]):?([0-5][0-9]))?)?"
)
_EPOCH = datetime(1970, 1, 1)
_REMEMBERED = 1024
_LONGEST_REMEMBERED = 256


class _Cells(NamedTuple):
    texts: list[str]
    typed: bool = False
    """As `Column.typed`."""


class _Shortcut(NamedTuple):
    """Two quick ways with a cell, each of which may give None. Both are told if `.` is decimal."""

    inputs: Callable[[str, bool], Sequence[float] | Encoded | None] = lambda text, point: None
    """Its inputs, if its encoder would have nothing to say of it."""
    value: Callable[[str, bool], float | None] = lambda text, point: None
    """Its item of `Column.values`."""


class FewRows:
    """Encodes up to `MOST_ROWS` rows for one trained model. It is safe from several threads."""

    def __init__(self, spec: TableSpec, fitted: Preprocessing) -> None:
        features = fitted.features
        assert isinstance(features, TableFeatures)
        self._spec, self._features, self._fields = spec, features, features.fields
        self._width, self._needed = features.shape[0], set(features.names)
        self._labels = set(fitted.label.column_names if fitted.label else ())
        self._steps = [(each, span, _shortcut(each)) for each, span in features.spans()]
        # A list is never taken for a number, so its commas say nothing of the decimal mark.
        self._lists = {each.column for each in features.encoders if each.type == "vector"}
        self._blanked = set(missing_spellings(spec.missing))
        self._usual_point = spec.decimal == "auto" and features.decimal in (None, "point")
        self._names = lru_cache(_REMEMBERED)(self._find_names)

    def open_rows(self, columns: Columns, notices: list[str]) -> InputRows | None:
        """Encode the rows, or return None to leave them to the table's reader."""
        counts = {len(values) for values in columns.values()}
        if len(counts) != 1 or not 0 < (count := counts.pop()) <= MOST_ROWS:
            return None
        try:
            names, carried = self._names(tuple(columns))
            if not names:
                return None
            cells = {}
            for name, values in zip(names, columns.values(), strict=True):
                if (found := _cells_of(values, name)) is None:
                    return None
                if self._blanked:
                    found.texts[:] = ["" if text in self._blanked else text for text in found.texts]
                cells[name] = found
            inputs = np.zeros((count, self._width), np.float32)
            commas = any("," in "".join(cells[name].texts) for name in cells.keys() - self._lists)
            rows = _Rows(cells, commas, self._spec, self._features.decimal)
            notices += shortened(self._encode(rows, inputs))
        except (InputError, pa.ArrowException, UnicodeError):
            return None
        return InputRows(
            self._fields,
            lambda chosen: {INPUTS: inputs[chosen]},
            np.arange(1, count + 1),
            {name: cells[name].texts for name in carried},
        )

    def _find_names(self, given: tuple[str, ...]) -> tuple[list[str], list[str]]:
        """Have the names cleaned and matched as a file's are. Gives all, and the carried ones."""
        table = read_records(pa.table({name: ["0"] for name in given}), _PATH, "input", [])
        used = {column.name for column in self._features.locate(table)}
        labels = {found.name for name in self._labels if (found := table.find(name))}
        if used != self._needed or not labels <= self._labels or not all(map(str.strip, given)):
            return [], []
        return [*table.columns], [name for name in table.columns if name not in used | labels]

    def _encode(self, rows: "_Rows", inputs: Encoded) -> list[str]:
        remarks = []
        point = self._spec.decimal == "point" or (self._usual_point and not rows.has_commas)
        for encoder, span, shortcut in self._steps:
            texts, typed = rows.cells[encoder.column]
            found = [shortcut.inputs(text, typed or point) for text in texts]
            is_judged = len(texts) > 2 and encoder.column in self._lists
            if not (is_judged or any(each is None for each in found)):
                inputs[:, span] = found
                continue
            column = rows.table.columns[encoder.column]
            values = [shortcut.value(text, typed or point) for text in texts]
            if None not in values:
                column = replace(column, values=np.array(values, np.float64))
            if remark := encoder.encode(column, rows.reader, inputs.T[span]):
                remarks.append(remark)
            if encoder.mismatch(column, rows.reader, self._spec.time is not None):
                raise InputError
        return remarks


@dataclass
class _Rows:
    """The cells of one call, and on demand the `Table` that an encoder takes."""

    cells: dict[str, _Cells]
    has_commas: bool
    spec: TableSpec
    usual_mark: DecimalMark | None

    @cached_property
    def table(self) -> Table:
        lines = np.arange(1, len(next(iter(self.cells.values())).texts) + 1)
        columns = {
            name: Column(_PATH, name, pa.array(texts, pa.string()), lines, "row", typed=typed)
            for name, (texts, typed) in self.cells.items()
        }
        return Table(_PATH, columns, lines, commas_in_cells=self.has_commas)

    @cached_property
    def reader(self) -> CellReader:
        reader = CellReader(
            self.table, self.spec.decimal, self.spec.date_order, self.spec.time_zone
        )
        return reader.following(self.usual_mark)


def _cells_of(values: Any, name: str) -> _Cells | None:
    """Spell a column as `read_records` does. None for a type that is more than its text."""
    if type(values) is list and len(kinds := set(map(type, values)) - {type(None)}) <= 1:
        kind = kinds.pop() if kinds else str
        if kind is str:
            texts = [(text or "").strip(" ") for text in values]
            if all(text.isprintable() for text in texts):  # so it has no other kind of space
                return _Cells(texts)
        elif kind is int or kind is bool:
            return _Cells(["" if value is None else str(value).lower() for value in values])
        elif kind is float and all(not v or v != v or 1e-4 <= abs(v) < 1e10 for v in values):
            texts = ["" if v is None or v != v else repr(v).removesuffix(".0") for v in values]
            return _Cells(texts, typed=any(texts))
    kind = (array := as_array(values, name)).type
    is_binary = "binary" in str(kind)
    if is_binary or types.is_struct(kind) or types.is_duration(kind):
        return None
    texts = pc.utf8_trim_whitespace(as_text(array, False).fill_null("")).to_pylist()
    return _Cells(texts, typed=types.is_floating(kind) or types.is_decimal(kind))


def _shortcut(encoder: Encoder) -> _Shortcut:
    match encoder:
        case NumberEncoder(notation=None):
            return _for_numbers(encoder)
        case CategoryEncoder() | BooleanEncoder():
            return _remembering(encoder)
        case EmbeddingEncoder():
            return _for_ids(encoder)
        case DateEncoder():
            return _Shortcut(value=lambda text, _: _seconds(text, encoder))
        case VectorEncoder():
            return _for_vectors(encoder)
        case WordsEncoder():
            return _for_words(encoder)
    return _Shortcut()


def _for_numbers(encoder: NumberEncoder) -> _Shortcut:
    standardized, (low, high) = _standardizer(encoder), encoder.bounds or (-LARGEST, LARGEST)
    low = max(low, -LARGEST if encoder.codes_below is None else encoder.codes_below)
    flag = [0.0] * encoder.flags_missing
    if_missing = [standardized(encoder.fill), 1.0] if encoder.flags_missing else None

    def value(text: str, point: bool) -> float | None:
        if _PLAIN_NUMBER.fullmatch(text) and (point or "." not in text):
            return number if abs(number := float(text) + 0.0) <= LARGEST else None
        return np.nan if text in MISSING else None

    def inputs(text: str, point: bool) -> list[float] | None:
        if (number := value(text, point)) is not None and low <= number <= high:
            return [standardized(number), *flag]
        return if_missing if text in MISSING else None

    return _Shortcut(inputs, value)


def _standardizer(encoder: NumberEncoder) -> Callable[[float], float]:
    """`NumberEncoder.standardized`, for one number that is not missing."""
    mean, scale, (low, high) = encoder.mean, encoder.scale, encoder.bounds or (-np.inf, np.inf)
    knots, places = np.transpose(encoder.knots).copy() if encoder.knots else ((), ())

    def standardized(number: float) -> float:
        number = low if number < low else high if number > high else number
        return ((float(np.interp(number, knots, places)) if len(knots) else number) - mean) / scale

    return standardized


def _for_vectors(encoder: VectorEncoder) -> _Shortcut:
    elements, flag = list(map(_standardizer, encoder.elements)), [0.0] * encoder.flags_missing

    def inputs(text: str, _: bool) -> list[float] | None:
        numbers = list(map(float, text[1:-1].split(","))) if _PLAIN_LIST.fullmatch(text) else []
        if len(numbers) != len(elements) or max(map(abs, numbers)) > LARGEST:
            return None
        return [*(each(number) for each, number in zip(elements, numbers, strict=True)), *flag]

    return _Shortcut(inputs)


def _for_words(encoder: WordsEncoder) -> _Shortcut:
    index, weights = {term: at for at, term in enumerate(encoder.terms)}, np.array(encoder.weights)

    def inputs(text: str, _: bool) -> Encoded | None:
        if not (text.isascii() and text.isprintable()) or len(text) > encoder.characters:
            return None
        words = [] if text in MISSING else _ASCII_WORD.findall(text.lower())
        out = np.zeros(len(weights), np.float32)
        return out if weigh(words, index, weights, out) or not words else None

    return _Shortcut(inputs)


def _remembering(encoder: Encoder) -> _Shortcut:
    """For a kind whose cells repeat, and are read alone: remember what the encoder gave."""

    @lru_cache(_REMEMBERED)
    def encoded(text: str) -> Encoded | None:
        column = Column(_PATH, encoder.column, pa.array([text]), np.ones(1, np.int64))
        out = np.zeros((encoder.width, 1), np.float32)
        return None if encoder.encode(column, reader_of(column), out) else out[:, 0]

    return _Shortcut(lambda text, _: encoded(text) if len(text) <= _LONGEST_REMEMBERED else None)


def _for_ids(encoder: EmbeddingEncoder) -> _Shortcut:
    @lru_cache(1)
    def rows() -> dict[str, int]:
        return {text: row for row, text in enumerate(encoder.ids.split("\n"), start=1)}

    def value(text: str, _: bool) -> float | None:
        if text in MISSING:
            return rows().get(text, rows().get("", 0))
        if "e+" in text or not _PLAIN_ID.fullmatch(text.replace(" ", "")):
            return None
        return rows().get(text, None if encoder.any_spelling else 0)

    return _Shortcut(lambda text, _: [row] if (row := value(text, True)) else None, value)


def _seconds(text: str, encoder: DateEncoder) -> float | None:
    """Parse an ISO date that has a zone just if the training dates had."""
    if not (match := _ISO_DATE.fullmatch(text)):
        return np.nan if text in MISSING else None
    day, hour, minute, second, zone, sign, zone_hour, zone_minute = match.groups("0")
    if encoder.zones is not None and (zone != "0") != (encoder.zones != "none"):
        return None
    try:
        midnight = (datetime.fromisoformat(day) - _EPOCH).total_seconds()
    except ValueError:
        return None
    offset = (60 * int(zone_hour) + int(zone_minute)) * (-1 if sign == "-" else 1)
    return midnight + (int(hour) * 60 + int(minute) - offset) * 60 + float(second)
