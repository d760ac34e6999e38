"""Tells each column's kind, and fits its encoder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from trainer.data.drift import Profile
from trainer.data.outliers import fit_codes_below, without_codes
from trainer.data.spelling import name_key, natural_key
from trainer.data.table.categories import (
    common_missing_words,
    count_values,
    declaring,
    merge_spellings,
)
from trainer.data.table.cells import Column, Floats, Indices, Table, evenly
from trainer.data.table.codes import are_codes
from trainer.data.table.date_encoder import DateEncoder
from trainer.data.table.dates import SERIAL, CellReader, is_date
from trainer.data.table.durations import Duration, is_duration
from trainer.data.table.encoders import MAX_CATEGORIES, CategoryEncoder, NumberEncoder
from trainer.data.table.features import ColumnEncoder
from trainer.data.table.holdout import read_times
from trainer.data.table.remarks import raise_the_first, the_first
from trainer.data.table.truth import BooleanEncoder, is_boolean, read_truth
from trainer.data.table.units import Notation, fit_notation, read_numbers
from trainer.data.table.vectors import VectorEncoder, is_vector
from trainer.data.table.words import WordsEncoder
from trainer.data.table.zones import on_training_clock, stated_zones
from trainer.errors import Problems, refuse
from trainer.schema.data.table import ColumnKind
from trainer.wording import quoted

_FEW_VALUES = 20
_ROWS_COUNTED = 100_000
_WORDS_IN_TEXT = 2.5
_IDENTIFIER_NAME = re.compile(r"(?i:(.*[ _.-])?id|index|row|unnamed: 0|column_1)|.*[a-z]I[dD]")
_DATE_NAME = re.compile(
    r"(?i:(?<![a-z])(dates?|datum|fecha|day|dt|datetime|timestamp|dob|when)(?![a-z])|_(at|on)$"
    r"|(birth|dte)day|(birth|start|end|due|order|ship|sale)date)|[a-z]Da(te|y)(?![a-z])"
)
_AMOUNT_NAME = re.compile(r"(?i)(per|to)[ _-]?da(te|y)|/ ?day|\d[ _-]?day")
# A spreadsheet counts days from 1900. These are the years 1927 to 2064.
_SERIAL_DAYS = (10_000, 60_000)
_RECENT_DAYS = (36_526, 47_483)  # the years 2000 to 2029
# Scripts that put no spaces between words, which are about two characters long.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{2}"


@dataclass(frozen=True)
class _LeftOut:
    reason: str | None
    """None if the user asked for it."""
    identifier: bool = False


_EMPTY = _LeftOut("it is empty in the training rows")
_BEYOND_TRAINING = "under data.time, its later values lie beyond all that training sees"


def fit_encoders(
    table: Table,
    columns: Sequence[Column],
    reader: CellReader,
    *,
    rows: Indices,
    kinds: Mapping[str, ColumnKind],
    normalize: bool,
    notices: list[str],
    time: Column | None = None,
) -> tuple[list[ColumnEncoder], list[str]]:
    """Encoders for the useful `columns`, fitted on `rows` alone; and the identifiers.

    `time` is the column by which later rows are held out.
    """
    problems, encoders, identifiers = Problems(), [], []
    fitter = _Fitter(reader, rows, normalize, time, remarks=[])
    for column in columns:
        with problems.collect():
            fitted = fitter.fit(column, kinds.get(column.name))
            if not isinstance(fitted, _LeftOut):
                encoders.append(fitted)
                continue
            if fitted.identifier:
                identifiers.append(column.name)
            if fitted.reason:
                fitter.remarks.append(f"Column {quoted(column.name)} is left out: {fitted.reason}.")
    raise_the_first(problems, table)
    if not encoders:
        reason = f"{table.path.name} has no column to learn from, besides the label."
        raise refuse("data.path", "\n".join([reason, *the_first(fitter.remarks)]))
    notices += the_first(fitter.remarks)
    # Numbers that are fed as they are may be for weights from elsewhere, which expect file order.
    if normalize:
        encoders.sort(key=lambda e: (natural_key(name_key(e.column)), e.column))
    return encoders, identifiers


@dataclass(frozen=True)
class _Fitter:
    reader: CellReader
    rows: Indices
    normalize: bool
    time: Column | None
    remarks: list[str]

    def fit(self, column: Column, declared: ColumnKind | None) -> ColumnEncoder | _LeftOut:
        match kind := declared or self._infer(column):
            case "identifier" if declared:
                return _LeftOut(None, identifier=True)
            case "identifier":
                reason = "most of its values differ, so it looks like an identifier"
                way_in = f"To use it, {declaring(column, 'category')} (or text)"
                return _LeftOut(f"{reason}. {way_in}", identifier=True)
            case "number" | "duration":
                as_number = kind == "number"
                notation = fit_notation(column, self.reader) if as_number else Duration.fit(column)
                return self._fit_number(column, notation, declared is not None)
            case "boolean":
                if not np.isnan(values := read_truth(column)[self.rows]).all():
                    return BooleanEncoder.fit(column.name, values, self.normalize)
            case "date":
                return self._fit_date(column)
            case "vector":
                return VectorEncoder.fit(column, self.rows, self.normalize) or _EMPTY
            case "text":
                if column.present()[self.rows].any():
                    return WordsEncoder.fit(column, self.rows)
            case "category":
                return self._fit_category(column, declared is not None)
        return _EMPTY

    def _infer(self, column: Column) -> ColumnKind:
        if self.reader.is_numeric(column) and (column is self.time or not are_codes(column)):
            return "number"
        if is_boolean(column):
            return "boolean"
        if is_date(column):
            return "date"
        if is_duration(column):
            return "duration"
        if column is self.time:
            return "date"
        if is_vector(column):
            return "vector"
        rows = evenly(self.rows, _ROWS_COUNTED)
        counts = count_values(column, rows)
        mostly_unique = len(counts) > max(_FEW_VALUES, counts.total() / 2)
        mostly_unique |= len(counts) == len(rows) > _FEW_VALUES / 2
        if (mostly_unique or len(counts) > MAX_CATEGORIES) and _has_sentences(list(counts)):
            return "text"
        return "identifier" if mostly_unique else "category"

    def _fit_number(
        self, column: Column, notation: Notation | None, declared: bool
    ) -> ColumnEncoder | _LeftOut:
        written = read_numbers(column, self.reader, notation, _way_out(column))
        below = fit_codes_below(written[self.rows]) if self.normalize and not declared else None
        every = without_codes(written, below)
        if np.isnan(values := every[self.rows]).all():
            return _EMPTY
        way_in = declaring(column, "duration" if isinstance(notation, Duration) else "number")
        if not (declared or notation):
            if _numbers_the_rows(column.name, values):
                reason = f"it looks like an identifier. To use it, {way_in}"
                return _LeftOut(reason, identifier=True)
            if self.normalize and _has_serial_dates(column, written):
                self.remarks.append(
                    f"Column {quoted(column.name)} is read as a spreadsheet's serial dates. "
                    f"If they are plain numbers, {way_in}."
                )
                return self._fit_date(column)
            if _RECENT_DAYS[0] <= np.nanmin(values) < np.nanmax(values) < _RECENT_DAYS[1]:
                self.remarks.append(
                    f"Column {quoted(column.name)} is read as numbers. If they are a "
                    f"spreadsheet's serial dates, {declaring(column, 'date')}."
                )
        if not declared and column is self.time:
            return _LeftOut(f"{_BEYOND_TRAINING}. To use it, {way_in}")
        if (coded := np.isnan(every) & ~np.isnan(written)).any():
            self.remarks.append(
                f"Column {quoted(column.name)}: {quoted(column.text(int(coded.argmax())))} is read "
                f"as a missing value. If it is a real one, {way_in}."
            )
        reading = {"notation": notation, "codes_below": below, "profile": Profile.fit(values)}
        return NumberEncoder.fit(column.name, values, self.normalize).model_copy(update=reading)

    def _fit_date(self, column: Column) -> DateEncoder | _LeftOut:
        seconds, order = self.reader.read_dates(column, way_out=_way_out(column))
        zones = stated_zones(column)
        seconds = on_training_clock(column, seconds, zones, self.reader.zone)[self.rows]
        if np.isnan(seconds).all():
            return _EMPTY
        encoder = DateEncoder.fit(column.name, seconds, order, zones, not self._is_time(seconds))
        return encoder if encoder.trend or encoder.cycles else _LeftOut(_BEYOND_TRAINING)

    def _is_time(self, seconds: Floats) -> bool:
        """Whether these dates are `data.time`, or keep step with it, as a delivery's date does."""
        if self.time is None:
            return False
        known = ~np.isnan(seconds)
        times = read_times(self.time, self.reader)[self.rows]
        ranks = [np.searchsorted(np.sort(each[known]), each[known]) for each in (seconds, times)]
        return bool(np.var(ranks[0] - ranks[1]) <= 0.1 * np.var(ranks[1]))

    def _fit_category(self, column: Column, declared: bool) -> CategoryEncoder | _LeftOut:
        counts = count_values(column, self.rows, verbatim=declared)
        if not counts:
            return _EMPTY
        if not declared:
            # Alone, `null` has an input to itself as "missing". Not so beside empty cells.
            words = common_missing_words(column, self.rows, counts)
            if counts.total() + max(words.values(), default=0) < len(self.rows):
                counts += words
            counts = merge_spellings(column, counts, self.remarks)
        if len(counts) > MAX_CATEGORIES:
            self.remarks.append(
                f"Column {quoted(column.name)} has {len(counts):,} categories; all but the "
                f"{MAX_CATEGORIES} commonest count as one."
            )
        return CategoryEncoder.fit(column, counts, self.rows)


def _way_out(column: Column) -> str:
    return f", or list it in data.missing, or {declaring(column, 'category')}"


def _numbers_the_rows(name: str, values: Floats) -> bool:
    return bool(
        _IDENTIFIER_NAME.fullmatch(name)
        and (values == values.round()).all()
        and np.diff(np.sort(values)).all()
    )


def _has_serial_dates(column: Column, values: Floats) -> bool:
    return bool(
        _DATE_NAME.search(column.name)
        and not _AMOUNT_NAME.search(column.name)
        and _SERIAL_DAYS[0] <= np.nanmin(values) <= np.nanmax(values) <= _SERIAL_DAYS[1]
        and column.matches(SERIAL)[~np.isnan(values)].all()
    )


def _has_sentences(texts: list[str]) -> bool:
    words = pc.add(*(pc.count_substring_regex(texts, word) for word in (r"\S+", _UNSPACED)))
    return bool(pc.mean(words).as_py() >= _WORDS_IN_TEXT)
