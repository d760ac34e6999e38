"""Tells each column's kind, and fits its encoder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from trainer.data.spelling import name_key, natural_key
from trainer.data.table.categories import count_values, declaring, merge_spellings
from trainer.data.table.cells import Column, Floats, Indices, Table, evenly
from trainer.data.table.date_encoder import DateEncoder
from trainer.data.table.dates import CellReader, is_date
from trainer.data.table.encoders import MAX_CATEGORIES, CategoryEncoder, NumberEncoder
from trainer.data.table.features import ColumnEncoder
from trainer.data.table.remarks import raise_the_first, the_first
from trainer.data.table.truth import BooleanEncoder, is_boolean, read_truth
from trainer.data.table.words import WordsEncoder
from trainer.errors import Problems, refuse
from trainer.spec.data.table import ColumnKind
from trainer.wording import quoted

_FEW_VALUES = 20
_ROWS_COUNTED = 100_000
_WORDS_IN_TEXT = 2.5
_IDENTIFIER_NAME = re.compile(r"(?i:(.*[ _.-])?id|index|row|unnamed: 0|column_1)|.*[a-z]I[dD]")
_DATE_NAME = re.compile(
    r"(?i:(?<![a-z])(date|datum|fecha|day|time|timestamp|dob)(?![a-z])|_(at|on)$)|[a-z]Date"
)
# A spreadsheet counts days from 1900. These are the years 1927 to 2064.
_SERIAL_DAYS = (10_000, 60_000)
# Scripts that put no spaces between words, which are about two characters long.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{2}"


@dataclass(frozen=True)
class _LeftOut:
    reason: str | None
    """None if the user asked for it."""
    identifier: bool = False


_EMPTY = _LeftOut("it is empty in the training rows")


def fit_encoders(
    table: Table,
    columns: Sequence[Column],
    reader: CellReader,
    *,
    rows: Indices,
    kinds: Mapping[str, ColumnKind],
    normalize: bool,
    notices: list[str],
) -> tuple[list[ColumnEncoder], list[str]]:
    """Encoders for the useful `columns`, fitted on `rows` alone; and the identifiers."""
    problems, encoders, identifiers = Problems(), [], []
    fitter = _Fitter(reader, rows, normalize, remarks=[])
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
    remarks: list[str]

    def fit(self, column: Column, declared: ColumnKind | None) -> ColumnEncoder | _LeftOut:
        way_out = f", or {declaring(column, 'category')}"
        match declared or self._infer(column):
            case "identifier" if declared:
                return _LeftOut(None, identifier=True)
            case "identifier":
                reason = "most of its values differ, so it looks like an identifier"
                way_in = f"To use it, {declaring(column, 'category')} (or text)"
                return _LeftOut(f"{reason}. {way_in}", identifier=True)
            case "number":
                values = self.reader.read(column, way_out)[self.rows]
                if not declared and _numbers_the_rows(column.name, values):
                    reason = (
                        f"it looks like an identifier. To use it, {declaring(column, 'number')}"
                    )
                    return _LeftOut(reason, identifier=True)
                if not declared and _has_serial_dates(column.name, values):
                    self.remarks.append(
                        f"Column {quoted(column.name)} is read as numbers, but they look like a "
                        "spreadsheet's serial dates. Format it as dates and save the file again; "
                        f"if they are numbers, {declaring(column, 'number')}."
                    )
                if not np.isnan(values).all():
                    return NumberEncoder.fit(column.name, values, self.normalize)
            case "boolean":
                if not np.isnan(values := read_truth(column)[self.rows]).all():
                    return BooleanEncoder.fit(column.name, values, self.normalize)
            case "date":
                seconds, order = self.reader.read_dates(column, way_out=way_out)
                if not np.isnan(values := seconds[self.rows]).all():
                    return DateEncoder.fit(column.name, values, order)
            case "text":
                if column.present()[self.rows].any():
                    return WordsEncoder.fit(column, self.rows)
            case "category":
                return self._fit_category(column, declared is not None)
        return _EMPTY

    def _infer(self, column: Column) -> ColumnKind:
        if self.reader.is_numeric(column):
            return "number"
        if is_boolean(column):
            return "boolean"
        if is_date(column):
            return "date"
        rows = evenly(self.rows, _ROWS_COUNTED)
        counts = count_values(column, rows)
        mostly_unique = len(counts) > max(_FEW_VALUES, counts.total() / 2)
        mostly_unique |= len(counts) == len(rows) > _FEW_VALUES / 2
        if (mostly_unique or len(counts) > MAX_CATEGORIES) and _has_sentences(list(counts)):
            return "text"
        return "identifier" if mostly_unique else "category"

    def _fit_category(self, column: Column, declared: bool) -> CategoryEncoder | _LeftOut:
        counts = count_values(column, self.rows, verbatim=declared)
        if not counts:
            return _EMPTY
        if not declared:
            counts = merge_spellings(column, counts, self.remarks)
        if len(counts) > MAX_CATEGORIES:
            self.remarks.append(
                f"Column {quoted(column.name)} has {len(counts):,} categories; all but the "
                f"{MAX_CATEGORIES} commonest count as one."
            )
        return CategoryEncoder.fit(column.name, counts, len(self.rows))


def _numbers_the_rows(name: str, values: Floats) -> bool:
    return bool(
        _IDENTIFIER_NAME.fullmatch(name)
        and (values == values.round()).all()
        and np.diff(np.sort(values)).all()
    )


def _has_serial_dates(name: str, values: Floats) -> bool:
    if not _DATE_NAME.search(name) or np.isnan(values).all():
        return False
    return bool(_SERIAL_DAYS[0] <= np.nanmin(values) and np.nanmax(values) <= _SERIAL_DAYS[1])


def _has_sentences(texts: list[str]) -> bool:
    words = pc.add(*(pc.count_substring_regex(texts, word) for word in (r"\S+", _UNSPACED)))
    return bool(pc.mean(words).as_py() >= _WORDS_IN_TEXT)
