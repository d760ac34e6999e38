"""Tells which columns of a table hold a pair's texts, its negatives and its score."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trainer.data.cells import Column, Table
from trainer.data.formats.pair_columns import is_label, is_negative, is_score, named_pair
from trainer.data.parsing.numbers import NumberReader
from trainer.errors import refuse
from trainer.schema.data.text_pairs import TextPairsSpec
from trainer.wording import listing, quoted

_ID = re.compile(
    r"(?i:(?:.*[\s_-]|[a-z])?(?:id|idx|index)[\s_-]?\d*|unnamed.*|column_\d+|)|.*[a-z]I[Dd]"
)
_LIST = r"(?s)\[\s*(?:[\"'{].*[\"'}]\s*)?\]"
_PHRASE = re.compile(r"\S+ \S+ \S|[.?!\u3002\uff1f\uff01]$")
_MOST_CLASSES = 10


class PairColumns(NamedTuple):
    """The roles of a table's columns."""

    texts: list[str]
    """The first, the second, and any negatives."""
    score: str | None
    unread: list[str]


def choose_columns(
    table: Table, spec: TextPairsSpec, numbers: NumberReader, reserved: Collection[str]
) -> PairColumns:
    """Give the columns their roles. `reserved` are those named for a split or a weight."""
    named: dict[str, Sequence[str | None]] = {
        "data.first": [spec.first],
        "data.second": [spec.second],
        "data.label": [spec.label],
        "data.negatives": [] if spec.negatives == "auto" else spec.negatives,
        "data.ignore": spec.ignore,
    }
    roles: dict[str, str] = {}
    for key, names in named.items():
        for column in (table.named(name, key) for name in filter(None, names)):
            if roles.setdefault(column.name, key) != key:
                raise refuse(key, f"{roles[column.name]} names {quoted(column.name)} too.")

    def stated(key: str) -> list[str]:
        return [name for name, role in roles.items() if role == key]

    free = [name for name in table.columns if name not in roles]
    pair = [*stated("data.first"), *stated("data.second")] or _pair(table, free, numbers, reserved)
    if not spec.first:
        advice = "If the table has no header, set data.header=false."
        refuse_texts_as_names(table, pair, spec, advice)
    free = [name for name in free if name not in (*pair, *reserved)]
    scores = stated("data.label") or [name for name in free if is_score(name)]
    if len(scores) > 1:
        raise refuse("data.label", f"Each of {listing(scores)} may be the score. Name one.")
    negatives = stated("data.negatives")
    if scores and negatives:
        reason = f"It is for pairs that all match, and these have scores in {quoted(scores[0])}."
        raise refuse("data.negatives", reason)
    if not scores and spec.negatives == "auto":
        negatives = [name for name in free if is_negative(name)]
    unread = [name for name in free if name not in (*scores, *negatives)]
    if not scores:
        refuse_possible_scores([table.columns[name] for name in unread], numbers, "data.label")
    return PairColumns([*pair, *negatives], next(iter(scores), None), unread)


def _pair(
    table: Table, free: list[str], numbers: NumberReader, reserved: Collection[str]
) -> list[str]:
    """The two columns with usual names, or else the only two of texts."""
    if pair := named_pair(free):
        return list(pair)
    texts = [
        name
        for name in free
        if not (name in reserved or is_negative(name) or _ID.fullmatch(name))
        and not _may_be_score(table.columns[name], numbers)
    ]
    if len(texts) != 2:
        raise refuse(
            "data.first",
            f"Name the two columns of texts in {table.path.name}, with data.first and data.second."
            f"\nIts columns: {listing(list(table.columns), most=30)}",
        )
    return texts


def _may_be_score(column: Column, numbers: NumberReader) -> bool:
    """Whether it is named as a label, or holds numbers or a few classes, and is no id."""
    if is_score(column.name) or is_label(column.name):
        return True
    sample = column.sample()
    different = len(sample.cells.unique())
    has_classes = 1 < different <= min(_MOST_CLASSES, len(sample.lines) // 2)
    is_numeric = different > 1 and numbers.is_numeric(column)
    return not _ID.fullmatch(column.name) and (has_classes or is_numeric)


def refuse_possible_scores(columns: list[Column], numbers: NumberReader, key: str) -> None:
    """Refuse to take all pairs for matches while a column may say that some are none."""
    for column in columns:
        if _may_be_score(column, numbers):
            name = quoted(column.name)
            raise refuse(
                key,
                f"Column {name} of {column.path.name} may say which pairs match. If it is a score, "
                f"higher for a better match, train with task=similarity data.label={name}. If "
                "every pair matches, list it in data.ignore.",
            )


def refuse_texts_as_names(table: Table, names: list[str], spec: TextPairsSpec, advice: str) -> None:
    """Refuse a header that is a row of texts. With no numbers below it, nothing else tells."""
    if table.separator and spec.header == "auto" and any(map(_PHRASE.search, names)):
        raise refuse(
            str(table.path),
            f"Its first row looks like data, and not like the columns' names: {listing(names)}\n"
            f"{advice} If these are the names, set data.header=true.",
        )


def refuse_lists(column: Column) -> None:
    """Refuse a column whose cells list several texts, which would be read as one."""
    if column.mostly_matches(_LIST):
        reason = "is a list. Give one text in each cell, with a row for each pair."
        raise column.refuse(column.matches(_LIST), reason)
