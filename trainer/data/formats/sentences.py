"""The words and tags of a table that has a sentence in each row."""

import re
from collections.abc import Collection
from itertools import chain, filterfalse
from typing import Any

from trainer.data.cells import Column, Table
from trainer.data.examples import TableExamples
from trainer.data.formats.tables.conll import CONLL
from trainer.data.formats.tagged_words import (
    TAGS,
    TEXT,
    TOKENS,
    is_list_of_words,
    items_of,
    words_of,
)
from trainer.errors import InputError, Problems, refuse
from trainer.wording import HOLDS_LONE_SURROGATE, LONE_SURROGATE, counted, listing, quoted

_NUMBER = re.compile(r"(-?[0-9]{1,9})(\.0+)?")
_ENTITY_TAG = re.compile(r"O|[BIESLUM]-.+")
_ROWS_INSPECTED = 100
_MOST_PROBLEMS = 5
_FEWEST_LONE_WORDS = 10


def choose_columns(
    table: Table, tokens: str | None, label: str | None, notices: list[str]
) -> tuple[str, str]:
    """Name the columns of words and of tags, for those that the config leaves open."""
    words = table.named(tokens, "data.tokens") if tokens else _usual_words(table)
    tags = table.named(label, "data.label") if label else _usual_tags(table)
    columns = f"Its columns: {listing(list(table.columns), most=30)}"
    if words is None:
        raise refuse("data.tokens", f"Name the column of words in {table.path.name}.\n{columns}")
    if tags is None or tags is words:
        reason = f"{table.path.name} needs a column of tags besides that of words. Name it."
        raise refuse("data.label", f"{reason}\n{columns}")
    others = [each.name for each in _known(table, TAGS) if each is not tags]
    if others and not label:
        notices.append(
            f"The tags are {quoted(tags.name)}; data.label sets others, such as {listing(others)}."
        )
    return words.name, tags.name


def _known(table: Table, names: Collection[str]) -> list[Column]:
    return list(filter(None, map(table.find, names)))


def _usual_words(table: Table) -> Column | None:
    columns = table.columns.values() if table.separator == CONLL else ()
    return next(chain(_known(table, TOKENS), filterfalse(_marks_entities, columns)), None)


def _usual_tags(table: Table) -> Column | None:
    known, columns = _known(table, TAGS), list(table.columns.values())
    if known or table.separator != CONLL:
        return next(iter(known), None)
    # In a file that numbers its words, further columns hold nested entities or remarks.
    if list(table.columns)[:2] == ["id", "form"] and columns[2:]:
        return columns[2]
    return next(filter(_marks_entities, reversed(columns)), columns[-1])


def _marks_entities(column: Column) -> bool:
    items = [item for cell in column.cells[:_ROWS_INSPECTED].to_pylist() for item in items_of(cell)]
    return sum(bool(_ENTITY_TAG.fullmatch(item or "")) for item in items) > 0.9 * len(items)


