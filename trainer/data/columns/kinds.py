"""The kinds of value in a table: tells each column's kind, and fits its encoder."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from trainer.data.cells import Column, Table, raise_shortened, shortened
from trainer.data.columns import (
    boolean,
    category,
    date,
    embedding,
    number,
    picture_paths,
    vector,
    words,
)
from trainer.data.columns.base import Encoder, Fitting, LeftOut
from trainer.data.spelling import name_key, natural_key
from trainer.errors import Problems, refuse
from trainer.schema.data.table import ColumnKind
from trainer.wording import quoted


class ValueKind(NamedTuple):
    """One value of `data.columns.NAME`."""

    suits: Callable[[Column, Fitting], bool]
    fit: Callable[[Column, Fitting, bool], Encoder | LeftOut | ColumnKind]
    """It is told whether the kind was declared, and may name another kind to take its place."""


KINDS: dict[ColumnKind, ValueKind] = {
    "number": ValueKind(number.suits, number.fit),
    "boolean": ValueKind(boolean.suits, boolean.fit),
    "date": ValueKind(date.suits, date.fit),
    "duration": ValueKind(number.suits_duration, number.fit_duration),
    "vector": ValueKind(vector.suits, vector.fit),
    "image": ValueKind(picture_paths.suits, picture_paths.fit),
    "text": ValueKind(words.suits, words.fit),
    "embedding": ValueKind(embedding.suits, embedding.fit),
    "identifier": ValueKind(category.mostly_unique, category.fit_identifier),
    "category": ValueKind(category.suits, category.fit),
}
"""A column that is not declared has the first kind that suits it."""

AnyEncoder = (
    number.NumberEncoder
    | category.CategoryEncoder
    | embedding.EmbeddingEncoder
    | boolean.BooleanEncoder
    | date.DateEncoder
    | vector.VectorEncoder
    | picture_paths.PicturesEncoder
    | words.WordsEncoder
)
"""In the order in which the plan lists them."""


def fit_encoders(
    table: Table, columns: Sequence[Column], declared: Mapping[str, ColumnKind], fitting: Fitting
) -> tuple[list[AnyEncoder], list[str]]:
    """Fit an encoder to each useful column, and name the identifiers among the rest."""
    problems, encoders, identifiers = Problems(), [], []
    for column in columns:
        with problems.collect():
            fitted = _fit(column, declared.get(column.name), fitting)
            if isinstance(fitted, Encoder):
                encoders.append(cast(AnyEncoder, fitted))
                continue
            if fitted.identifier:
                identifiers.append(column.name)
            if fitted.reason:
                fitting.remarks.append(
                    f"Column {quoted(column.name)} is left out: {fitted.reason}."
                )
    raise_shortened(problems, table)
    if not encoders:
        reason = f"{table.path.name} has no column to learn from, besides the label."
        raise refuse("data.path", "\n".join([reason, *shortened(fitting.remarks)]))
    # Numbers that are fed as they are may be for weights from elsewhere, which expect file order.
    if fitting.normalize:
        encoders.sort(key=lambda e: (natural_key(name_key(e.column)), e.column))
    return encoders, identifiers


def _fit(column: Column, declared: ColumnKind | None, fitting: Fitting) -> Encoder | LeftOut:
    if not declared and any(column is each for each in fitting.embedded):
        declared = "embedding"  # though few of its ids may repeat in the new data
    kind = declared or next(name for name, each in KINDS.items() if each.suits(column, fitting))
    if kind == "number" and not declared and embedding.suits_numerals(column, fitting):
        kind = "embedding"
    while isinstance(fitted := KINDS[kind].fit(column, fitting, declared is not None), str):
        kind = fitted
    return fitted