class Sentences(TableExamples):
    """A sentence in each row. A later file may be of another format than the training file."""

    def __init__(self, found: TableExamples, words: str, tags: str, labelled: bool) -> None:
        super().__init__(table := found.table, found.reader)
        column = table.find(words) or _usual_words(table)
        if column and not labelled and table.separator == CONLL and _marks_entities(column):
            column = _usual_words(table) or column  # the tags come first here, and did not then
        self._source = column or (None if labelled else table.find(TEXT))
        if self._source is None:
            raise self._missing("words", words if labelled else f"tokens or {TEXT}")
        cells = self._source.cells.to_pylist()
        is_cut = column or all(map(is_list_of_words, filter(None, cells)))
        self.words_name = column.name if column else "tokens"
        self.words = self._lists(self._source, "word") if is_cut else list(map(words_of, cells))
        if labelled and table.separator != CONLL:
            self._refuse_word_in_each_row()
        texts = None if labelled else table.find(TEXT)
        if column and texts and (lacking := column.matches("") & ~texts.matches("")).any():
            reason = f"has no {column.name}, as other rows do. Give them in all rows, or in none."
            raise texts.refuse(lacking, reason)
        # Where tags stood in another place, or under another name, only one column can be meant.
        is_other_format = (table.separator == CONLL) != tags.startswith("column_")
        is_clear = len(table.columns) == 2 or (is_other_format and len(_known(table, TAGS)) < 2)
        self._tags = table.find(tags) or (_usual_tags(table) if is_clear else None)
        if labelled and (self._tags is None or self._tags is self._source):
            raise self._missing("tags", tags)

    @property
    def tag_column(self) -> Column:
        assert self._tags is not None
        return self._tags

    def tags(self, names: list[str]) -> list[list[str]]:
        """Each sentence's tags, with `names` in place of numbers. Empty where it has none."""
        column, problems = self.tag_column, Problems()
        lists = [[tag.strip() for tag in tags] for tags in self._lists(column, "tag")]
        for row, (words, tags) in enumerate(zip(self.words, lists, strict=True)):
            if tags and len(words) != len(tags) and len(problems.found) < _MOST_PROBLEMS:
                reason = f"It has {counted(len(words), 'word')} and {counted(len(tags), 'tag')}."
                problems.add(column.row_place(row), f"{reason} Give each word one tag.")
        problems.raise_if_any()
        found = {tag for tags in lists for tag in tags}
        if "" in found:
            raise self.refuse_tag(lists, {""}, "is no tag. Give each word one.")
        numbers = {tag: int(m[1]) for tag in found if (m := _NUMBER.fullmatch(tag))}
        if len(numbers) < len(found):
            return lists
        if odd := {tag for tag, n in numbers.items() if n < 0 or (names and n >= len(names))}:
            named = f", and the names of the tags end at {len(names) - 1}" if names else ""
            raise self.refuse_tag(lists, odd, f"is no tag: their numbers start at 0{named}.")
        spelled = {tag: names[n] if names else str(n) for tag, n in numbers.items()}
        return [[spelled[tag] for tag in tags] for tags in lists]

    def refuse_tag(self, lists: list[list[str]], bad: set[str], reason: str) -> InputError:
        """Make an error that names the first of the `bad` tags. `reason` follows it."""
        row, at = next((r, a) for r, ts in enumerate(lists) for a, t in enumerate(ts) if t in bad)
        word = f"word {at + 1:,} of this sentence, {quoted(self.words[row][at])}"
        return refuse(
            self.tag_column.row_place(row), f"The tag {quoted(lists[row][at])} of {word}, {reason}"
        )

    def carried(self) -> dict[str, list[Any]]:
        """The columns that predictions repeat. Those with an item for each word hold lists."""
        carried: dict[str, list[Any]] = {}
        if self.table.separator == CONLL:
            return {"tokens": self.words}
        for name, cells in self.text_of([self._tags]).items():
            lists = [items_of(cell) for cell in cells if cell.startswith("[")]
            by_word = list(map(len, lists)) == list(map(len, self.words))
            carried[name] = lists if by_word else cells
        carried.pop(self.words_name, None)
        return carried | {"tokens": self.words}

    def _refuse_word_in_each_row(self) -> None:
        """Such a table would be learnt and scored as sentences of one word."""
        lone = sum(len(words) == 1 for words in self.words)
        if lone >= _FEWEST_LONE_WORDS and lone > 0.9 * sum(map(bool, self.words)):
            raise refuse(
                str(self.path),
                "It has a word in each row, and a tagger needs whole sentences. Give each sentence "
                "a row, with lists of its words and tags. Or save it as CoNLL: a word, a tab and "
                "its tag on each line, and an empty line after each sentence.",
            )

    def _lists(self, column: Column, what: str) -> list[list[str]]:
        lists: list[Any] = list(map(items_of, column.cells.to_pylist()))
        for row, items in enumerate(lists):
            if None in items:
                reason = f"Its {what} number {items.index(None) + 1:,} is null."
                raise refuse(column.place(row), reason)
            if LONE_SURROGATE.search("".join(items)):
                raise refuse(column.place(row), f"It {HOLDS_LONE_SURROGATE}")
        return lists

    def _missing(self, what: str, name: str) -> InputError:
        columns = listing(list(self.table.columns), most=30)
        return refuse(
            str(self.path), f"The {what}, column {name}, are missing.\nIts columns: {columns}"
        )
